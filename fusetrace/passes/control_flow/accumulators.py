"""A sum of products over a loop's trips, such as a recurrent weight's gradient, as one contraction after the loop.

In each trip such a product is shallow, and reading and writing the whole accumulator costs more than computing it.
Stacking its operands instead makes the trips one more summed axis.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import I32, I64
from fusetrace.ir.nodes import (
    Constant,
    Contract,
    Gather,
    Graph,
    Input,
    Loop,
    Map,
    Node,
    Pad,
    Reduce,
    Uninitialised,
    View,
    axis_vars,
    coordinates,
    position_var,
)
from fusetrace.ir.target import MIB
from fusetrace.passes.control_flow.carries import counter_values, input_count, without_needless_carries
from fusetrace.passes.simplify import Simplifier

_SPARE_BYTES = 32 * MIB
"""New stacks may take this much, and beyond it half of the temporaries that the loop has already."""


@dataclass(frozen=True)
class _Accumulator:
    position: int
    total: int
    """The body's contraction or sum that is added to the carry in each trip."""
    steps: tuple[int, ...]
    """The views, casts and pads between the two, from the contraction on."""


def sum_after_loop(builder: Builder, loop: Loop) -> dict[int, int]:
    """Adds the loop, without the accumulators that are better summed afterwards. Gives its results by position."""
    counter = next((each for each in range(loop.carry_count) if _visits_each_row(builder, loop, each)), None)
    moved, stacked = ([], []) if counter is None else _worth_moving(builder, loop, counter)
    count = loop.carry_count
    if counter is None or not moved:
        return dict(enumerate(builder.control_flow(loop)))

    kept = set(range(count + len(stacked))) - {each.position for each in moved}
    new_loop, positions = without_needless_carries(with_stacks(builder, loop, counter, stacked), kept)
    call = builder.add(new_loop)
    results = dict(enumerate(loop.operands[:count]))
    results |= {old: builder.result(call, new, new_loop.body[new]) for old, new in positions.items()}
    for accumulator in moved:
        total = loop.body[accumulator.total]
        stacks = [
            results[count + stacked.index(each)] if each in stacked else _existing_stack(builder, loop, counter, each)
            for each in total.operands
        ]
        value = _over_all_trips(builder, total, stacks)
        for step in accumulator.steps:
            fills = (builder.add(loop.body[each]) for each in loop.body[step].operands[1:])
            value = builder.add(replace(loop.body[step], operands=(value, *fills)))
        results[accumulator.position] = builder.map("add", loop.operands[accumulator.position], value)
    return results


def _visits_each_row(builder: Builder, loop: Loop, position: int) -> bool:
    if loop.body[position].dtype not in (I32, I64):  # A narrower counter might wrap.
        return False
    return loop.trips is not None and counter_values(builder, loop, position) in ((0, 1), (loop.trips - 1, -1))


def _accumulators(body: Graph) -> list[_Accumulator]:
    users, found = body.users(), []
    for position, output in enumerate(body.outputs):
        update = body[output]
        is_lone = users[position] == [output] and not users[output] and body.outputs.count(output) == 1
        if not (is_lone and isinstance(update, Map) and update.op == "add" and position not in body.outputs):
            continue
        chain = [next(operand for operand in update.operands if operand != position)]
        while isinstance(step := body[chain[-1]], View) or _is_float_cast(body, step) or _pads_with_zeros(body, step):
            chain.append(step.operands[0])
        is_sum = isinstance(step, Contract) or (isinstance(step, Reduce) and step.reducer.is_sum)
        if is_sum and all(len(users[each]) == 1 and each not in body.outputs for each in chain):
            found.append(_Accumulator(position, chain[-1], tuple(reversed(chain[:-1]))))
    return [each for each in found if _is_as_wide_as_its_carry(body, each)]


def _is_as_wide_as_its_carry(body: Graph, accumulator: _Accumulator) -> bool:
    """Otherwise the whole sum would be rounded to a type that only its terms had, and might overflow."""
    carry = body[accumulator.position].dtype
    dtypes = (body[each].dtype for each in (accumulator.total, *accumulator.steps))
    return all(dtype == carry or dtype.bits > carry.bits for dtype in dtypes)


def _is_float_cast(body: Graph, node: Node) -> bool:
    return (
        isinstance(node, Map) and node.op == "convert" and node.dtype.is_float and body[node.operands[0]].dtype.is_float
    )


