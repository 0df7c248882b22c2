"""Choose cheaper arithmetic. This happens once, before segmentation, so that cuts cannot change a value.

Each choice looks at an op and its operands, and never at what uses the result. So an expression has the same bits
wherever it is written: a backward pass, another loop or another function can compute a value again and compare it
with a maximum that was saved. For the same reason no product is fused into a later addition, which would give that
addition a different product from the one that the maximum saw.
"""

import math
from dataclasses import replace
from typing import TypeGuard

from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import BF16, F32, F64
from fusetrace.ir.nodes import Constant, Graph, Map, Node, Reduce
from fusetrace.ir.target import Target
from fusetrace.passes.simplify import rewrite
from fusetrace.passes.simplify.shapes import varying_axes

_APPROXIMATIONS = {op: f"fast_{op}" for op in ("exp", "div", "logistic", "tanh")}
_SHARED_BY = 4
"""How many quotients must share a divisor for its reciprocal to pay."""


def choose_arithmetic(graph: Graph, target: Target) -> Graph:
    """Afterwards, shared divisors are inverted once, and bfloat16 ops and softmaxes use the fast functions."""
    return _with_products_in_sums(rewrite(graph, _cheapest_form))


def _with_products_in_sums(graph: Graph) -> Graph:
    """A product that is only a term of a sum goes into it unrounded. The bits of a sum were never promised."""
    users = graph.users()

    def is_term(node_id: int) -> bool:
        readers = [graph[user] for user in users[node_id]]
        is_summed = all(isinstance(each, Reduce) and each.reducer.is_sum for each in readers)
        return is_summed and node_id not in graph.outputs

    nodes = (
        replace(node, op="product") if _is_float_product(node) and is_term(node_id) else node
        for node_id, node in enumerate(graph.nodes)
    )
    return replace(graph, nodes=tuple(nodes))


def _is_float_product(node: Node) -> TypeGuard[Map]:
    return isinstance(node, Map) and node.op == "mul" and node.dtype in (F32, F64)


def _cheapest_form(builder: Builder, _: int, node: Node) -> int:
    if not isinstance(node, Map) or node.op not in _APPROXIMATIONS:
        return builder.add(node)
    if node.dtype == BF16:
        wide = [builder.convert(operand, F32) for operand in node.operands]
        return builder.convert(approximate(builder, node.op, wide), BF16)
    first = builder[node.operands[0]]
    if node.dtype == F32 and node.op == "exp" and _is_shifted(builder, first):
        return approximate(builder, "exp", list(node.operands))
    if node.dtype == F32 and node.op == "div" and is_shared(builder[node.operands[1]]):
        if isinstance(first, Map) and first.op == "fast_exp":
            return approximate(builder, "div", list(node.operands))
        return divide_exactly(builder, *node.operands)
    return builder.add(node)


def _is_shifted(builder: Builder, exponent: Node) -> bool:
    """Whether it is `x - c` for a computed `c` that many elements share, as in a softmax.

    `fast_exp` rounds its exponent once more, which costs about as much accuracy as the subtraction already has.
    """
    if not (isinstance(exponent, Map) and exponent.op == "sub"):
        return False
    shift = builder[exponent.operands[1]]
    return is_shared(shift) and not isinstance(shift, Constant)


def is_shared(node: Node) -> bool:
    varying = varying_axes(node)
    repeats = math.prod(extent for axis, extent in enumerate(node.shape) if axis not in varying)
    return isinstance(node, Constant) or repeats >= _SHARED_BY


def approximate(builder: Builder, op: str, operands: list[int]) -> int:
    if op == "div" and is_shared(builder[operands[1]]):
        return builder.map("mul", operands[0], _reciprocal(builder, operands[1]))
    return builder.map(_APPROXIMATIONS[op], *operands)


def _reciprocal(builder: Builder, divisor: int) -> int:
    return builder.map("div", builder.full_like(divisor, 1), divisor)


def divide_exactly(builder: Builder, dividend: int, divisor: int) -> int:
    """The correctly rounded quotient, from a reciprocal that is scaled away from overflow."""
    scale = builder.map("divisor_scale", divisor)
    scaled = builder.map("mul", divisor, scale)
    return builder.map("refine_quotient", builder.map("mul", dividend, scale), scaled, _reciprocal(builder, scaled))
