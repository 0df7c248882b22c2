"""What the way in which a float is computed says about its value. Any of them may still be NaN."""

import math
from collections.abc import Sequence

from fusetrace.ir.builder import Builder
from fusetrace.ir.nodes import Constant, Map, Node, Reduce, View
from fusetrace.ir.reducers import moments

_DEPTH = 10
"""How far back to look."""


def is_never_infinite(builder: Builder, node_id: int, depth: int = _DEPTH) -> bool:
    """Such as `rsqrt(variance + epsilon)`."""
    node = builder[node_id]
    if isinstance(node, View) and depth:
        return is_never_infinite(builder, node.operands[0], depth - 1)
    if isinstance(node, Map) and node.op == "rsqrt":
        return _lower_bound(builder, node.operands[0], depth) > 0
    return isinstance(node, Constant) and not math.isinf(node.value)


def _lower_bound(builder: Builder, node_id: int, depth: int) -> float:
    node = builder[node_id]
    if isinstance(node, Constant):
        return math.inf if math.isnan(node.value) else float(node.value)
    if not depth or not isinstance(node, View | Map | Reduce):
        return -math.inf
    op = node.op if isinstance(node, Map) else node.reducer.op if isinstance(node, Reduce) else "view"
    is_square = op == "mul" and node.operands[:1] == node.operands[1:]
    is_sum_of_squares = (
        isinstance(node, Reduce) and node.dtype.is_float and (node.reducer, node.result) == (moments(node.dtype), 2)
    )
    if is_square or is_sum_of_squares or op == "abs":
        return 0.0
    if op not in ("view", "max", "add", "mul", "div"):
        return -math.inf
    bounds = [_lower_bound(builder, operand, depth - 1) for operand in node.operands]
    if op in ("view", "max"):
        return max(bounds)
    # A divisor that is not below zero may yet be -0.0.
    if min(bounds) < 0 or (op == "div" and not bounds[1]):
        return -math.inf
    return max(bounds) if op == "add" else 0.0


def is_mean(builder: Builder, node_id: int, values: int, axes: Sequence[int]) -> bool:
    """Whether the node is the mean of `values` over these axes, perhaps rounded."""
    node = builder[node_id]
    while isinstance(node, Map) and node.op == "convert" and node.dtype.is_float:
        node = builder[node.operands[0]]
    if not (isinstance(node, Map) and node.op in ("mul", "div")):
        return False
    total, scale = (builder[operand] for operand in node.operands)
    if not (isinstance(total, Reduce) and total.reducer.is_sum and isinstance(scale, Constant)):
        return False
    count = builder[values].size // total.size
    is_whole = total.operands == (values,) and total.axes == tuple(axes)
    return is_whole and math.isclose(scale.value, count if node.op == "div" else 1 / count, rel_tol=1e-6)


def is_maximum(nodes: Sequence[Node], node_id: int, values: int, axes: Sequence[int]) -> bool:
    """Whether it is the maximum of `values` over at least these axes, or a `select` of that and a stand-in."""
    node = nodes[node_id]
    while isinstance(node, View) or (isinstance(node, Map) and node.op in ("select", "convert")):
        node = nodes[node.operands[1 if len(node.operands) > 1 else 0]]
    is_highest = isinstance(node, Reduce) and node.reducer.op == "max" and set(node.axes) >= set(axes)
    return is_highest and node.operands == (values,)
