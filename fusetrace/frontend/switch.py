"""`enable` and `disable`: every `jax.jit` of the process is compiled by fusetrace.

`jax.jit` itself is not replaced, since libraries have already called it. Each function's jaxpr is instead put in
our call primitive when JAX lowers it. The switch is in the key of JAX's caches, so no executable goes stale.
"""

import functools
import inspect
import os
import sys
import types
from dataclasses import replace

import jax

from fusetrace import compat
from fusetrace.compat import Jaxpr
from fusetrace.frontend.compilation.to_xla import register_lowering
from fusetrace.frontend.options import Backend, Fallback, Options, as_target, as_tuning_file
from fusetrace.frontend.primitives.call import call_p, left_to_xla, wrap_body
from fusetrace.ir.nodes import Matmul
from fusetrace.ir.target import Target
from fusetrace.pipeline import Pipeline

register_lowering()

enabled = jax.make_user_context(None)
"""The `Options` for every `jax.jit`, or None. Within `with enabled(None)`, one thread's are XLA's."""

_JAX = tuple(path + os.sep for path in jax.__path__)
_FUSETRACE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LOOPS = ("scan", "while")
"""Outside any `jax.jit`, JAX compiles such a primitive as a function of its name."""
_WRAPPERS = ("pmap.py", "checkify.py")
"""Their functions of the user's take a name and a file of JAX's."""
_PUBLIC_MODULES = ("jax.nn", "jax.numpy", "jax.lax", "jax.random", "jax.image", "jax.ops", "jax.scipy.special")


def enable(
    *,
    backend: Backend | None = "auto",
    fallback: Fallback = "allow",
    target: Target | str | None = None,
    pipeline: Pipeline | None = None,
    autotune: bool | str | os.PathLike[str] = False,
    matmul: Matmul = "auto",
) -> "_Restorer":
    """From now on, fusetrace compiles every `jax.jit` function in every thread, also those that were made earlier.

    The options are those of `fusetrace.jit`, whose functions keep their own. Op-by-op `jax.numpy` calls stay XLA's.
    In a `with` statement, the earlier setting comes back at the end.
    """
    tuning_file = as_tuning_file(autotune)
    options = Options(backend or "auto", fallback, as_target(target), pipeline, tuning_file, matmul)
    _install()
    restorer = _Restorer(enabled.get_global())
    enabled.set_global(replace(options, spares_host=options.backend != "emulator"))
    return restorer


def disable() -> None:
    """Undoes `enable`: `jax.jit` functions are XLA's again."""
    enabled.set_global(None)


class _Restorer:
    def __init__(self, earlier: Options | None) -> None:
        self._earlier = earlier

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        enabled.set_global(self._earlier)

    def __repr__(self) -> str:
        return "<fusetrace compiles every jax.jit until fusetrace.disable()>"


@functools.cache
def _install() -> None:
    compat.rewrite_before_lowering(_as_ours)


def _as_ours(jaxpr: Jaxpr) -> Jaxpr:
    options = enabled.value
    if options is None or left_to_xla.value or any(eqn.primitive is call_p for eqn in jaxpr.eqns) or _is_one_op(jaxpr):
        return jaxpr
    return wrap_body(jaxpr, options)


def _is_one_op(jaxpr: Jaxpr) -> bool:
    """Whether it is one of the small functions that JAX, or fusetrace itself, has put under `jax.jit`."""
    name, file = compat.origin_of(jaxpr)
    if not file.startswith(_JAX):
        return file.startswith(_FUSETRACE)
    return not (name in _LOOPS or os.path.basename(file) in _WRAPPERS or _is_exported_plain(name, file))


def _is_exported_plain(name: str, file: str) -> bool:
    """Whether JAX exports that function with no `jax.jit` of its own, so that this one is the user's."""
    modules = (vars(sys.modules[each]) for each in _PUBLIC_MODULES if each in sys.modules)
    functions = (inspect.unwrap(module[name], stop=compat.is_jitted) for module in modules if name in module)
    return any(isinstance(each, types.FunctionType) and each.__code__.co_filename == file for each in functions)
