"""Simplify loops and branches together with the graph around them.

Afterwards no body has a dead carry, result or input, cheap operands are computed inside, and a loop's costly invariants
outside. Control flow whose path is known is gone. Each body is later compiled by the whole pipeline, like any graph.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from fusetrace.ir.builder import Builder
from fusetrace.ir.nodes import Branch, Constant, ControlFlow, Graph, Loop, Node, Result
from fusetrace.ir.target import Target
from fusetrace.passes.control_flow.accumulators import sum_after_loop
from fusetrace.passes.control_flow.branches import as_selects, narrowed_branch
from fusetrace.passes.control_flow.carries import counted_trips, without_needless_carries
from fusetrace.passes.control_flow.checkpoints import narrow_checkpoints
from fusetrace.passes.control_flow.invariants import place_invariants
from fusetrace.passes.control_flow.short_loops import Courses, possible_courses, trips_as_graph
from fusetrace.passes.control_flow.stacks import without_stacked_squares
from fusetrace.passes.simplify import rewrite, simplify


def optimise_control_flow(graph: Graph, target: Target) -> Graph:
    graph = narrow_checkpoints(graph)
    if not any(isinstance(node, ControlFlow) for node in graph.nodes):
        return graph
    graph = _with_tidy_bodies(graph, target)
    smaller = without_stacked_squares(graph)
    return graph if smaller is graph else _with_tidy_bodies(smaller, target)


def _with_tidy_bodies(graph: Graph, target: Target) -> Graph:
    users = graph.users()
    results: dict[int, Mapping[int, int]] = {}

    def rule(builder: Builder, old_id: int, node: Node) -> int:
        if isinstance(node, Loop | Branch):
            wanted = {user.position for user in map(graph.__getitem__, users[old_id]) if isinstance(user, Result)}
            if isinstance(node, Loop):
                results[old_id] = _add_loop(builder, node, wanted, target)
            else:
                results[old_id] = _add_branch(builder, node, wanted, target)
            return -1  # Only its results read it, and they are looked up.
        if isinstance(node, Result) and graph[old_id].operands[0] in results:
            return results[graph[old_id].operands[0]][node.position]
        return builder.add(node)

    return rewrite(graph, rule)


def _optimised(body: Graph, target: Target) -> Graph:
    return optimise_control_flow(simplify(body, target), target)


def _add_loop(builder: Builder, loop: Loop, wanted: Collection[int], target: Target) -> Mapping[int, int]:
    """The ids of the wanted results, by their positions."""
    first_values = dict(enumerate(loop.operands))
    loop, new_positions = without_needless_carries(replace(loop, bodies=(_optimised(loop.body, target),)), wanted)
    kept = _add_tidy_loop(builder, loop, {new_positions[each] for each in wanted if each in new_positions}, target)
    return {each: kept[new_positions[each]] if each in new_positions else first_values[each] for each in wanted}


def _add_tidy_loop(builder: Builder, loop: Loop, wanted: Collection[int], target: Target) -> Mapping[int, int]:
    if loop.trips == 0 or not (wanted or loop.effectful):
        return dict(enumerate(loop.operands))
    if loop.trips == 1:
        return dict(enumerate(builder.splice(loop.body, loop.operands)))
    loop = place_invariants(builder, loop, target)
    if loop.trips is None and (trips := counted_trips(builder, loop)) is not None:
        return _add_loop(builder, replace(loop, trips=trips, is_masked=False), wanted, target)
    if loop.trips is None and (courses := possible_courses(builder, loop)):
        return _add_written_out(builder, loop, courses, target)
    return sum_after_loop(builder, loop)


def _add_written_out(builder: Builder, loop: Loop, courses: Courses, target: Target) -> Mapping[int, int]:
    """The courses end together, so that they mostly share their counters. A branch runs the longer's first trips."""
    longer, shorter, values = courses.longer, courses.shorter, list(loop.operands)
    optional, carries = len(longer) - len(shorter), range(loop.carry_count)
    if courses.predicate is None:
        return dict(enumerate(builder.splice(trips_as_graph(loop, longer[:-1]), values)))
    if optional:
        skipped, taken = trips_as_graph(loop, []), trips_as_graph(loop, longer[:optional])
        branch = Branch(
            shape=(), dtype=loop.dtype, operands=(courses.predicate, *values), primitive="cond", role=loop.role,
            params="", serial=loop.serial, bind=loop.bind, source=loop.source,
            bodies=(skipped, taken) if courses.longer_if else (taken, skipped),
        )  # fmt: skip
        values[: len(carries)] = map(_add_branch(builder, branch, carries, target).__getitem__, carries)
    for first, second in zip(longer[optional:-1], shorter, strict=False):
        shared = {position: builder.add(value) for position, value in first.items() if value == second[position]}
        values[: len(carries)] = builder.splice(loop.body, [shared.get(*each) for each in enumerate(values)])
    return dict(enumerate(values))


def _add_branch(builder: Builder, branch: Branch, wanted: Collection[int], target: Target) -> Mapping[int, int]:
    positions, (index, *arguments) = sorted(wanted), branch.operands
    bodies = [replace(body, outputs=tuple(body.outputs[each] for each in positions)) for body in branch.bodies]
    results: Sequence[int] | None
    if isinstance(known := builder[index], Constant):
        results = builder.splice(_optimised(bodies[min(int(known.value), len(bodies) - 1)], target), arguments)
    else:
        branch = replace(branch, bodies=tuple(_optimised(body, target) for body in bodies))
        results = as_selects(builder, branch, target)
        results = narrowed_branch(builder, branch, target) if results is None else results
    return dict(zip(positions, results, strict=True))
