"""Finds the winners that release 0.1 saved.

An entry's key hashes a segment's text, and that release spelt some arithmetic differently: it fused products into
additions, and used the fast functions wherever only a 16-bit result saw them. Here a segment is spelt its way again,
only to name it. Nothing in this file decides what a kernel computes.
"""

from dataclasses import replace
from typing import Any

from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import BF16, BOOL, F16, F32, F64
from fusetrace.ir.nodes import (
    Concat,
    Constant,
    Fold,
    Gather,
    Graph,
    Input,
    Map,
    Node,
    Pad,
    Reduce,
    Result,
    View,
    upstream,
)
from fusetrace.ir.program import Rejected, Segment
from fusetrace.ir.schedule import Schedule, Scheduled
from fusetrace.ir.section import Access, Section
from fusetrace.ir.target import Target
from fusetrace.passes.arithmetic import approximate, divide_exactly, is_shared
from fusetrace.passes.domain.find import find_domain
from fusetrace.passes.schedule.keep import ways_to_keep
from fusetrace.passes.schedule.legality import check_schedule
from fusetrace.passes.schedule.search import costed
from fusetrace.passes.simplify import rewrite
from fusetrace.tuning.records import schedule_from

_SMOOTH = (
    "add", "sub", "mul", "div", "neg", "abs", "square", "one_minus_square", "integer_pow", "fma", "fmuladd", "max",
    "min", "clamp", "select", "sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "log", "log2", "log1p", "logistic",
    "sin", "cos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "erf", "erfc", "is_finite",
)  # fmt: skip
"""The ops that keep a small relative error small."""


def former_section(graph: Graph, segment: Segment[Scheduled]) -> Section | None:
    """The section that the first release made of the segment's nodes, as far as they alone can tell."""
    body = _body(graph, segment)
    if sum(isinstance(node, Input | Result) for node in body.nodes) > len(segment.inputs):
        return None  # It only fills an array that another segment completes, and so has no arithmetic.
    section = find_domain(_with_former_arithmetic(rewrite(body, _plain_form)))
    return None if isinstance(section, Rejected) else section


def migrated(record: Any, former: Section, work: Scheduled, target: Target) -> Schedule:
    """A schedule of the former section, for the present one. A malformed record raises `ValueError`."""
    schedule = schedule_from(record, work.section)
    present = dict(zip(_accesses(former), _accesses(work.section), strict=True))
    if not present.keys() >= {*schedule.staged, schedule.align_to} - {None}:
        raise ValueError("it stages or aligns to a value that is neither a load nor a store")
    schedule = replace(
        schedule,
        staged=tuple(sorted(present[each] for each in schedule.staged)),
        align_to=None if schedule.align_to is None else present[schedule.align_to],
    )
    if present.keys() >= set(schedule.kept):
        return replace(schedule, kept=tuple(sorted(present[each] for each in schedule.kept)))
    # A computed value need not exist any more, so the cost model chooses what to keep in its place.
    ways = [replace(schedule, kept=keep.kept) for keep in ways_to_keep(work.broadcast, target)]
    legal = [each for each in ways if not check_schedule(work.section, each, target)]
    return min(legal, key=lambda each: costed(work.contiguity, each, target).microseconds, default=schedule)


def _accesses(section: Section) -> list[int]:
    """Loads and stores, in an order that does not depend on the arithmetic between them."""
    found = [(value_id, value) for value_id, value in enumerate(section.values) if isinstance(value, Access)]
    return [value_id for value_id, value in sorted(found, key=lambda pair: (pair[1].buffer.name, str(pair[1].index)))]


def _body(graph: Graph, segment: Segment[Scheduled]) -> Graph:
    new_ids: dict[int, int] = {}
    nodes: list[Node] = []
    for node_id in sorted({*segment.inputs, *upstream(graph.nodes, segment.outputs, set(segment.inputs))}):
        node, new_ids[node_id] = graph[node_id], len(nodes)
        if node_id in segment.inputs:
            nodes.append(Input(shape=node.shape, dtype=node.dtype, position=segment.inputs.index(node_id)))
        else:
            nodes.append(node.changed(operands=tuple(new_ids[each] for each in node.operands)))
    return Graph(tuple(nodes), tuple(new_ids[each] for each in segment.outputs))


def _is_op(node: Node, *ops: str) -> bool:
    return isinstance(node, Map) and node.op in ops


