"""The function that `fusetrace.jit` hands to `jax.jit` in place of the user's."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import jax

from fusetrace import compat
from fusetrace.frontend.arguments import StaticArguments
from fusetrace.frontend.nnx import call_and_watch_modules
from fusetrace.frontend.options import Options
from fusetrace.frontend.primitives import strided
from fusetrace.frontend.primitives.call import left_to_xla, stage

Function = Callable[..., Any]

_stagings: dict[int, dict[Any, Function]] = {}
"""By the `id` of the user's function, which need not be hashable. An entry goes when its function does."""


def staging(fn: Function, static: StaticArguments, options: Options) -> Function:
    """A function like `fn` that stages it as one call. The caller must keep `fn` alive.

    JAX caches by function, so wrapping one function twice gives the same result, and compiles once.
    """
    if id(fn) not in _stagings:
        weakref.finalize(fn, _stagings.pop, id(fn), None)
    known = _stagings.setdefault(id(fn), {})
    if (static, options) not in known:
        known[static, options] = _Staged(fn, static, options)
    return known[static, options]


class _Staged:
    """Has a function's name, signature and repr, so that JAX resolves arguments and words errors as it would for it."""

    def __init__(self, fn: Function, static: StaticArguments, options: Options) -> None:
        self._reference, self._static, self._options = weakref.ref(fn), static, options
        self.__name__ = compat.function_name(fn)
        self.__qualname__ = getattr(fn, "__qualname__", self.__name__)

    @property
    def _fn(self) -> Function:
        fn = self._reference()
        assert fn is not None
        return fn

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._fn)

    @property
    def __wrapped__(self) -> Function:
        """The function whose file and line JAX reports."""
        fn = self._fn
        while isinstance(fn, functools.partial):
            fn = fn.func
        return fn

    def __repr__(self) -> str:
        return repr(self._reference())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        fn, static = self._fn, self._static

        @functools.wraps(self, updated=())
        def traced(*dynamic_args: Any, **dynamic_kwargs: Any) -> Any:
            unpacked = static.map_others(strided.unpack, dynamic_args, dynamic_kwargs)
            all_args, all_kwargs = static.restored(unpacked, (args, kwargs))
            return call_and_watch_modules(fn, all_args, all_kwargs, static.blanked(*unpacked))

        # JAX calls us without making a jaxpr when it looks for the operation that made a NaN.
        if jax.config.values["jax_disable_jit"] or left_to_xla.value or not compat.is_making_jaxpr():
            return traced(*args, **kwargs)
        return stage(traced, *static.blanked(args, kwargs), self._options)
