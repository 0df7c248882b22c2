"""Functions whose source is copied into the scripts that need them. They use only what every script imports."""

from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import io_callback


def scan(body: Any, fixed: list[Any], carry: list[Any], rows: list[Any], **options: Any) -> list[Any]:
    def step(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
        results = body(*fixed, *carry, *row)
        return results[: len(carry)], results[len(carry) :]

    carry, stacked = lax.scan(step, carry, rows, **options)
    return [*carry, *stacked]


def checkpoint_barrier(operands: list[Any], prevent_cse: Any) -> Any:
    """What stands before the forward pass that `jax.checkpoint` runs again."""
    from jax.extend.core import primitives

    identity = jax.make_jaxpr(lambda *values: values)(*operands).jaxpr
    return primitives.remat_p.bind(*operands, jaxpr=identity, prevent_cse=prevent_cse, differentiated=True, policy=None)


def mesh(shape: tuple[int, ...], names: tuple[Any, ...]) -> Any:
    count = int(np.prod(shape))
    devices = jax.devices() if jax.device_count() >= count else jax.devices("cpu")
    return jax.sharding.Mesh(np.reshape(np.array(devices[:count]), shape), names)


def stand_in(operands: list[Any], types: list[Any], has_effects: bool = False) -> Any:
    """In place of code that is not in this script. The compiler sees a foreign call, which gives ones."""

    def ones(*_: Any) -> list[Any]:
        return [np.ones(each.shape, each.dtype) for each in types]

    return (io_callback if has_effects else jax.pure_callback)(ones, types, *operands)
