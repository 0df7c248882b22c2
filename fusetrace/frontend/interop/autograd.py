"""Gives the results of a call on PyTorch's tensors a `grad_fn`. Both passes are our kernels, from `jax.vjp`."""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, partial_eval

from fusetrace import compat

Compile = Callable[[Callable[..., Any]], Callable[..., Any]]
"""Makes a function of JAX's arrays one of PyTorch's."""


class _Saved(NamedTuple):
    """Where a residual waits: among a call's leaves and then the forward pass's results."""

    position: int
    key_kind: Any
    """If it is a random key, its implementation. A tensor holds only the key's words."""


@dataclass(frozen=True)
class _Trace:
    """What tracing the forward pass has found out."""

    results: Any
    """The structure of the function's own results. The new residuals follow those."""
    inexact: dict[int, Any]
    """The types of the results that the pullback takes cotangents of, by their positions."""
    is_differentiable: tuple[bool, ...]
    """For each result, whether it depends on a tensor that requires grad."""
    pullback: Any
    residuals: tuple[Any, ...]
    """The leaves of the pullback, each a `_Saved` or a constant."""

    @functools.cached_property
    def saved(self) -> list[int]:
        return sorted({each.position for each in self.residuals if isinstance(each, _Saved)})


class Differentiable:
    """A function of one call's leaves, some of which require grad."""

    def __init__(self, of_leaves: Callable[..., Any], wanted: Sequence[int], name: str, compile: Compile) -> None:
        self._of_leaves, self.wanted, self._has_x64 = of_leaves, wanted, jax.enable_x64.value
        self._node = _node_class(sys.modules["torch"])
        self.trace: _Trace
        self.forward = compile(_named(self._traced_forward, name))
        self._backward = compile(_named(self._traced_backward, f"{name}_backward"))

    def __call__(self, leaves: Sequence[Any], _values: Sequence[Any]) -> Any:
        results = self._node.apply(self, *leaves)
        return self.trace.results.unflatten(results)

    def backward(self, saved: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Any]:
        with jax.enable_x64(self._has_x64):  # PyTorch may call this from a thread of its own.
            gradients: Sequence[Any] = self._backward(saved, cotangents)
        return gradients

    def _traced_forward(self, *leaves: Any) -> list[Any]:
        structures = []

        def of_wanted(*wanted: Any) -> tuple[list[Any], list[Any]]:
            given = dict(enumerate(leaves)) | dict(zip(self.wanted, wanted, strict=True))
            results, structure = jax.tree.flatten(self._of_leaves(*given.values()))
            structures.append(structure)
            return list(filter(_is_inexact, results)), results

        _, pullback, results = jax.vjp(of_wanted, *(leaves[each] for each in self.wanted), has_aux=True)
        values, residuals = [*leaves, *results], list[Any]()
        positions = {id(value): position for position, value in enumerate(values)}
        for residual in jax.tree.leaves(pullback):
            if not isinstance(residual, jax.core.Tracer):
                residuals.append(residual)
                continue
            is_key = jnp.issubdtype(residual.dtype, jax.dtypes.prng_key)
            if positions.setdefault(id(residual), len(values)) == len(values):
                values.append(jax.random.key_data(residual) if is_key else residual)
            residuals.append(_Saved(positions[id(residual)], jax.random.key_impl(residual) if is_key else None))
        inexact = {at: jax.typeof(result) for at, result in enumerate(results) if _is_inexact(result)}
        backward = jax.make_jaxpr(pullback)([results[at] for at in inexact]).jaxpr
        matters = dict(zip(inexact, _used_inputs(backward), strict=True))
        is_differentiable = tuple(matters.get(at, False) for at in range(len(results)))
        self.trace = _Trace(structures[-1], inexact, is_differentiable, jax.tree.structure(pullback), tuple(residuals))
        return values[len(leaves) :]

    def _traced_backward(self, saved: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        values = dict(zip(self.trace.saved, saved, strict=True))

        def restored(residual: Any) -> Any:
            if not isinstance(residual, _Saved):
                return residual
            value = values[residual.position]
            return value if residual.key_kind is None else jax.random.wrap_key_data(value, impl=residual.key_kind)

        pullback = self.trace.pullback.unflatten(map(restored, self.trace.residuals))

        def gradients(given: Sequence[Any]) -> list[Any]:
            """A missing cotangent is no array of zeros, which would make NaN of an unused result's infinite slope."""
            # PyTorch's gradient of a complex number is the conjugate of JAX's.
            types = self.trace.inexact.items()
            all_given = [ad.Zero(aval.to_ct_aval()) if given[at] is None else jnp.conj(given[at]) for at, aval in types]
            return list(map(jnp.conj, pullback(all_given)))

        return _results_or_none(gradients, cotangents)


def _used_inputs(jaxpr: Any) -> Sequence[bool]:
    opened, _ = compat.open_jaxpr(jaxpr)
    used: Sequence[bool] = partial_eval.dce_jaxpr(opened, [True] * len(opened.outvars))[1]
    return used[len(used) - len(jaxpr.invars) :]


def _results_or_none(fn: Callable[[Any], list[Any]], argument: Any) -> list[Any]:
    """With None for each result that does not depend on the argument. An optimiser leaves such a parameter alone."""
    closed = jax.make_jaxpr(fn)(argument)
    reached = set(closed.jaxpr.invars)

    def is_reached(atom: Any) -> bool:
        return not isinstance(atom, core.Literal) and atom in reached

    for eqn in closed.eqns:
        if any(map(is_reached, eqn.invars)):
            reached.update(eqn.outvars)
    results = core.jaxpr_as_fun(closed)(*jax.tree.leaves(argument))
    return [result if is_reached(atom) else None for result, atom in zip(results, closed.jaxpr.outvars, strict=True)]


def _is_inexact(value: Any) -> bool:
    return bool(jnp.issubdtype(jnp.result_type(value), jnp.inexact))


def _named(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    def function(*args: Any) -> Any:
        return method(*args)

    function.__name__ = function.__qualname__ = name
    return function


@functools.cache
def _node_class(torch: Any) -> Any:
    class Fusetrace(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(ctx: Any, call: Differentiable, *leaves: Any) -> tuple[Any, ...]:
            # To autograd, a result on XLA's memory would be a view, which may not be changed in place.
            made = [each.detach() for each in call.forward(*leaves)]
            values, trace = [*leaves, *made], call.trace
            saved, results = [values[each] for each in trace.saved], made[: len(trace.is_differentiable)]
            ctx.call, ctx.scalars = call, [None if torch.is_tensor(each) else each for each in saved]
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(*(each if torch.is_tensor(each) else None for each in saved))
            ctx.mark_non_differentiable(
                *(x for x, has in zip(results, trace.is_differentiable, strict=True) if not has)
            )
            return tuple(results)

        @staticmethod
        def backward(ctx: Any, *given: Any) -> tuple[Any, ...]:
            if torch.is_grad_enabled():
                raise NotImplementedError(
                    "PyTorch cannot differentiate twice through fusetrace, as create_graph=True asks. "
                    "Take the inner gradient with `jax.grad`, inside the function."
                )
            call = ctx.call
            saved = [scalar if x is None else x for x, scalar in zip(ctx.saved_tensors, ctx.scalars, strict=True)]
            cotangents = [None if x is None else x.resolve_conj().resolve_neg() for x in given]
            has_any = any(x is not None for x in given)
            gradients = dict(zip(call.wanted, call.backward(saved, cotangents), strict=True)) if has_any else {}
            return None, *map(gradients.get, range(len(ctx.needs_input_grad) - 1))

    return Fusetrace
