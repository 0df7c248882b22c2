"""Calls whose arrays are PyTorch's or CuPy's. A plan of launches runs directly, and any other through XLA."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from fusetrace import compat
from fusetrace.errors import CompileError, SetupError
from fusetrace.frontend.arguments import StaticArguments
from fusetrace.frontend.compilation.compiler import plan_for
from fusetrace.frontend.compilation.failures import failures_as_compile_errors
from fusetrace.frontend.interop.autograd import Differentiable
from fusetrace.frontend.interop.axis_order import Order, result_orders
from fusetrace.frontend.interop.devices import HOST_ORDINAL, device_at, device_name
from fusetrace.frontend.interop.direct import Argument, DirectPlan, constants_of
from fusetrace.frontend.interop.dlpack import Exchange
from fusetrace.frontend.interop.libraries import library_of
from fusetrace.frontend.interop.spans import Description, describe
from fusetrace.frontend.options import Options
from fusetrace.frontend.primitives.call import stage
from fusetrace.frontend.stages.lowered import live_jaxpr, sole_call
from fusetrace.frontend.staging import staging
from fusetrace.runtime.backends import restricted_to

NOT_FOREIGN = object()
REMEMBERED_SIGNATURES = 2048
"""Over all functions. It is what JAX keeps of its own traces."""

_PLACEMENT_OPTIONS = ("in_shardings", "out_shardings", "device")
_flatten = jax.tree_util.default_registry.flatten

Run = Callable[[Sequence[Any], Sequence[Any]], Any]
"""From a call's leaves, and the same with each array's address in its place, to the results."""


class Stored(NamedTuple):
    traced: jax.stages.Traced
    dtypes: Sequence[np.dtype[Any]]
    results: Callable[[Sequence[Any]], Any]
    """From the library's arrays of the traced results, to what the caller gets."""


@dataclass
class _Entry:
    run: Run | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


@functools.partial(compat.cache_while_alive, size=REMEMBERED_SIGNATURES)
def _entry(calls: ForeignCalls, signature: Any) -> _Entry:
    return _Entry()


