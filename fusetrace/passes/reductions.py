"""Merge reductions that depend on each other, since each link of such a chain costs a pass over the data.

Every rule is an identity of real arithmetic that holds for any `c` which is constant along the summed axes.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fusetrace.ir import reducers
from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import BOOL, F32, F64
from fusetrace.ir.index import Guard, ceil_div
from fusetrace.ir.nodes import (
    Call,
    Constant,
    Contract,
    Fold,
    Graph,
    Iota,
    Map,
    Node,
    Pad,
    Reduce,
    Scan,
    Shape,
    View,
    coordinates,
)
from fusetrace.ir.target import Target
from fusetrace.passes.arithmetic import is_shared
from fusetrace.passes.ranges import is_maximum, is_mean, is_never_infinite
from fusetrace.passes.simplify import rewrite
from fusetrace.passes.simplify.shapes import only_axes, varying_axes

_LONG_MEMBER = 256
"""With this many terms each, the sums of a batch's members take little room beside their terms."""
_COALESCED_RUN = 32
"""Elements that a block must read side by side, when the reduced axes are not the innermost."""


def merge_reductions(graph: Graph, target: Target) -> Graph:
    """Afterwards, sums wait for other reductions only where they must, or where waiting is cheap."""
    history = _History()

    def rule(builder: Builder, _: int, node: Node) -> int:
        merged = None
        if isinstance(node, Scan):
            merged = _scan_in_chunks(builder, node, target)
        elif isinstance(node, Reduce) and node.reducer.is_sum and node.dtype in (F32, F64):
            history.catch_up(builder)
            merged = _single_term(builder, node)
            if merged is None and not _stays_on_chip(builder, node, history, target):
                merged = _one_pass(builder, node, history)
            if merged is None:
                merged = _move_factors_out(builder, node, history)
        return builder.add(node) if merged is None else merged

    return _sum_batch_axes_last(_with_running_maxima(rewrite(graph, rule)))


def _with_running_maxima(graph: Graph) -> Graph:
    """A sum of exponentials finds its terms' maximum on the way, so that needs no reduction of its own."""
    sums = (node for node in graph.nodes if isinstance(node, Reduce) and node.reducer.name == "max_and_sum_exp")
    reducer_of = {(node.operands[:1], node.axes): node.reducer for node in sums}

    def rule(builder: Builder, old_id: int, node: Node) -> int:
        if not (isinstance(node, Reduce) and node.reducer.op == "max"):
            return builder.add(node)
        if (reducer := reducer_of.get((graph[old_id].operands, node.axes))) is None:
            return builder.add(node)
        return builder.reduce(reducer, [*node.operands, builder.full_like(node.operands[0], 1)], node.axes)[0]

    return rewrite(graph, rule) if reducer_of else graph


def _sum_batch_axes_last(graph: Graph) -> Graph:
    """Beside a reduction of each member of a batch, a sum over the whole batch first sums each member too.

    The two then fold the same axes, and can share a kernel. Otherwise its serial loop would have to run along the
    batch, and the other reduction would be left in as many partial results as it has terms.
    """
    folded: dict[Shape, set[tuple[int, ...]]] = defaultdict(set)
    for node in graph.nodes:
        if isinstance(node, Reduce):
            folded[graph[node.operands[0]].shape].add(node.axes)

    def member_axes(node: Node) -> tuple[int, ...]:
        if not (isinstance(node, Reduce) and node.reducer.is_sum and node.axes[0] == 0):
            return ()
        shape = graph[node.operands[0]].shape
        tails = (node.axes[start:] for start in range(1, len(node.axes)))
        return next(
            (axes for axes in tails if axes in folded[shape] and math.prod(shape[k] for k in axes) >= _LONG_MEMBER), ()
        )

    def rule(builder: Builder, old_id: int, node: Node) -> int:
        if not (isinstance(node, Reduce) and (inner := member_axes(graph[old_id]))):
            return builder.add(node)
        members = builder.reduce(node.reducer, node.operands, inner)
        return builder.reduce(node.reducer, members, node.axes[: -len(inner)])[0]

    return rewrite(graph, rule) if any(map(member_axes, graph.nodes)) else graph


