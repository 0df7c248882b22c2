"""Flax NNX modules are changed in place. Under `fusetrace.jit`, as under `jax.jit`, the function gets only a copy."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import jax

from fusetrace import compat


def call_and_watch_modules(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], dynamic: Any) -> Any:
    """`fn(*args, **kwargs)`. It warns if that changes a module among the `dynamic` arguments, and drops the change."""
    nnx: Any = sys.modules.get("flax.nnx")
    if not hasattr(nnx, "Pytree"):
        return fn(*args, **kwargs)

    def modules_in(tree: Any) -> list[Any]:
        kinds = nnx.Pytree, nnx.Variable
        nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kinds))
        return [node for node in nodes if isinstance(node, kinds)]

    modules = modules_in(dynamic)
    before = list(map(jax.tree.flatten, modules))
    result = fn(*args, **kwargs)
    returned = set(map(id, (*jax.tree.leaves(result), *modules_in(result)))) if modules else set()

    def is_lost(module: Any, leaves: list[Any], structure: Any) -> bool:
        new_leaves, new_structure = jax.tree.flatten(module)
        written = set(map(id, new_leaves)).difference(map(id, leaves))
        return id(module) not in returned and (new_structure != structure or not written <= returned)

    if changed := [module for module, flat in zip(modules, before, strict=True) if is_lost(module, *flat)]:
        names = " and ".join(dict.fromkeys(type(module).__name__ for module in changed))
        warnings.warn(
            f"{compat.function_name(fn)} writes to its NNX argument {names}, and any change is lost: like jax.jit, "
            "fusetrace.jit gives the function a copy. Use nnx.jit in its place and call fusetrace.enable() once, "
            "or return what the function changes.",
            RuntimeWarning,
            stacklevel=2,
        )
    return result