class ForeignCalls:
    """Those of one function. What they compile is dropped with this object."""

    def __init__(
        self, fn: Callable[..., Any], static: StaticArguments, options: Options, jax_options: dict[str, Any]
    ) -> None:
        self._fn, self._static, self._options, self._jax_options = fn, static, options, jax_options
        self._has_static = bool(static.positions or static.names)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The results, or `NOT_FOREIGN` if no array is PyTorch's or CuPy's."""
        leaves, structure = _flatten(self._static.blanked(args, kwargs) if self._has_static else (args, kwargs))
        values, signature, is_foreign = [], [structure], False
        for leaf in leaves:
            kind: Any = type(leaf)
            if library := library_of(kind):
                leaf, kind = library.identify(leaf)
                is_foreign = True
            values.append(leaf)
            signature.append(kind)
        if not is_foreign:
            return NOT_FOREIGN
        if self._has_static:
            signature.append(self._static.key(args, kwargs))
        entry = _entry(self, tuple(signature))
        if entry.run is None:
            with entry.lock, jax.disable_jit(False):  # Only a compiled function can take these arrays.
                entry.run = entry.run or self._compile(args, kwargs)
        return entry.run(leaves, values)

    def _compile(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Run:
        call = describe(self._static, args, kwargs)
        assert call is not None
        self._require_suitable_options(call)
        leaves = jax.tree.leaves(self._static.blanked(args, kwargs))
        if wanted := [at for at, leaf in enumerate(leaves) if call.spans[at] and call.library.wants_gradient(leaf)]:
            return self._differentiable(args, kwargs, wanted)
        traced, dtypes, results = self.trace(call)
        with device_at(call.ordinal):  # As in `_trace`.
            if direct := self._direct_plan(traced, call, dtypes):
                return lambda leaves, values: results(direct(values))
            through_xla = _ThroughXla(traced, call, dtypes)
        return lambda leaves, values: results(through_xla(leaves, values))

    def _differentiable(self, args: tuple[Any, ...], kwargs: dict[str, Any], wanted: Sequence[int]) -> Run:
        fn, static, options = self._fn, self._static, self._options
        structure: Any = jax.tree.structure(static.blanked(args, kwargs))
        statics = static.map_others(lambda _: None, args, kwargs)
        jax_options = {name: value for name, value in self._jax_options.items() if name == "compiler_options"}

        def of_leaves(*leaves: Any) -> Any:
            all_args, all_kwargs = static.restored(structure.unflatten(leaves), statics)
            return fn(*all_args, **all_kwargs)

        def compiled(one_pass: Callable[..., Any]) -> Callable[..., Any]:
            calls = ForeignCalls(one_pass, StaticArguments((), ()), options, jax_options)
            return lambda *own: calls(own, {})

        return Differentiable(
            lambda *leaves: stage(of_leaves, leaves, {}, options), wanted, compat.function_name(fn), compiled
        )

    def trace(self, call: Description) -> Stored:
        """The function with its results as the library stores them."""
        traced = self._trace(staging(self._fn, self._static, self._options), call)
        live = live_jaxpr(traced)
        if len(live.invars) != len(compat.open_jaxpr(traced.jaxpr)[1]) + len(call.spans):
            raise TypeError(f"a function of {call.library.name} arrays cannot close over a value that JAX is tracing.")
        dtypes = [result.dtype for result in jax.tree.leaves(traced.out_info)]
        for number, dtype in enumerate(dtypes):
            if not call.library.holds(dtype):
                raise TypeError(
                    f"result {number} has the dtype {dtype}, which a {call.library.name} array cannot hold."
                )
        permute, unflatten = call.library.permute, traced.out_tree.unflatten
        may_reorder = permute and any(span and span.layout for span in call.spans)
        orders = result_orders(live, self._options) if may_reorder else {}
        if orders or any(map(_is_4_bit, dtypes)):
            traced = self._trace(self._storing(traced, orders), call)
        if not (permute and orders):
            return Stored(traced, dtypes, unflatten)
        inverses = {number: np.argsort(order).tolist() for number, order in orders.items()}

        def results(arrays: Sequence[Any]) -> Any:
            return unflatten([permute(x, inverses[n]) if n in inverses else x for n, x in enumerate(arrays)])

        return Stored(traced, dtypes, results)

    def _require_suitable_options(self, call: Description) -> None:
        if self._options.backend not in ("auto", "emulator" if call.ordinal == HOST_ORDINAL else "cuda"):
            raise SetupError(
                f'backend="{self._options.backend}" cannot run on {call.library.name} arrays that are on '
                f'{device_name(call.ordinal)}. Move them, or use backend="auto".'
            )
        for name in _PLACEMENT_OPTIONS:
            if self._jax_options.get(name) is not None:
                raise ValueError(f"`{name}` places JAX's arrays, and cannot be used with {call.library.name}'s.")

    def _trace(self, staged: Callable[..., Any], call: Description) -> Any:
        # Nothing is donated: a span's gaps belong to other arrays, and the library would not know of the loss.
        options = {name: value for name, value in self._jax_options.items() if not name.startswith("donate_")}
        args, kwargs = call.abstract
        # XLA leaves current whichever GPU it used last, and PyTorch and CuPy would take that for theirs.
        with device_at(call.ordinal):
            return compat.jax_jit(staged, **options).trace(*args, **kwargs)

    def _storing(self, traced: Any, orders: Mapping[int, Order]) -> Callable[..., Any]:
        """A staged function with results `_as_stored`. It replays a trace, since the user's code may have state."""
        jaxpr, consts = compat.open_jaxpr(traced.jaxpr)
        with_users_names = functools.wraps(self._fn, updated=())

        @with_users_names
        def replay(*args: Any, **kwargs: Any) -> list[Any]:
            results = jax.core.eval_jaxpr(jaxpr, (), *consts, *jax.tree.leaves((args, kwargs)))
            return [_as_stored(x, orders.get(number)) for number, x in enumerate(results)]

        return with_users_names(
            lambda *args, **kwargs: stage(replay, *self._static.blanked(args, kwargs), self._options)
        )

    def _direct_plan(self, traced: Any, call: Description, dtypes: Sequence[np.dtype[Any]]) -> DirectPlan | None:
        """None if XLA has a part to run."""
        jaxpr, consts = live_jaxpr(traced), compat.open_jaxpr(traced.jaxpr)[1]
        if traced.jaxpr.effects or (eqn := sole_call(jaxpr)) is None:
            return None
        body = eqn.params["call_jaxpr"]
        arguments = [Argument(position, span.shift if span else None) for position, span in enumerate(call.spans)]
        given = dict(zip(jaxpr.invars, [*consts, *arguments], strict=True))
        inputs = [*compat.open_jaxpr(body)[1], *(x.val if isinstance(x, Literal) else given[x] for x in eqn.invars)]
        device = device_at(call.ordinal)
        target = restricted_to(device.target(), self._options.target)
        try:
            with failures_as_compile_errors(body, self._options, target):
                plan = plan_for(body, self._options, target)
            constants = constants_of(plan, inputs)
            if constants is None:
                return None
            return DirectPlan(plan, inputs, constants, dtypes, call.library, device)
        except CompileError:
            return None  # The lowering rule meets the same failure, and does what the `fallback` option asks.


class _ThroughXla:
    def __init__(self, traced: Any, call: Description, dtypes: Sequence[np.dtype[Any]]) -> None:
        self._library, self._spans, self._dtypes = call.library, call.spans, dtypes
        self._device = device_at(call.ordinal)
        with jax.default_device(self._device.in_jax()):
            self._compiled = traced.lower().compile()

    def __call__(self, leaves: Sequence[Any], values: Sequence[Any]) -> list[Any]:
        with self._device, jax.core.eval_context(), jax.disable_jit(False):
            exchange = Exchange(self._library, self._device)
            args, kwargs = self._compiled.in_tree.unflatten(
                exchange.to_jax(value + span.shift, span.type.shape, span.type.dtype, leaf) if span else leaf
                for span, leaf, value in zip(self._spans, leaves, values, strict=True)
            )
            results = jax.tree.leaves(self._compiled(*args, **kwargs))
            if not results:
                jax.effects_barrier()  # There is nothing else by which to wait until the arguments have been read.
            return [exchange.from_jax(result, dtype) for result, dtype in zip(results, self._dtypes, strict=True)]


def _is_4_bit(dtype: Any) -> bool:
    return jax.dtypes.itemsize_bits(dtype) == 4


def _as_stored(x: Any, order: Order | None) -> Any:
    """A result with its axes in their order in memory, and with a byte for each 4-bit element, as in CuPy."""
    if _is_4_bit(jnp.result_type(x)):
        x = jax.lax.bitcast_convert_type(x, jnp.uint4).astype(jnp.uint8)
    return jax.lax.transpose(x, order) if order else x