class _History:
    """For each node, the longest chain of reductions behind it, and whether a sum ends that chain."""

    def __init__(self) -> None:
        self.depth: list[int] = []
        self.after_sum: list[bool] = []
        self.is_of_a_product: list[bool] = []
        """It is made from a contraction's result, element by element."""
        self.is_in_memory: list[bool] = []
        """It is made from an array of about its own size, and not only from broadcasts, as pairwise distances are."""

    def catch_up(self, builder: Builder) -> None:
        for node in builder.nodes[len(self.depth) :]:
            operands = () if isinstance(node, Call | Contract) else node.operands
            depth = max((self.depth[operand] for operand in operands), default=0)
            inherits = isinstance(node, Map | View) and any(self.is_of_a_product[each] for each in operands)
            self.is_of_a_product.append(inherits or isinstance(node, Contract))
            self.is_in_memory.append(self._reads_in_full(node))
            if isinstance(node, Fold):
                self.depth.append(depth + 1)
                self.after_sum.append(node.reducer.op not in ("max", "min"))
            else:
                self.depth.append(depth)
                self.after_sum.append(all(self.after_sum[each] for each in operands if self.depth[each] == depth))

    def _reads_in_full(self, node: Node) -> bool:
        if isinstance(node, View) and is_shared(node):
            return False
        if isinstance(node, Map | View | Reduce):
            return any(self.is_in_memory[each] for each in node.operands)
        return not isinstance(node, Constant | Iota)


def _stays_on_chip(builder: Builder, node: Reduce, history: _History, target: Target) -> bool:
    """Whether clusters that each hold whole rows in registers can exist, and can fill the GPU.

    Long rows of a matrix product are taken not to. Its kernel can reduce them a tile at a time, but only once. Nor do
    long rows that are computed from small arrays: those take the registers, so each pass computes the rows again.
    """
    operand, axes = builder[node.operands[0]], node.axes
    if history.is_of_a_product[node.operands[0]] and operand.size // node.size > target.registers_per_sm // 4:
        return False
    row = math.prod(operand.shape[axis] for axis in axes)
    if row > target.threads_per_block and not history.is_in_memory[node.operands[0]]:
        return False
    together = min(_COALESCED_RUN, math.prod(operand.shape[max(axes) + 1 :]))
    per_block = target.registers_per_sm // 2
    if row * together > per_block * target.cluster_size:
        return False
    busy_sms = operand.size // (row * together) * target.cluster_size
    return row * together <= 2 * per_block or 4 * busy_sms >= target.sm_count


def _is_invariant(node: Node, axes: Sequence[int]) -> bool:
    return varying_axes(node).isdisjoint(axes)


def _kept_axes(builder: Builder, node: Reduce) -> list[int]:
    return [axis for axis in range(len(builder[node.operands[0]].shape)) if axis not in node.axes]


def _single_term(builder: Builder, node: Reduce) -> int | None:
    """`sum(where(iota == c, a, 0))` has at most one term, which is known if `a` is constant along the axis too."""
    choice, others, negated = _without_factors(builder, node)
    select = builder[choice]
    if others or len(node.axes) > 1 or not (isinstance(select, Map) and select.op == "select"):
        return None
    condition, term, otherwise = (builder[operand] for operand in select.operands)
    if not (isinstance(otherwise, Constant) and otherwise.value == 0 and _is_invariant(term, node.axes)):
        return None
    if not (isinstance(condition, Map) and condition.op == "eq"):
        return None
    counter, wanted = sorted(condition.operands, key=lambda operand: not isinstance(builder[operand], Iota))
    iota, extent = builder[counter], select.shape[node.axes[0]]
    if not (isinstance(iota, Iota) and iota.index == coordinates(select.shape)[node.axes[0]]):
        return None
    if not _is_invariant(builder[wanted], node.axes):
        return None
    position, value = (only_axes(builder, each, _kept_axes(builder, node)) for each in (wanted, select.operands[1]))
    above = builder.compare("ge", position, builder.full_like(position, 0))
    below = builder.compare("le", position, builder.full_like(position, extent - 1))
    value = builder.map("neg", value) if negated else value
    return builder.where(builder.map("and", above, below), value, builder.full_like(value, 0))


