"""`fusetrace.jit`: `jax.jit` around one call primitive, so dispatch, caching and donation are JAX's own."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import types
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Literal, get_args, overload

import jax
from jax.extend import source_info_util

from fusetrace import compat
from fusetrace.frontend.arguments import Arguments, StaticArguments
from fusetrace.frontend.compilation.to_xla import register_lowering
from fusetrace.frontend.interop.devices import device_at
from fusetrace.frontend.interop.foreign import NOT_FOREIGN, ForeignCalls
from fusetrace.frontend.interop.libraries import unseen_by_torch_compile
from fusetrace.frontend.interop.spans import describe
from fusetrace.frontend.options import Backend, Fallback, Options, as_target, as_tuning_file
from fusetrace.frontend.primitives import strided
from fusetrace.frontend.primitives.call import call_p, left_to_xla, with_options
from fusetrace.frontend.recursion import deeper_stack
from fusetrace.frontend.sharding.partition import raise_original
from fusetrace.frontend.stages import aot
from fusetrace.frontend.stages.lowered import Lowered, called_jaxpr
from fusetrace.frontend.staging import staging
from fusetrace.ir.nodes import Matmul
from fusetrace.ir.target import Target
from fusetrace.pipeline import Pipeline
from fusetrace.runtime.backends import backend_on, devices_of, target_for

register_lowering()
# JAX's messages, such as those of `jax_explain_cache_misses`, then point at the user's line and not at ours.
source_info_util.register_exclusion(os.path.dirname(os.path.dirname(__file__)) + os.sep)

Platform = Literal["cpu", "gpu", "tpu", "rocm"]
"""The values of `backend` that are `jax.jit`'s."""

_NOT_GIVEN: Any = object()
_flatten = jax.tree_util.default_registry.flatten
_PLAIN_TYPES = frozenset((compat.ArrayImpl, bool, int, float, str))


@overload
def jit(
    fn: Callable[..., Any],
    *,
    backend: Backend | Platform | None = ...,
    fallback: Fallback = ...,
    target: Target | str | None = ...,
    pipeline: Pipeline | None = ...,
    autotune: bool | str | os.PathLike[str] = ...,
    matmul: Matmul = ...,
    **jax_jit_options: Any,
) -> Jitted: ...


@overload
def jit(
    *,
    backend: Backend | Platform | None = ...,
    fallback: Fallback = ...,
    target: Target | str | None = ...,
    pipeline: Pipeline | None = ...,
    autotune: bool | str | os.PathLike[str] = ...,
    matmul: Matmul = ...,
    **jax_jit_options: Any,
) -> Callable[[Callable[..., Any]], Jitted]: ...


def jit(
    fn: Callable[..., Any] = _NOT_GIVEN,
    *,
    backend: Backend | Platform | None = "auto",
    fallback: Fallback = "allow",
    target: Target | str | None = None,
    pipeline: Pipeline | None = None,
    autotune: bool | str | os.PathLike[str] = False,
    matmul: Matmul = "auto",
    **jax_jit_options: Any,
) -> Jitted | Callable[[Callable[..., Any]], Jitted]:
    """Like `jax.jit`, but the work runs as fused CUDA kernels. Without `fn`, returns a decorator.

    Args:
        fn: Any function that `jax.jit` takes.
        backend: "cuda" runs the kernels on the GPU, and "emulator" runs the same text on the CPU.
            "auto" or None follows the device on which JAX places the computation. "cpu" and "gpu" are the
            deprecated option of `jax.jit`, which places the computation there.
        fallback: What to do with an operation that has no kernel and is not a library call.
            "allow" lets XLA run it, and "error" raises `UnsupportedError`.
        target: The GPU to schedule for, as a `Target` or a name such as "sm_90". By default, the one in use.
        pipeline: The passes to run, in place of `Pipeline.default()`.
        autotune: Whether to time several schedules of each kernel on the GPU, and use the fastest. The winners
            are saved, and a path in place of True names the file for them.
        matmul: Who runs matrix products: "fusetrace", "xla", or with "auto" whoever is expected to be faster.
        **jax_jit_options: The options of `jax.jit`, such as `static_argnums` and `donate_argnums`.
    """
    ours: Any = backend or "auto"
    if backend in get_args(Platform) or not isinstance(ours, str):
        ours, jax_jit_options["backend"] = "auto", backend
    # An iterator of names or positions could be read only once.
    jax_jit_options = {name: tuple(x) if isinstance(x, Iterator) else x for name, x in jax_jit_options.items()}
    options = Options(ours, fallback, as_target(target), pipeline, as_tuning_file(autotune), matmul)
    if fn is _NOT_GIVEN:
        return lambda fn: Jitted(fn, options, jax_jit_options)
    return Jitted(fn, options, jax_jit_options)


