"""A scan's gradient stacks what each trip's backward pass needs. The squares of chains are computed again instead."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from fusetrace.ir.builder import Builder
from fusetrace.ir.index import ZERO, of
from fusetrace.ir.nodes import (
    Constant,
    Contract,
    Gather,
    Graph,
    Input,
    Iota,
    Loop,
    Map,
    Node,
    Reduce,
    Result,
    Scatter,
    View,
    coordinates,
    position_var,
    upstream,
)
from fusetrace.passes.chains.regions import DEPTHS, Finder, depth_of, format_of, roots
from fusetrace.passes.control_flow.accumulators import with_stacks
from fusetrace.passes.control_flow.carries import input_count
from fusetrace.passes.simplify import Simplifier, rewrite
from fusetrace.passes.simplify.shapes import only_axes


class _Plan(NamedTuple):
    writer: int
    reader: int
    """The two loops."""
    rows: dict[int, int]
    """For each input of the reader that is a stack to be dropped: the writer's node for a trip's row of it."""
    leaves: list[int]
    """The writer's nodes from which those rows can be computed."""
    place: int
    """The writer's node that says which row a trip writes."""


def without_stacked_squares(graph: Graph) -> Graph:
    """Afterwards the second loop computes each such row from smaller values, which the first stacks in its place."""
    while plan := next(_plans(graph), None):
        graph = _carried_out(graph, plan)
    return graph


def _plans(graph: Graph) -> Iterator[_Plan]:
    users = graph.users()
    for writer, loop in enumerate(graph.nodes):
        if not (isinstance(loop, Loop) and loop.trips):
            continue
        repeatable, of_squares = _repeatable(loop.body)
        by_reader: dict[int, dict[int, Scatter]] = {}
        for result_id in users[writer] if of_squares else ():
            result, readers = graph[result_id], users[result_id]
            assert isinstance(result, Result)
            write = _row_written(loop, result.position)
            if write and write.operands[1] in repeatable and len(readers) == 1 and result_id not in graph.outputs:
                reader = graph[readers[0]]
                if isinstance(reader, Loop) and _is_read_by_rows(reader, reader.operands.index(result_id), loop.trips):
                    by_reader.setdefault(readers[0], {})[reader.operands.index(result_id)] = write
        for reader_id, writes in by_reader.items():
            rows = {position: write.operands[1] for position, write in writes.items()}
            places = {_scalar_behind(loop.body, write.operands[3]) for write in writes.values()}
            if len(places) == 1 and not of_squares.isdisjoint(rows.values()):
                cone = upstream(loop.body.nodes, rows.values(), set(range(len(loop.body.nodes))) - repeatable)
                leaves = {each for node_id in cone for each in loop.body[node_id].operands} - repeatable
                yield _Plan(writer, reader_id, rows, sorted(leaves), places.pop())


def _repeatable(body: Graph) -> tuple[set[int], set[int]]:
    """The nodes that a chain would compute on chip anyway, and those of them that are of its square."""
    repeatable: set[int] = set()
    squares: set[int] = set()
    for root in roots(Finder(body)):
        node = body[root]
        assert isinstance(node, Contract)
        operand_size = sum(body[each].size for each in node.operands)
        if node.size <= operand_size or depth_of(body, node) not in DEPTHS or format_of(body, node) is None:
            continue
        derived = {root}
        for node_id, other in enumerate(body.nodes):
            if isinstance(other, Map | View | Reduce) and not derived.isdisjoint(other.operands):
                derived.add(node_id)
        squares.update(each for each in derived if body[each].size >= node.size)
        pending = list(derived)
        for node_id in pending:  # Masks and random bits are repeated too. The first product's operands are not.
            for each in () if node_id == root else body[node_id].operands:
                is_large = isinstance(body[each], Map) and body[each].size > operand_size
                if (is_large or isinstance(body[each], View | Constant | Iota)) and each not in pending:
                    pending.append(each)
        repeatable.update(pending)
    of_coordinates: set[int] = set()
    for node_id, other in enumerate(body.nodes):
        if isinstance(other, Constant | Iota | Map | View) and of_coordinates.issuperset(other.operands):
            of_coordinates.add(node_id)
        if node_id in of_coordinates or (isinstance(other, View) and other.operands[0] in repeatable):
            repeatable.add(node_id)
    return repeatable, squares


