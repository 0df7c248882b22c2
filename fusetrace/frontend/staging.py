"""The function that `fusetrace.jit` hands to `jax.jit` in place of the user's."""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import jax

from fusetrace.frontend import strided
from fusetrace.frontend.arguments import StaticArguments
from fusetrace.frontend.call import left_to_xla, stage
from fusetrace.frontend.options import Options

Function = Callable[..., Any]

_stagings: weakref.WeakKeyDictionary[Function, dict[Any, Function]] = weakref.WeakKeyDictionary()


def staging(fn: Function, static: StaticArguments, options: Options) -> Function:
    """A function like `fn` that stages it as one call. The caller must keep `fn` alive.

    JAX caches by function, so wrapping one function twice gives the same result, and compiles once.
    """
    if not isinstance(fn, types.FunctionType):
        return _staging(fn, static, options)
    known = _stagings.setdefault(fn, {})
    if (static, options) not in known:
        known[static, options] = _staging(weakref.proxy(fn), static, options)
    return known[static, options]


def _staging(fn: Function, static: StaticArguments, options: Options) -> Function:
    # With `fn`'s name and signature, JAX resolves argument names and words its errors as it would for `fn`.
    @functools.wraps(fn, updated=())
    def staged(*args: Any, **kwargs: Any) -> Any:
        @functools.wraps(fn, updated=())
        def traced(*dynamic_args: Any, **dynamic_kwargs: Any) -> Any:
            unpacked = static.map_others(strided.unpack, dynamic_args, dynamic_kwargs)
            all_args, all_kwargs = static.restored(unpacked, (args, kwargs))
            return fn(*all_args, **all_kwargs)

        if jax.config.values["jax_disable_jit"] or left_to_xla.value:
            return traced(*args, **kwargs)
        return stage(traced, *static.blanked(args, kwargs), options)

    return staged
