"""Made-up arguments for a graph, filled on the device. 64-bit types must be enabled."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from fusetrace.ir.nodes import Fold, Gather, Graph, Input, Node, Scatter, upstream

SIGNED = (-1.0, 1.0)
POSITIVE = (0.3, 0.9)
"""In the domain of logarithms, roots, quotients and nearly every other function."""

_PARTIAL_STATISTICS = (1.0, 2.0)
"""A reducer of tuples is associative only on tuples that can occur, whose counts and sums are at least 1."""
_PLAIN_INTEGERS = 100
_STRIDE = 2_654_435_761
"""A prime, so that an index array has no repeats until it has used every valid index."""


def inputs_of(graph: Graph) -> list[Input]:
    return [node for node in graph.nodes if isinstance(node, Input)]


def make_arguments(graph: Graph, floats: tuple[float, float]) -> list[jax.Array]:
    """Floats are uniform in the given range. Integers that a gather or scatter uses as indices are in its range."""
    bounds = _index_bounds(graph)
    tuples = (node.operands for node in graph.nodes if isinstance(node, Fold) and len(node.operands) > 1)
    statistics = {
        each for operands in tuples if all(graph[each].dtype.is_float for each in operands) for each in operands
    }
    return [
        _fill(node, number, _PARTIAL_STATISTICS if number in statistics else floats, bounds.get(number))
        for number, node in enumerate(inputs_of(graph))
    ]


def make_junk(nodes: Sequence[Node]) -> list[jax.Array]:
    """Always the same values, which no kernel is likely to compute."""
    return [_fill(node, 1_000_003 + number, (2.0, 6.0), None) for number, node in enumerate(nodes)]


@functools.lru_cache(maxsize=256)
def filler(shape: tuple[int, ...], dtype: Any) -> jax.stages.Compiled:
    """Takes a seed, the range of a float, and the bound of any other type."""

    def fill(seed: jax.Array, low: jax.Array, high: jax.Array, bound: jax.Array) -> jax.Array:
        steps = (jnp.arange(math.prod(shape), dtype=jnp.uint64).reshape(shape) + seed) * np.uint64(_STRIDE)
        if jnp.issubdtype(dtype, jnp.integer):
            return (steps % bound).astype(dtype)
        for _ in range(2):
            steps = (steps ^ (steps >> 29) ^ seed) * np.uint64(0x9E3779B97F4A7C15)
        uniform = (steps >> 40).astype(jnp.float32) * np.float32(2**-24)
        return uniform < 0.5 if dtype == np.bool_ else (low + (high - low) * uniform).astype(dtype)

    return jax.jit(fill).lower(np.uint64(0), np.float32(0), np.float32(0), np.uint64(0)).compile()


def _fill(node: Node, seed: int, floats: tuple[float, float], index_bound: int | None) -> jax.Array:
    dtype, bound = node.dtype.numpy, index_bound or _PLAIN_INTEGERS
    if node.dtype.is_integer:
        bound = min(bound, int(ml_dtypes.iinfo(dtype).max) + 1)
    array: jax.Array = filler(node.shape, dtype)(np.uint64(seed), *map(np.float32, floats), np.uint64(bound))
    return array


def _index_bounds(graph: Graph) -> dict[int, int]:
    """For each node that run-time positions are computed from, the least of their limits."""
    bounds: dict[int, int] = {}
    for node in graph.nodes:
        if isinstance(node, Gather | Scatter) and node.limits:
            for position, limit in zip(node.operands[-len(node.limits) :], node.limits, strict=True):
                for node_id in upstream(graph.nodes, [position]):
                    bounds[node_id] = min(limit, bounds.get(node_id, limit))
    return bounds