def _row_written(loop: Loop, position: int) -> Scatter | None:
    """The update, if this carry is a stack that each trip only writes one row of."""
    body, write = loop.body, loop.body[loop.body.outputs[position]]
    if not isinstance(write, Scatter) or write.operands[0] != position or len(body.users()[position]) > 1:
        return None
    row, valid = body[write.operands[1]], body[write.operands[2]]
    is_one_row = write.limits == (loop.trips,) and write.index == (
        of(position_var(0, write.limits[0])),
        *coordinates(row.shape)[1:],
    )
    is_plain = write.combiner is None and isinstance(valid, Constant) and bool(valid.value)
    return write if is_one_row and is_plain and not body[_scalar_behind(body, write.operands[3])].shape else None


def _scalar_behind(body: Graph, node_id: int) -> int:
    node = body[node_id]
    return node.operands[0] if isinstance(node, View) else node_id


def _is_read_by_rows(loop: Loop, position: int, trips: int) -> bool:
    body, row = loop.body, of(position_var(0, trips))
    reads = [body[each] for each in body.users()[position]]
    places = {_scalar_behind(body, each.operands[1]) for each in reads if isinstance(each, Gather)}
    are_rows = all(
        isinstance(each, Gather)
        and (each.operands[0], each.limits, each.index[0]) == (position, (trips,), row)
        and not any(position_var(0, trips) in index.variables for index in each.index[1:])
        for each in reads
    )
    return position >= loop.carry_count and are_rows and all(body[each].size == 1 for each in places)


def _carried_out(graph: Graph, plan: _Plan) -> Graph:
    writer = graph[plan.writer]
    assert isinstance(writer, Loop)
    given: dict[int, int] = {}
    """For each leaf, the outer node that holds it: a stack, or one of the writer's invariants."""

    def rule(builder: Builder, old_id: int, node: Node) -> int:
        if old_id == plan.writer:
            assert isinstance(node, Loop)
            stacked = [each for each in plan.leaves if not _is_invariant(writer, each)]
            longer = with_stacks(builder, node, plan.place, stacked)
            call = builder.add(longer)
            given.update({each: node.operands[each] for each in plan.leaves if each not in stacked})
            for position, leaf in enumerate(stacked, start=writer.carry_count):
                given[leaf] = builder.result(call, position, longer.body[position])
            return call
        if old_id == plan.reader:
            assert isinstance(node, Loop)
            return builder.add(_reading_leaves(builder, node, writer, plan, given))
        return builder.add(node)

    return rewrite(graph, rule)


def _is_invariant(loop: Loop, node_id: int) -> bool:
    return isinstance(loop.body[node_id], Input) and node_id >= loop.carry_count


def _reading_leaves(outer: Builder, reader: Loop, writer: Loop, plan: _Plan, given: dict[int, int]) -> Loop:
    body, inner, count = reader.body, Simplifier(), input_count(reader.body)
    kept = [each for each in range(count) if each not in plan.rows]
    new_ids = {
        each: inner.input(body[each].shape, body[each].dtype, is_carry=each < reader.carry_count) for each in kept
    }
    arrays = {leaf: inner.input(outer[each].shape, outer[each].dtype) for leaf, each in given.items()}

    def row_of(position: int, place: int) -> int:
        own = {
            leaf: array
            if _is_invariant(writer, leaf)
            else inner.reshape(inner.rows(array, place, 1), writer.body[leaf].shape)
            for leaf, array in arrays.items()
        }
        for node_id in upstream(writer.body.nodes, [plan.rows[position]], own):
            node = writer.body[node_id]
            own[node_id] = inner.add(node.changed(operands=tuple(own[each] for each in node.operands)))
        return own[plan.rows[position]]

    for node_id, node in enumerate(body.nodes[count:], start=count):
        if isinstance(node, Gather) and node.operands[0] in plan.rows:
            row = row_of(node.operands[0], only_axes(inner, new_ids[node.operands[1]], []))
            new_ids[node_id] = inner.view(row, node.shape, (ZERO, *node.index[1:]))
        else:
            new_ids[node_id] = inner.add(node.changed(operands=tuple(new_ids[each] for each in node.operands)))
    operands = (*(reader.operands[each] for each in kept), *given.values())
    return replace(reader, operands=operands, bodies=(inner.graph([new_ids[each] for each in body.outputs]),))
