"""Runs an equation again in JAX, on the values of a graph."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import jax

from fusetrace.compat import key_implementation, open_jaxpr
from fusetrace.errors import FusetraceError
from fusetrace.tracer.avals import FLOAT0, as_logical, as_physical, is_key, physical_dtype

WrapBody = Callable[[Any], Any]
"""From the body of a loop or a branch to the jaxpr that runs in its place, open or closed as the body is."""


@dataclass(frozen=True, eq=False)
class Rebind:
    """The `bind` of a call. It takes and returns keys as their words."""

    primitive: Any
    params: Mapping[str, Any]
    avals: tuple[Any, ...] | None = None
    """The operands' types when they were traced. Like `context`, they do not survive pickling."""
    context: Any = None
    body_params: tuple[str, ...] = ()
    wrap_body: WrapBody | None = None

    @classmethod
    def of(cls, eqn: Any, body_params: tuple[str, ...], wrap_body: WrapBody | None) -> Rebind:
        return cls(eqn.primitive, eqn.params, tuple(atom.aval for atom in eqn.invars), eqn.ctx, body_params, wrap_body)

    @property
    def bodies(self) -> tuple[Any, ...]:
        """The bodies of a control-flow primitive, as open jaxprs whose consts have become leading inputs."""
        values = [self.params[name] for name in self.body_params]
        bodies = [body for value in values for body in (value if isinstance(value, tuple) else (value,))]
        return tuple(open_jaxpr(body)[0] for body in bodies)

    def __call__(self, *operands: Any) -> list[Any]:
        with self.context.manager if self.context else nullcontext():
            if self.avals is not None:
                operands = tuple(_as_traced(operand, aval) for operand, aval in zip(operands, self.avals, strict=True))
            results = self.primitive.bind(*operands, **self.primitive.get_bind_params(self._wrapped_params()))
            return [as_physical(result) for result in (results if self.primitive.multiple_results else [results])]

    def _wrapped_params(self) -> dict[str, Any]:
        params = dict(self.params)
        if self.wrap_body is not None:
            for name in self.body_params:
                body = params[name]
                params[name] = tuple(map(self.wrap_body, body)) if isinstance(body, tuple) else self.wrap_body(body)
        return params

    def __reduce__(self) -> tuple[Any, ...]:
        """A `jax.lax` primitive with plain parameters, such as a matmul, survives. Any other comes back `Detached`."""
        name = self.primitive.name
        public = getattr(jax.lax, f"{name}_p", None) is self.primitive
        if public and not self.body_params and not any(map(is_key, self.avals or ())):
            try:
                return _restore, (name, pickle.dumps(dict(self.params)))
            except (pickle.PicklingError, TypeError, AttributeError):
                pass
        return Detached, (name,)


@dataclass(frozen=True)
class Detached:
    """What is left of a `bind` whose JAX objects could not be pickled."""

    primitive: str
    bodies: tuple[Any, ...] = ()

    def __call__(self, *operands: Any) -> Sequence[Any]:
        raise FusetraceError(
            f"this graph was unpickled, and its call to {self.primitive} holds JAX objects that cannot be pickled. "
            "It can be inspected and compiled, but to run it, trace the function again"
        )


def _restore(name: str, params: bytes) -> Rebind:
    return Rebind(getattr(jax.lax, f"{name}_p"), pickle.loads(params))


def _as_traced(value: Any, aval: Any) -> Any:
    """The value with all that a graph forgets of its type: keys, weakness, sharding and varying mesh axes."""
    if not isinstance(aval, jax.core.ShapedArray) or physical_dtype(aval) == FLOAT0:
        return value
    if is_key(aval):
        value = jax.random.wrap_key_data(value, impl=key_implementation(aval))
    if jax.typeof(value).weak_type != aval.weak_type:
        value = jax.lax.convert_element_type_p.bind(
            value, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None
        )
    actual = jax.typeof(value)
    if actual.mat != aval.mat:
        # JAX's own casts only add varying axes, and a kernel's result varies over those of all its operands.
        return as_logical(value, aval)
    if actual.sharding != aval.sharding and aval.sharding.mesh.explicit_axes:
        return jax.sharding.reshard(value, aval.sharding)
    return value
