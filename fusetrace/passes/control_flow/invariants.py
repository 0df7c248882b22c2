"""Where a value that does not change from trip to trip is computed: once outside, or again inside the body."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from fusetrace.ir.builder import Builder
from fusetrace.ir.index import constant, flatten
from fusetrace.ir.nodes import (
    Call,
    Constant,
    Contract,
    ControlFlow,
    Gather,
    Graph,
    Input,
    Iota,
    Loop,
    Map,
    Node,
    Pad,
    Reduce,
    View,
    axis_vars,
    coordinates,
    upstream,
)
from fusetrace.ir.ops import OPS
from fusetrace.ir.target import MIB, Target
from fusetrace.passes.domain.reads import around
from fusetrace.passes.min_cut import cheapest_cut
from fusetrace.passes.recomputation import Wait, budget
from fusetrace.passes.simplify import Simplifier
from fusetrace.passes.simplify.rewriting import without_dead_nodes

_MOST_RISEN_BYTES = 32 * MIB
_FEW_TERMS = 4
_DEEPEST = 12
"""How many ops back from an operand to look for smaller values."""


def place_invariants(outer: Builder, loop: Loop, target: Target) -> Loop:
    """Everything invariant first rises out of the body. Then whatever is cheaper to compute than to read sinks in."""
    body, carries = loop.body, range(loop.carry_count)
    risen = {position: operand for position, operand in enumerate(loop.operands) if position not in carries}
    for node_id, node in enumerate(body.nodes):
        if _may_rise(node, loop) and all(operand in risen for operand in node.operands):
            risen[node_id] = outer.add(replace(node, operands=tuple(risen[each] for each in node.operands)))
    written_inside = {risen[node_id] for node_id in risen if not isinstance(body[node_id], Input)}
    (body,), invariants = with_cheap_operands_inside(outer, [body], [risen], target, written_inside)
    return replace(loop, operands=(*loop.operands[: loop.carry_count], *invariants), bodies=(body,))


def _may_rise(node: Node, loop: Loop) -> bool:
    """A call that rose out of a loop with no trips might fail, or never end."""
    if isinstance(node, Call):
        is_pure = not node.effectful and node.role == "library" and "callback" not in node.primitive
        return node.primitive == "constant" or (is_pure and loop.trips is not None)
    return not isinstance(node, Input)


def with_cheap_operands_inside(
    outer: Builder,
    bodies: Sequence[Graph],
    outside: Sequence[Mapping[int, int]],
    target: Target,
    written_inside: Collection[int] = (),
) -> tuple[list[Graph], list[int]]:
    """The bodies, reading as few bytes from outside as they can, and the outer nodes that are now their inputs.

    `outside` has, for each body, the outer node that each of some of its own is equal to. Its other inputs are carries.
    """
    needed: set[int] = set()
    for_library: set[int] = set()
    for body, known in zip(bodies, outside, strict=True):
        needed.update(known[output] for output in body.outputs if output in known)
        for node_id, node in enumerate(body.nodes):
            needed.update(known[each] for each in node.operands if each in known and node_id not in known)
            if node_id not in known and _is_library_call(node):
                for_library.update(known[each] for each in _behind_slices(body, node.operands) if each in known)
    inputs = sorted(_smallest_inputs(outer, needed, for_library, written_inside, target))
    sunk = upstream(outer.nodes, needed, set(inputs))
    return [_rebuilt(outer, body, known, inputs, sunk) for body, known in zip(bodies, outside, strict=True)], inputs


def _is_library_call(node: Node) -> bool:
    is_opaque = isinstance(node, Call) and not isinstance(node, ControlFlow) and node.primitive != "checkpoint"
    return is_opaque or isinstance(node, Contract)


def _behind_slices(body: Graph, node_ids: Iterable[int]) -> list[int]:
    """The nodes, and the arrays of which they are views or slices."""
    found = list(node_ids)
    for node_id in found:
        found += body[node_id].operands[:1] if isinstance(body[node_id], View | Gather) else ()
    return found


def _smallest_inputs(
    outer: Builder, needed: set[int], for_library: set[int], written_inside: Collection[int], target: Target
) -> set[int]:
    """A library call needs its operand in memory, so only views of that sink, unless it was inside to begin with."""
    operands: dict[int, tuple[int, ...]] = {}
    prices: dict[int, int] = {}
    pending = [(node_id, 0) for node_id in sorted(needed)]
    for node_id, depth in pending:
        node = outer[node_id]
        if node_id in operands or node_id in prices:
            continue
        if isinstance(node, View) and node_id in for_library:
            for_library.add(node.operands[0])
        is_free = isinstance(node, Constant) or (isinstance(node, Iota) and node_id not in for_library)
        if isinstance(node, View) and depth < _DEEPEST:
            is_free = node_id in for_library or node_id in written_inside or _keeps_runs(outer, node)
        if not is_free:
            prices[node_id] = node.nbytes
        is_stored_anyway = node_id in for_library and node_id not in written_inside
        # Where the user has left a large array to be made in the loop, it may be too large to store.
        is_too_large = node_id in written_inside and isinstance(node, Map | Gather) and node.nbytes > _MOST_RISEN_BYTES
        may_sink = _is_cheap(outer, node, target) or (is_too_large and node_id not in for_library)
        if is_free or (may_sink and depth < _DEEPEST and not is_stored_anyway):
            operands[node_id] = node.operands
            pending += [(operand, depth + 1) for operand in node.operands]
    return cheapest_cut(operands, prices, needed)


def _is_cheap(outer: Builder, node: Node, target: Target) -> bool:
    if isinstance(node, Reduce):  # Such as a distance in three dimensions. Reading it from L2 would be cheaper still.
        return outer[node.operands[0]].size <= _FEW_TERMS * node.size and 2 * node.nbytes > target.l2_bytes
    if isinstance(node, Map):
        return OPS[node.op].cost <= budget(Wait.OUTSIDE_A_LOOP, target)
    return isinstance(node, View | Pad)


def _keeps_runs(outer: Builder, view: View) -> bool:
    """Whether neighbouring elements of the view are neighbours in its operand too, or the same element."""
    address = flatten(view.index, outer[view.operands[0]].shape)
    axes = [axis for axis in axis_vars(view.shape) if axis.extent > 1]
    return not axes or address.stride(axes[-1]) in (-1, 0, 1)


def _rebuilt(
    outer: Builder, body: Graph, known: Mapping[int, int], inputs: Sequence[int], sunk: Sequence[int]
) -> Graph:
    builder = Simplifier()
    own = {
        node_id: builder.input(node.shape, node.dtype, is_carry=True)
        for node_id, node in enumerate(body.nodes)
        if isinstance(node, Input) and node_id not in known
    }
    inside = {node_id: builder.input(outer[node_id].shape, outer[node_id].dtype) for node_id in inputs}
    for node_id in sunk:
        node = outer[node_id]
        node = replace(node, operands=tuple(inside[each] for each in node.operands))
        inside[node_id] = _written_out(builder, node) if isinstance(node, Reduce) else builder.add(node)
    own |= {node_id: inside[outer_id] for node_id, outer_id in known.items() if outer_id in inside}
    for node_id, node in enumerate(body.nodes):
        if node_id not in own and node_id not in known:
            own[node_id] = builder.add(replace(node, operands=tuple(own[each] for each in node.operands)))
    return without_dead_nodes(builder.graph([own[output] for output in body.outputs]))


def _written_out(builder: Builder, node: Reduce) -> int:
    """As elementwise work, which each kernel of the body may then do again."""
    shape, totals = builder[node.operands[0]].shape, None
    for point in itertools.product(*(range(shape[axis]) for axis in node.axes)):
        at = around(coordinates(node.shape), tuple(map(constant, point)), node.axes)
        terms = [builder.view(each, node.shape, at) for each in node.operands]
        totals = terms if totals is None else builder.inline(node.reducer.body, [*totals, *terms])
    assert totals is not None
    return totals[node.result]