def _plain_form(builder: Builder, _: int, node: Node) -> int:
    """Undoes what the "arithmetic" pass chose, except for bfloat16 ops, which both releases treat alike."""

    def unviewed(node_id: int) -> Node:
        found = builder[node_id]
        return builder[found.operands[0]] if isinstance(found, View) else found

    def viewed_like(node_id: int, operand: int) -> int:
        found = builder[node_id]
        return builder.add(found.changed(operands=(operand,))) if isinstance(found, View) else operand

    def unscaled(node_id: int) -> int | None:
        product = unviewed(node_id)
        others = [each for each in product.operands if not _is_op(unviewed(each), "divisor_scale")]
        return viewed_like(node_id, others[0]) if _is_op(product, "mul") and len(others) == 1 else None

    if _is_op(node, "fast_exp") and _is_op(builder[node.operands[0]], "sub"):
        return builder.map("exp", *node.operands)
    if _is_op(node, "refine_quotient"):
        dividend, divisor = map(unscaled, node.operands[:2])
        if dividend is not None and divisor is not None:
            return builder.map("div", dividend, divisor)
    if not _is_op(node, "mul", "product"):
        return builder.add(node)
    for weight, factor in (node.operands, node.operands[::-1]):
        reciprocal = unviewed(factor)
        is_softmax = _is_op(builder[weight], "exp") and _is_op(reciprocal, "div")
        if is_softmax and isinstance(builder[reciprocal.operands[0]], Constant):
            return builder.map("div", weight, viewed_like(factor, reciprocal.operands[1]))
    return builder.map("mul", *node.operands)


def _with_former_arithmetic(graph: Graph) -> Graph:
    users, exact = graph.users(), _needed_exactly(graph)
    coarse: set[int] = set()
    """The values that only a 16-bit result sees."""

    def hides_error(user_id: int) -> bool:
        user = graph[user_id]
        if isinstance(user, Map):
            return user.dtype in (BF16, F16) if user.op == "convert" else user_id in coarse and user.op in _SMOOTH
        is_smooth_fold = isinstance(user, Reduce) and user.reducer.name in ("add", "max", "min")
        return user_id in coarse and (is_smooth_fold or isinstance(user, View | Pad | Concat | Gather))

    for node_id, node in reversed(list(enumerate(graph.nodes))):
        is_internal = (node.dtype == F32 or _is_op(node, "is_finite")) and node_id not in exact
        if is_internal and all(map(hides_error, users[node_id])):
            coarse.add(node_id)

    def is_fast(node_id: int) -> bool:
        if not _is_op(graph[node_id], "exp"):
            return node_id in coarse
        gap = graph[graph[node_id].operands[0]]
        is_shifted = _is_op(gap, "sub") and is_shared(graph[gap.operands[1]]) and node_id not in exact
        return is_shifted and all(isinstance(graph[user], Reduce) or hides_error(user) for user in users[node_id])

    def rule(builder: Builder, old_id: int, node: Node) -> int:
        if not isinstance(node, Map) or node.dtype not in (F32, F64):
            return builder.add(node)
        if node.dtype == F32 and node.op in ("exp", "div", "logistic", "tanh") and is_fast(old_id):
            return approximate(builder, node.op, list(node.operands))
        if node.dtype == F32 and node.op == "div" and is_shared(builder[node.operands[1]]):
            return divide_exactly(builder, *node.operands)
        for side, operand in enumerate(graph[old_id].operands if node.op in ("add", "sub") else ()):
            is_lone = _is_op(graph[operand], "mul") and len(users[operand]) == 1 and operand not in exact
            if is_lone and _is_op(builder[node.operands[side]], "mul"):
                return _fused(builder, node, side)
        return builder.add(node)

    return rewrite(graph, rule)


def _needed_exactly(graph: Graph) -> set[int]:
    """The outputs, and all that leads to a maximum, a comparison, or a difference of two values made from inputs."""
    from_inputs: set[int] = set()
    for node_id, node in enumerate(graph.nodes):
        if not isinstance(node, Fold) and from_inputs.issuperset(node.operands):
            from_inputs.add(node_id)
    compared: set[int] = set()
    for node_id, node in reversed(list(enumerate(graph.nodes))):
        operands = [graph[each] for each in node.operands]
        has_two_floats = [each.dtype.is_float and not isinstance(each, Constant) for each in operands] == [True, True]
        meets = isinstance(node, Map) and (node.dtype == BOOL or (node.op in ("sub", "div") and node_id in from_inputs))
        selects = isinstance(node, Fold) and node.reducer.name not in ("add", "mul", "moments")
        if (meets and has_two_floats) or selects or (node_id in compared and not isinstance(node, Fold)):
            compared.update(node.operands)
    return compared | set(graph.outputs)


def _fused(builder: Builder, node: Map, side: int) -> int:
    """The addition or subtraction as an `fma`, with the product on this side."""
    left, right = builder[node.operands[side]].operands
    addend = node.operands[1 - side]
    if node.op == "sub" and side == 0:
        addend = builder.map("neg", addend)
    elif node.op == "sub":
        right = builder.map("neg", right)
    return builder.map("fma", left, right, addend)