class Jitted:
    """A function that `jit` has wrapped."""

    # `functools.wraps` copies a function's `__dict__` onto another, so our own state must not be in it.
    __slots__ = (
        "__dict__",
        "__weakref__",
        "_fn",
        "_foreign",
        "_jax_options",
        "_jit",
        "_may_move",
        "_options",
        "_static",
    )

    def __init__(self, fn: Callable[..., Any], options: Options, jax_options: dict[str, Any]) -> None:
        self._static = StaticArguments.of(fn, jax_options)
        functools.update_wrapper(self, fn, updated=())
        self.__name__ = compat.function_name(fn)
        # As with `jax.jit`, the function's own attributes carry over. Ours take the place of any with the same name.
        inherited = {name: value for name, value in getattr(fn, "__dict__", {}).items() if not hasattr(Jitted, name)}
        self.__dict__ = inherited | self.__dict__
        self._fn, self._options, self._jax_options = fn, options, jax_options
        self._jit: Any = compat.jax_jit(staging(fn, self._static, options), **jax_options)
        self._foreign = ForeignCalls(fn, self._static, options, jax_options)
        self._may_move = options.backend == "emulator"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not (self._may_move or kwargs):  # A warm call's cost is all here, so the usual arguments go straight on.
            for argument in args:
                if type(argument) not in _PLAIN_TYPES:
                    break
            else:
                try:
                    return self._jit(*args)
                except jax.errors.JaxRuntimeError as error:
                    self._raise_a_clearer_error(error, args, kwargs)
                    raise
        return unseen_by_torch_compile(self._call, args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            if not self._may_move and _has_only_plain_leaves((args, kwargs)):
                return self._jit(*args, **kwargs)
            if (results := self._foreign(args, kwargs)) is not NOT_FOREIGN:
                return results
            if self._may_move and jax.default_backend() != "cpu":
                args, kwargs = self._pack(*self._static.map_others(_move_to_cpu, args, kwargs))
                with self._device_scope(), deeper_stack:
                    return _move_to_cpu(self._jit(*args, **kwargs), and_cotangents=True)
            args, kwargs = self._pack(args, kwargs)
            if compat.is_eager():
                return self._jit(*args, **kwargs)
            compat.register_rules_of_imported_tools(call_p)
            # Pallas compiles the whole of a kernel's body itself.
            with left_to_xla(left_to_xla.value or compat.in_pallas_kernel()), deeper_stack:
                return self._jit(*args, **kwargs)
        except jax.errors.JaxRuntimeError as error:
            self._raise_a_clearer_error(error, args, kwargs)
            raise

    def _raise_a_clearer_error(self, error: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Returns if there is none."""
        raise_original(error)
        if "RESOURCE_EXHAUSTED" in str(error) and (kernels := self._lower(args, kwargs).kernels):
            names = ", ".join(dict.fromkeys(kernel.name for kernel in kernels))
            raise type(error)(f"{error}\nThe memory was for {self!r}, whose kernels are {names}.") from None

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        attributes = {name: value for name, value in self.__dict__.items() if not name.startswith("_")}
        return Jitted, (self._fn, self._options, self._jax_options), attributes

    def __repr__(self) -> str:
        return f"<fusetrace.jit of {self._fn!r}>"

    def lower(self, /, *args: Any, target: Any = _NOT_GIVEN, **kwargs: Any) -> Lowered:
        """Runs the passes for these arguments, which may be `jax.ShapeDtypeStruct`s. Needs no GPU.

        A `Target` or a name such as "sm_90" as `target` overrides the function's. Any other value goes to a
        function that takes an argument of that name.
        """
        if target is not _NOT_GIVEN and self._is_argument(target, args):
            kwargs["target"] = target
        elif target is not _NOT_GIVEN and target is not None:
            retargeted = Jitted(self._fn, replace(self._options, target=as_target(target)), self._jax_options)
            return retargeted.lower(*args, **kwargs)
        return self._lower(args, kwargs)

    def _is_argument(self, target: Any, args: tuple[Any, ...]) -> bool:
        """Whether what `lower` got as `target` is meant for the function."""
        if isinstance(target, Target) or (isinstance(target, str) and target.startswith("sm_")):
            return False
        try:
            bound = inspect.signature(self._fn).bind_partial(*args, target=target)
        except (TypeError, ValueError):
            return False
        # Where only `**kwargs` would take it, a string is more likely a misspelt GPU.
        return "target" in (*bound.arguments, *self._static.names) or not isinstance(target, str | None)

    def _lower(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Lowered:
        with self._device_scope(), deeper_stack:
            if foreign := describe(self._static, args, kwargs):
                traced, is_plain = self._foreign.trace(foreign).traced, False
            else:
                packed_args, packed_kwargs = self._pack(args, kwargs)
                traced = self._jit.trace(*packed_args, **packed_kwargs)
                is_plain = not any(isinstance(x, strided.StridedTree) for x in (*packed_args, *packed_kwargs.values()))
            # What `compile` gives takes row-major arrays, so a trace for other layouts will not do for it.
            trace = (lambda: traced) if is_plain else (lambda: self._jit.trace(*args, **kwargs))
            lower_in_jax = compat.with_current_settings(functools.partial(_lower_in_jax, trace, self._options))
            jaxpr = called_jaxpr(traced)
        if foreign:
            target = self._options.target or device_at(foreign.ordinal).target()
        else:
            devices = () if self._may_move else devices_of(jax.tree.leaves(self._static.blanked(args, kwargs)))
            target = self._options.target or target_for(backend_on(devices))
        return Lowered(jaxpr, self._options, target, lower_in_jax)

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """JAX's own traced stage. What is compiled from it takes row-major arrays, as with `jax.jit`."""
        with self._device_scope():
            return aot.Traced(self._jit.trace(*args, **kwargs))

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """The shapes and dtypes of the results."""
        if foreign := describe(self._static, args, kwargs):
            args, kwargs = foreign.abstract
        return self._jit.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        """Forgets every trace and executable of this function."""
        self._jit.clear_cache()
        self._foreign = ForeignCalls(self._fn, self._static, self._options, self._jax_options)

    @property
    def _fun(self) -> Callable[..., Any]:
        """Private in JAX too, but libraries unwrap a jitted function with it."""
        return self._fn

    def _cache_size(self) -> int:
        """Private in JAX too, but libraries' tests count compilations with it."""
        return int(self._jit._cache_size())

    def _device_scope(self) -> Any:
        if self._may_move and jax.default_backend() != "cpu":
            return jax.default_device(jax.local_devices(backend="cpu")[0])
        return contextlib.nullcontext()

    def _pack(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """The arguments with their strided NumPy arrays as spans and layouts."""
        if self._jax_options.get("in_shardings") is not None:
            return args, kwargs  # These describe the arrays and not their spans, and JAX cuts those up on the host.
        return self._static.map_others(strided.pack, args, kwargs)


def _has_only_plain_leaves(tree: Any) -> bool:
    try:
        return _PLAIN_TYPES.issuperset(map(type, _flatten(tree)[0]))
    except (TypeError, ValueError):  # A static argument need not be a valid pytree. JAX reports any other.
        return False


def _lower_in_jax(trace: Callable[[], jax.stages.Traced], traced_with: Options, options: Options) -> Any:
    return (trace() if options == traced_with else with_options(trace(), options)).lower()


def _move_to_cpu(tree: Any, *, and_cotangents: bool = False) -> Any:
    """Commits the JAX arrays in a pytree to the CPU. A backward pass runs where its cotangents are."""
    cpu = jax.local_devices(backend="cpu")[0]

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array) or isinstance(leaf, jax.ref.Ref):
            return leaf
        if not isinstance(leaf, jax.core.Tracer) and all(device.platform == "cpu" for device in leaf.devices()):
            return leaf
        return jax.device_put(leaf, cpu, src=cpu if and_cotangents else None)

    return jax.tree.map(move, tree)
