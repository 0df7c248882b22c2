"""Flax NNX modules are changed in place. Under `fusetrace.jit`, as under `jax.jit`, the function gets only a copy."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import jax

from fusetrace import compat


def call_and_watch_modules(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], dynamic: Any) -> Any:
    """`fn(*args, **kwargs)`. It warns if that changes a module among the `dynamic` arguments, and drops the change."""
    kind = getattr(sys.modules.get("flax.nnx"), "Pytree", None)
    if kind is None:
        return fn(*args, **kwargs)
    nodes = jax.tree.leaves(dynamic, is_leaf=lambda node: isinstance(node, kind))
    modules = [node for node in nodes if isinstance(node, kind)]
    before = jax.tree.leaves(modules)
    result = fn(*args, **kwargs)
    kept = set(map(id, (*before, *jax.tree.leaves(result)))) if modules else set()
    if changed := [module for module in modules if not kept.issuperset(map(id, jax.tree.leaves(module)))]:
        names = " and ".join(dict.fromkeys(type(module).__name__ for module in changed))
        warnings.warn(
            f"{compat.function_name(fn)} changes its NNX argument {names}, and THE CHANGE IS LOST: like jax.jit, "
            "fusetrace.jit gives the function a copy. Use nnx.jit in its place and call fusetrace.enable() once, "
            "or return what the function changes.",
            RuntimeWarning,
            stacklevel=2,
        )
    return result
