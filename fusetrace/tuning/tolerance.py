"""How two legal schedules may differ: in the order of a fold or a scatter, and in what each partial result holds."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import lax

from fusetrace.ir import interpreter
from fusetrace.ir.index import flatten
from fusetrace.ir.nodes import Contract, Fold, Graph, Map, Partial, PartialContract, Reduce, Scatter
from fusetrace.tuning.agreement import FLOAT32_TOLERANCE, epsilon

_NEVER_ROUND = ("max", "min", "select")


def tolerances(graph: Graph) -> list[float]:
    """For each output, the relative error that another order can cause. It is 0 unless floats are accumulated."""
    found: list[float] = []
    for node in graph.nodes:
        tolerance = max((found[operand] for operand in node.operands), default=0.0)
        if (isinstance(node, Fold) and _rounds(node.reducer.body)) or (
            isinstance(node, Contract) and node.dtype.is_float
        ):
            tolerance = max(tolerance, FLOAT32_TOLERANCE)
        elif isinstance(node, Scatter) and node.combiner and not node.unique and _rounds(node.combiner):
            collisions = max(1.0, graph[node.operands[1]].size / node.size)
            tolerance = max(tolerance, FLOAT32_TOLERANCE, 2 * epsilon(node.dtype.numpy) * math.sqrt(collisions))
        found.append(tolerance and max(tolerance, epsilon(node.dtype.numpy)))
    return [found[output] for output in graph.outputs]


def _rounds(combiner: Graph) -> bool:
    return any(isinstance(node, Map) and node.dtype.is_float and node.op not in _NEVER_ROUND for node in combiner.nodes)


def needs_settling(graph: Graph) -> bool:
    return any(isinstance(graph[output], Partial | PartialContract | Scatter) for output in graph.outputs)


def settled(graph: Graph, args: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """The results with partial reductions finished, and with 0 wherever it is open which update of a scatter wins."""
    by_node = dict(zip(graph.outputs, results, strict=True))
    parts = {(node.family, node.result): by_node[each] for each in by_node if isinstance(node := graph[each], Partial)}

    def settle(output: int) -> Any:
        node = graph[output]
        if isinstance(node, Partial):
            combine = Reduce(
                shape=node.shape[1:], dtype=node.dtype, reducer=node.reducer, axes=(0,), result=node.result
            )
            return interpreter.evaluate(combine, [parts[node.family, each] for each in range(len(node.operands))])
        if isinstance(node, PartialContract):
            return by_node[output].sum(0)
        if isinstance(node, Scatter) and (node.combiner is None or node.unique):
            return lax.select(_update_counts(graph, node, args) > 1, jnp.zeros_like(by_node[output]), by_node[output])
        return by_node[output]

    return [settle(output) for output in graph.outputs]


def _update_counts(graph: Graph, scatter: Scatter, args: Sequence[Any]) -> Any:
    """How many valid updates meet at each element."""
    valid, *positions = interpreter.interpret(replace(graph, outputs=scatter.operands[2:]), args)
    grid = interpreter.index_grid(valid.shape, positions, scatter.limits)
    addresses = jnp.broadcast_to(flatten(scatter.index, scatter.shape).evaluate(grid), valid.shape)
    return jnp.zeros(scatter.size, jnp.int32).at[addresses].add(valid.astype(jnp.int32)).reshape(scatter.shape)
