"""Choose cheaper arithmetic. This happens once, before segmentation, so that cuts cannot change a value."""

import numpy as np

from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import BF16, F16, F32, F64
from fusetrace.ir.nodes import Concat, Constant, Gather, Graph, Map, Node, Pad, Reduce, View
from fusetrace.ir.ops import OPS
from fusetrace.ir.target import Target
from fusetrace.passes.repeatable import must_be_repeatable
from fusetrace.passes.simplify import rewrite
from fusetrace.passes.simplify.shapes import varying_axes

_APPROXIMATIONS = {op: f"fast_{op}" for op in ("exp", "div", "logistic", "tanh")}
_SHARED_BY = 4
"""How many quotients must share a divisor for its reciprocal to pay."""


def choose_arithmetic(graph: Graph, target: Target) -> Graph:
    """Afterwards, lone products are fused into their sums, and shared divisors are inverted once.

    Float32 values that only ever reach a 16-bit result use functions that are good to a few float32 ulps.
    """
    users = graph.users()
    exact = set(graph.outputs) | must_be_repeatable(graph)
    coarse = _only_seen_coarsely(graph, users, exact)
    lone_products: set[int] = set()

    def rule(builder: Builder, old_id: int, node: Node) -> int:
        if not isinstance(node, Map):
            return builder.add(node)
        if node.dtype == BF16 and node.op in _APPROXIMATIONS:
            wide = [builder.convert(operand, F32) for operand in node.operands]
            return builder.convert(_approximate(builder, node.op, wide), BF16)
        if node.dtype == F32 and node.op in _APPROXIMATIONS:
            is_hidden = old_id in coarse and (node.op != "exp" or _is_shifted(graph, old_id))
            if is_hidden or _is_summed_weight(graph, old_id, users, coarse, exact):
                return _approximate(builder, node.op, list(node.operands))
            if node.op == "div" and _is_shared(builder[node.operands[1]]):
                return _divide_exactly(builder, *node.operands)
        if node.dtype in (F32, F64) and node.op in ("add", "sub"):
            for side, old_operand in enumerate(graph[old_id].operands):
                product = builder[node.operands[side]]
                if old_operand in lone_products and isinstance(product, Map) and product.op == "mul":
                    return _contract(builder, node, side)
        if node.op == "mul" and len(users[old_id]) == 1 and old_id not in exact:
            lone_products.add(old_id)
        return builder.add(node)

    return rewrite(graph, rule)


def _only_seen_coarsely(graph: Graph, users: list[list[int]], exact: set[int]) -> set[int]:
    """The float32 nodes from which every path leads smoothly to a rounding to 16 bits, and their guards."""
    coarse: set[int] = set()
    for node_id in reversed(range(len(graph.nodes))):
        is_internal = (graph[node_id].dtype == F32 or _is_guard(graph, node_id, users)) and node_id not in exact
        if is_internal and all(_hides_error(graph[user], user in coarse) for user in users[node_id]):
            coarse.add(node_id)
    return coarse


def _is_guard(graph: Graph, node_id: int, users: list[list[int]]) -> bool:
    """Whether it is an `is_finite` that only selects. A few ulps change its answer only where a value overflows."""
    return _is_op(graph[node_id], "is_finite") and all(_is_op(graph[user], "select") for user in users[node_id])


def _is_op(node: Node, op: str) -> bool:
    return isinstance(node, Map) and node.op == op


def _hides_error(user: Node, is_coarse: bool) -> bool:
    match user:
        case Map(op="convert"):
            return user.dtype in (BF16, F16)
        case Map(op="is_finite"):
            return is_coarse
        case Map():
            return is_coarse and OPS[user.op].smooth
        case Reduce():
            return is_coarse and user.reducer.name in ("add", "max", "min")
    return is_coarse and isinstance(user, View | Pad | Concat | Gather)


def _is_shifted(graph: Graph, node_id: int) -> bool:
    """Whether an `exp` takes `x - c` for a shared `c`, as in a softmax.

    Any other may matter at large operands, where the error of `fast_exp` would show after a cancellation.
    """
    gap = graph[graph[node_id].operands[0]]
    return isinstance(gap, Map) and gap.op == "sub" and _is_shared(graph[gap.operands[1]])


def _is_summed_weight(graph: Graph, node_id: int, users: list[list[int]], coarse: set[int], exact: set[int]) -> bool:
    """Whether this is `exp(x - maximum)`, and is only summed or seen coarsely.

    The error of `fast_exp` grows with the distance below the maximum, where the terms are too small to count.
    """
    node = graph[node_id]
    gap = graph[node.operands[0]]
    if not (isinstance(node, Map) and node.op == "exp" and isinstance(gap, Map) and gap.op == "sub"):
        return False
    values, bound = gap.operands
    highest = graph[bound]
    while isinstance(highest, View) or (isinstance(highest, Map) and highest.op == "select"):
        highest = graph[highest.operands[0 if isinstance(highest, View) else 1]]
    if not (isinstance(highest, Reduce) and highest.reducer.name == "max" and highest.operands == (values,)):
        return False

    def sums_rows(user: Node) -> bool:
        return isinstance(user, Reduce) and user.reducer.name == "add" and user.axes == highest.axes

    harmless = (sums_rows(graph[user]) or _hides_error(graph[user], user in coarse) for user in users[node_id])
    return node_id not in exact and all(harmless)


def _is_shared(divisor: Node) -> bool:
    varying = varying_axes(divisor)
    repeats = np.prod([extent for axis, extent in enumerate(divisor.shape) if axis not in varying])
    return isinstance(divisor, Constant) or bool(repeats >= _SHARED_BY)


def _approximate(builder: Builder, op: str, operands: list[int]) -> int:
    if op == "div" and _is_shared(builder[operands[1]]):
        return builder.map("mul", operands[0], _reciprocal(builder, operands[1]))
    return builder.map(_APPROXIMATIONS[op], *operands)


def _reciprocal(builder: Builder, divisor: int) -> int:
    return builder.map("div", builder.full_like(divisor, 1), divisor)


def _divide_exactly(builder: Builder, dividend: int, divisor: int) -> int:
    """The correctly rounded quotient, from a reciprocal that is scaled away from overflow."""
    scale = builder.map("divisor_scale", divisor)
    scaled = builder.map("mul", divisor, scale)
    return builder.map("refine_quotient", builder.map("mul", dividend, scale), scaled, _reciprocal(builder, scaled))


def _contract(builder: Builder, node: Map, side: int) -> int:
    left, right = builder[node.operands[side]].operands
    addend = node.operands[1 - side]
    if node.op == "sub" and side == 0:
        addend = builder.map("neg", addend)
    elif node.op == "sub":
        right = builder.map("neg", right)
    return builder.map("fma", left, right, addend)