def _one_pass(builder: Builder, node: Reduce, history: _History) -> int | None:
    """Sums of `(x - c)**2` and of `exp(x - c)`, without waiting for `c`."""
    term = builder[node.operands[0]]
    if not isinstance(term, Map):
        return None
    is_square = term.op == "mul" and term.operands[0] == term.operands[1]
    centred = builder[term.operands[0]]
    if not ((is_square or term.op == "exp") and isinstance(centred, Map) and centred.op == "sub"):
        return None
    values, centre = centred.operands
    if not _is_invariant(builder[centre], node.axes) or history.depth[centre] <= history.depth[values]:
        return None
    # About any other centre, infinite values would give NaN in one form and infinity in the other.
    if not is_square and not is_maximum(builder.nodes, centre, values, node.axes):
        return None
    centre = only_axes(builder, centre, _kept_axes(builder, node))
    if is_square and not is_mean(builder, centre, values, node.axes):
        return None
    return (_squares_about if is_square else _exponentials_about)(builder, node, values, centre)


def _squares_about(builder: Builder, node: Reduce, values: int, centre: int) -> int:
    """`sum((x - c)**2) == m2 + n * (mean - c)**2`."""
    # Running means of data far from zero would lose digits, so the data is shifted by its first element.
    kept = _kept_axes(builder, node)
    pivot = only_axes(builder, values, kept)
    shifted = builder.map("sub", values, builder.broadcast(pivot, builder[values].shape, kept))
    elements = [builder.full_like(values, 1), shifted, builder.full_like(values, 0)]
    _, mean, squares = builder.reduce(reducers.moments(node.dtype), elements, node.axes)
    gap = builder.map("add", mean, builder.map("sub", pivot, centre))
    count = builder.full_like(gap, builder[values].size // node.size)
    total = builder.map("add", squares, builder.map("mul", builder.map("mul", gap, gap), count))
    # With a finite mean all values are finite, so NaN can only come from a difference that overflowed.
    never_nan = _if_finite(builder, total, total, builder.full_like(total, math.inf))
    return _if_finite(builder, centre, never_nan, total)


def _if_finite(builder: Builder, tested: int, then: int, otherwise: int) -> int:
    return builder.where(builder.map("is_finite", tested, dtype=BOOL), then, otherwise)


def _exponentials_about(builder: Builder, node: Reduce, values: int, centre: int) -> int:
    """`sum(exp(x - c)) == sum(exp(x - m)) * exp(m - c)`, where `m` is the running maximum."""
    reducer = reducers.max_and_sum_exp(node.dtype, "fast_exp" if node.dtype == F32 else "exp")
    highest, total = builder.reduce(reducer, [values, builder.full_like(values, 1)], node.axes)
    return builder.map("mul", total, builder.map("exp", builder.map("sub", highest, centre)))


def _move_factors_out(builder: Builder, node: Reduce, history: _History) -> int | None:
    """`sum(c * x) == c * sum(x)`, where that lets the sum start earlier.

    `x` is a value that the program computes anyway, so its terms are in range. A factor made from a
    maximum stays inside: it is there to keep them in range.
    """
    term, factors, negated = _without_factors(builder, node)
    if not factors or not all(history.after_sum[factor] for factor in factors):
        return None
    if max(history.depth[factor] for factor in factors) <= history.depth[term]:
        return None
    moved = [only_axes(builder, factor, _kept_axes(builder, node)) for factor in reversed(factors)]

    def scaled(value: int) -> int:
        return functools.reduce(functools.partial(builder.map, "mul"), moved, value)

    is_centred = _is_centred(builder, term, node)
    # The terms' own sum could overflow, unless they cancel. A power of two makes room, and rounds nothing.
    room = 1 if is_centred else 2 ** (builder[term].size // node.size - 1).bit_length()
    shrunk = builder.map("mul", term, builder.full_like(term, 1 / room))
    total = scaled(builder.add(replace(node, operands=(shrunk,))))
    total = builder.map("mul", total, builder.full_like(total, room))
    if unbounded := [factor for factor in moved if not is_never_infinite(builder, factor)]:
        # An infinite factor makes the sum NaN, unless all terms are on one side of zero.
        if is_centred:
            limit = builder.full_like(total, math.nan)
        else:
            extremes = (builder.reduce(reducers.simple(op, node.dtype), [term], node.axes)[0] for op in ("min", "max"))
            limit = builder.map("add", *map(scaled, extremes))
        for factor in unbounded:
            total = _if_finite(builder, factor, total, limit)
    return builder.map("neg", total) if negated else total


def _is_centred(builder: Builder, term: int, node: Reduce) -> bool:
    """Whether the term is `x - mean(x)`, over the axes of this reduction."""
    difference = builder[term]
    if not (isinstance(difference, Map) and difference.op == "sub"):
        return False
    values, centre = difference.operands
    if not _is_invariant(builder[centre], node.axes):
        return False
    return is_mean(builder, only_axes(builder, centre, _kept_axes(builder, node)), values, node.axes)


def _without_factors(builder: Builder, node: Reduce) -> tuple[int, list[int], bool]:
    """The summand without its outermost constant factors; those factors; and whether it is negated."""
    term, negated = node.operands[0], False
    factors: list[int] = []
    while isinstance(product := builder[term], Map) and product.op in ("mul", "neg"):
        *others, rest = sorted(product.operands, key=lambda each: not _is_invariant(builder[each], node.axes))
        if others and not _is_invariant(builder[others[0]], node.axes):
            break
        term, factors, negated = rest, factors + others, negated ^ (product.op == "neg")
    return term, factors, negated


def _scan_in_chunks(builder: Builder, node: Scan, target: Target) -> int | None:
    """Few long scans cannot fill the GPU: scan chunks side by side, each from the total of those before it."""
    (axis,) = node.axes
    length, lines = node.shape[axis], node.size // node.shape[axis]
    is_innermost = axis == len(node.shape) - 1
    chunk = 4 * target.threads_per_block if is_innermost else max(2, target.threads_per_block // 8)
    busy_sms = lines if is_innermost else lines // _COALESCED_RUN
    if length <= 4 * chunk or 2 * busy_sms >= target.sm_count:
        return None
    chunks = ceil_div(length, chunk)
    split = (*node.shape[:axis], chunks, chunk, *node.shape[axis + 1 :])
    pieces = [
        builder.reshape(shifted(builder, operand, identity, axis, chunks * chunk, 0), split)
        for operand, identity in zip(node.operands, node.reducer.identities, strict=True)
    ]
    others = [each for each in range(len(split)) if each != axis + 1]
    # JAX's cumulative ops all commute, so a reduction gives each chunk's total.
    totals = builder.reduce(node.reducer, pieces, [axis + 1])
    carried = []
    for result, identity in enumerate(node.reducer.identities):
        scan = replace(
            node, shape=builder[totals[0]].shape, dtype=identity.dtype, operands=tuple(totals), result=result
        )
        running = _scan_in_chunks(builder, scan, target) or builder.add(scan)
        carried.append(builder.broadcast(shifted(builder, running, identity, axis, chunks, 1), split, others))
    # With the carry in its first element, a chunk's scan is final, and is written only once.
    place = builder.iota(split, coordinates(split)[axis + 1])
    is_first = builder.compare("eq", place, builder.full_like(place, 0))
    firsts = builder.inline(node.reducer.body, [*carried, *pieces])
    started = [builder.where(is_first, first, piece) for first, piece in zip(firsts, pieces, strict=True)]
    result = builder.scan(node.reducer, started, axis + 1)[node.result]
    padded = builder.reshape(result, (*node.shape[:axis], chunks * chunk, *node.shape[axis + 1 :]))
    return builder.view(padded, node.shape, coordinates(node.shape))


def shifted(builder: Builder, operand: int, fill: Constant, axis: int, length: int, offset: int) -> int:
    """The operand moved up by `offset` along an axis of this length, with `fill` around it."""
    old = builder[operand].shape
    shape = (*old[:axis], length, *old[axis + 1 :])
    index = tuple(each - offset if number == axis else each for number, each in enumerate(coordinates(shape)))
    outside = builder.add(replace(fill, shape=shape))
    guards = (Guard(index[axis], 0, old[axis]),)
    return builder.add(Pad(shape=shape, dtype=fill.dtype, operands=(operand, outside), index=index, guards=guards))