def _pads_with_zeros(body: Graph, node: Node) -> bool:
    """As the gradient of a slice does."""
    return isinstance(node, Pad) and isinstance(fill := body[node.operands[1]], Constant) and fill.bits == 0


def _worth_moving(builder: Builder, loop: Loop, counter: int) -> tuple[list[_Accumulator], list[int]]:
    """The accumulators, and the body's values that must be stacked for them."""
    body, stacked, moved = loop.body, [], []
    room = (
        _SPARE_BYTES
        + sum(builder[operand].nbytes for operand in set(loop.operands) if not isinstance(builder[operand], Input)) // 2
    )
    # Plain sums come last, and move only if what they read is stacked anyway.
    for accumulator in sorted(_accumulators(body), key=lambda each: isinstance(body[each.total], Reduce)):
        total = body[accumulator.total]
        new = [
            each for each in dict.fromkeys(total.operands) if each not in stacked and not _row_of(loop, counter, each)
        ]
        added = sum(body[each].nbytes for each in new)
        if not new or (isinstance(total, Contract) and added <= total.nbytes and added * (loop.trips or 0) <= room):
            room -= added * (loop.trips or 0)
            stacked += new
            moved.append(accumulator)
    return moved, stacked


def _row_of(loop: Loop, counter: int, node_id: int) -> Gather | None:
    """The read of an invariant's row at the counter, if the node is that or a view of it."""
    body = loop.body
    read = body[body[node_id].operands[0]] if isinstance(body[node_id], View) else body[node_id]
    if not isinstance(read, Gather) or read.limits != (loop.trips,):
        return None
    source, start = read.operands
    is_invariant = loop.carry_count <= source < len(loop.operands)
    at_counter = start == counter or (isinstance(body[start], View) and body[start].operands == (counter,))
    return read if is_invariant and at_counter else None


def _existing_stack(builder: Builder, loop: Loop, counter: int, node_id: int) -> int:
    """The node's values in all trips, as a view of the invariant that it is read from."""
    node, read = loop.body[node_id], _row_of(loop, counter, node_id)
    assert read is not None and loop.trips is not None
    shape = (loop.trips, *node.shape)
    trip, *own = coordinates(shape)
    if isinstance(node, View):
        own = [index.substitute(dict(zip(axis_vars(node.shape), own, strict=True))) for index in node.index]
    at = {**dict(zip(axis_vars(read.shape), own, strict=True)), position_var(0, loop.trips): trip}
    return builder.view(loop.operands[read.operands[0]], shape, [index.substitute(at) for index in read.index])


def with_stacks(builder: Builder, loop: Loop, counter: int, stacked: Sequence[int]) -> Loop:
    """The loop with further carries, which collect these values of its body. The node `counter` numbers the rows."""
    body, count, inner = loop.body, loop.carry_count, Simplifier()
    empty = [
        Uninitialised(shape=(loop.trips or 0, *body[each].shape), dtype=body[each].dtype, bits=0) for each in stacked
    ]
    carries = [inner.input(node.shape, node.dtype, is_carry=True) for node in (*body.nodes[:count], *empty)]
    invariants = [inner.input(node.shape, node.dtype) for node in body.nodes[count : input_count(body)]]
    whole = replace(body, outputs=(*body.outputs, *stacked, counter))
    *values, row = inner.splice(whole, [*carries[:count], *invariants])
    stacks = [
        inner.with_rows(stack, row, inner.reshape(value, (1, *inner[value].shape)))
        for stack, value in zip(carries[count:], values[count:], strict=True)
    ]
    operands = (*loop.operands[:count], *map(builder.add, empty), *loop.operands[count:])
    return replace(loop, operands=operands, bodies=(inner.graph([*values[:count], *stacks]),))


def _over_all_trips(builder: Builder, total: Node, stacks: Sequence[int]) -> int:
    if isinstance(total, Reduce):
        return builder.add(replace(total, operands=tuple(stacks), axes=(0, *(axis + 1 for axis in total.axes))))
    assert isinstance(total, Contract)
    trips = 1 + max((*total.loops[0], *total.loops[1]), default=-1)
    left, right = ((trips, *loops) for loops in total.loops)
    return builder.add(replace(total, operands=tuple(stacks), loops=(left, right)))
