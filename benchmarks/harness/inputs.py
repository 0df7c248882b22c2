"""Random inputs made on the device, at the cost of one small compilation for each shape and type."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

POOL_SIZE = 4_194_301
"""A prime, so that no two rows of an array repeat each other."""
_POOL = jax.ShapeDtypeStruct((POOL_SIZE,), jnp.float32)


def make_inputs(specs: Any) -> Any:
    """Normal floats, and integers below 32,000 (labels, token ids, key words)."""
    leaves, tree = jax.tree.flatten(specs)
    offsets = np.random.default_rng(0).integers(POOL_SIZE, size=len(leaves), dtype=np.uint32)
    return tree.unflatten(filler(s.shape, s.dtype)(_pool(), at) for s, at in zip(leaves, offsets, strict=True))


@functools.cache
def filler(shape: tuple[int, ...], dtype: Any) -> jax.stages.Compiled:
    """Fills an array by going round the pool from an offset."""

    def fill(pool: jax.Array, offset: jax.Array) -> jax.Array:
        positions = (jnp.arange(np.prod(shape, dtype=int), dtype=jnp.uint32) + offset) % POOL_SIZE
        values = pool.at[positions].get(mode="promise_in_bounds").reshape(shape)
        if not jnp.issubdtype(dtype, jnp.floating):
            values = jax.lax.bitcast_convert_type(values, jnp.uint32) % 32_000
        return values.astype(dtype)

    return jax.jit(fill).lower(_POOL, np.uint32(0)).compile()


@functools.cache
def _pool() -> jax.Array:
    return jax.device_put(np.random.default_rng(0).standard_normal(POOL_SIZE, np.float32))
