"""Rewrites a loop's bodies with only the nodes that a thread can compute."""

import math
from collections.abc import Sequence

from jax import lax

from fusetrace.ir.builder import Builder
from fusetrace.ir.index import Guard, ceil_div
from fusetrace.ir.nodes import (
    Branch,
    Call,
    Contract,
    ControlFlow,
    Graph,
    Input,
    Node,
    Pad,
    Reduce,
    Result,
    Scan,
    Scatter,
    all_nodes,
    coordinates,
)
from fusetrace.ir.target import WARP, Target
from fusetrace.ir.whole_kernels import Sort
from fusetrace.passes.arithmetic import choose_arithmetic
from fusetrace.passes.contractions import as_sum
from fusetrace.passes.loops.callbacks import has_a_quiet_arm, with_exit
from fusetrace.passes.loops.phases import SMALL_IN_A_TEAM
from fusetrace.passes.lower.emitter import Unfusable
from fusetrace.passes.reasons import describe
from fusetrace.passes.reductions import shifted
from fusetrace.passes.simplify import rewrite
from fusetrace.passes.simplify.indexing import as_pad
from fusetrace.passes.simplify.rewriting import rewrite_calls, with_bodies
from fusetrace.passes.sorts.written_out import written_out
from fusetrace.passes.updates.spellings import fold_masks, fold_nested_updates, fold_reshapes

_SPARSE = 16
"""An update of less than this share of a stored array stays a scatter."""
_TERMS_OF_A_PART = 8 * WARP
_WARPS_PER_SM = 16
_LONGEST_SORT = 1024


def prepared(work: Graph) -> Graph:
    """Raises `Unfusable` if that cannot be done."""
    work = with_bodies(work, _prepared_body)
    for node in all_nodes(work):
        if not isinstance(node, Call) and (node.dtype.bits < 8 or node.dtype.kind == "foreign" or node.size >= 2**31):
            raise Unfusable(f"it has an array of {node.size:,} elements of {node.dtype.name}")
    return work


def _prepared_body(body: Graph) -> Graph:
    while any(isinstance(node, Branch) and has_a_quiet_arm(node) for node in body.nodes):
        body = rewrite_calls(body, with_exit)
    body = rewrite_calls(body, _without_call)
    if any(isinstance(node, Scatter) for node in body.nodes):
        body = fold_masks(fold_nested_updates(fold_reshapes(body)))
    return with_bodies(rewrite(body, lambda builder, _, node: _simpler(builder, node)), _prepared_body)


def _without_call(builder: Builder, call: Call) -> Sequence[int] | None:
    if call.primitive in ("checkpoint", "optimization_barrier"):
        return call.operands
    if isinstance(call, Sort) and builder[call.operands[0]].shape[-1] <= _LONGEST_SORT:
        return [written_out(builder, call)]
    if not isinstance(call, ControlFlow) and call.role != "kernel":
        raise Unfusable(
            describe(call, "needs kernels of its own" if isinstance(call, Sort) else "is XLA's", briefly=True)
        )
    return None


def _simpler(builder: Builder, node: Node) -> int:
    if isinstance(node, Contract):
        if node.matmul == "xla" or isinstance(node.precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
            raise Unfusable(describe(node, "is to be XLA's", briefly=True))
        return as_sum(builder, node)
    if isinstance(node, Scan):
        return _by_doubling(builder, node)
    if isinstance(node, Scatter) and not node.limits:
        is_stored = isinstance(builder[node.operands[0]], Input | Result | Scatter)
        is_sparse = is_stored and builder[node.operands[1]].size * _SPARSE <= node.size
        if not is_sparse and (padded := as_pad(builder, node)) is not None:
            return padded
    return builder.add(node)


def _by_doubling(builder: Builder, node: Scan) -> int:
    """Each round combines every prefix with the one that ends where it starts."""
    (axis,), prefixes, own = node.axes, list(node.operands), coordinates(node.shape)
    length = node.shape[axis]
    for distance in (1 << power for power in range((length - 1).bit_length())):
        shape = (*node.shape[:axis], length - distance, *node.shape[axis + 1 :])
        earlier, later = (
            [
                builder.view(
                    each, shape, [at + start * (number == axis) for number, at in enumerate(coordinates(shape))]
                )
                for each in prefixes
            ]
            for start in (0, distance)
        )
        index = tuple(at - distance * (number == axis) for number, at in enumerate(own))
        guards = (Guard(own[axis], distance, length),)
        prefixes = [
            builder.add(
                Pad(shape=node.shape, dtype=builder[old].dtype, operands=(new, old), index=index, guards=guards)
            )
            for new, old in zip(builder.inline(node.reducer.body, [*earlier, *later]), prefixes, strict=True)
        ]
    return prefixes[node.result]


def with_arithmetic_chosen(work: Graph, target: Target) -> Graph:
    """As the bodies would have if they were compiled by themselves, so that a value has the same bits either way."""
    return with_bodies(work, lambda body: choose_arithmetic(with_arithmetic_chosen(body, target), target))


def with_long_rows_split(work: Graph, target: Target) -> Graph:
    """A row is folded by at most a warp, so a few long ones would leave most of a grid idle."""

    def rule(builder: Builder, _: int, node: Node) -> int:
        if not isinstance(node, Reduce) or node.size <= SMALL_IN_A_TEAM:
            return builder.add(node)
        shape = builder[node.operands[0]].shape
        axis, terms = max(node.axes, key=shape.__getitem__), math.prod(shape) // node.size
        parts = min(terms // _TERMS_OF_A_PART, WARP * target.sm_count * _WARPS_PER_SM // node.size, shape[axis] // 2)
        if parts < 4 or node.size >= target.sm_count * _WARPS_PER_SM:
            return builder.add(node)
        length = ceil_div(shape[axis], parts)
        padded = (
            shifted(builder, each, identity, axis, parts * length, 0)
            for each, identity in zip(node.operands, node.reducer.identities, strict=True)
        )
        split = [builder.reshape(each, (*shape[:axis], parts, length, *shape[axis + 1 :])) for each in padded]
        partial = builder.reduce(node.reducer, split, [each + (each >= axis) for each in node.axes])
        return builder.reduce(node.reducer, partial, [axis - sum(each < axis for each in node.axes)])[node.result]

    return with_bodies(work, lambda body: rewrite(with_long_rows_split(body, target), rule))
