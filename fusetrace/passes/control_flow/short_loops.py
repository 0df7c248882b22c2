"""While loops whose few trips can be worked out beforehand, such as those over the stages of a Runge-Kutta step.

Written out, they need no wait for the device after each trip, and their trips can be fused. A counter's first value
may be either of two constants, chosen at run time, as where a solver sometimes skips its first stage.
"""

from dataclasses import dataclass, replace

from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import BOOL
from fusetrace.ir.nodes import Constant, Graph, Loop, Map, Node, Uninitialised, all_nodes, upstream
from fusetrace.passes.simplify import Simplifier

_MOST_TRIPS = 16
_MOST_NODES = 2000
_MOST_OPTIONAL_TRIPS = 2

Counters = dict[int, Node]
"""By operand, the constants on which a loop's condition depends."""


@dataclass(frozen=True)
class Courses:
    """The counters before each trip and after the last, for each way in which the loop may start."""

    longer: list[Counters]
    shorter: list[Counters]
    predicate: int | None
    """The node that chooses between them, if they differ."""
    longer_if: bool


def possible_courses(builder: Builder, loop: Loop) -> Courses | None:
    positions = _deciding_operands(loop)
    if positions is None or loop.effectful:
        return None
    firsts = (builder[loop.operands[each]] for each in positions)
    choices = (node for node in firsts if isinstance(node, Map) and node.op in ("select", "convert"))
    predicate = next((node.operands[0] for node in choices if builder[node.operands[0]].dtype == BOOL), None)
    most = min(_MOST_TRIPS, _MOST_NODES // sum(1 for _ in all_nodes(loop.body)))
    courses = []
    for assumed in (False, True) if predicate is not None else (False,):
        if (course := _course(builder, loop, positions, predicate, assumed, most)) is None:
            return None
        courses.append(course)
    longer_if = len(courses[-1]) > len(courses[0])
    shorter, longer = (courses[0], courses[-1]) if longer_if else (courses[-1], courses[0])
    return (
        Courses(longer, shorter, predicate, longer_if) if len(longer) - len(shorter) <= _MOST_OPTIONAL_TRIPS else None
    )


def _deciding_operands(loop: Loop) -> list[int] | None:
    """Those that the condition depends on, in any trip. None unless it is all arithmetic on scalars."""
    body, seen, roots = loop.body, {0}, [loop.body.outputs[0]]
    while found := upstream(body.nodes, roots, seen):
        seen.update(found)
        roots = [body.outputs[each] for each in found if each < loop.carry_count]
    count = len(loop.operands)
    if any(body[each].shape or not (each < count or isinstance(body[each], Constant | Map)) for each in seen):
        return None
    return sorted(each for each in seen if each < count)


def _course(
    builder: Builder, loop: Loop, positions: list[int], predicate: int | None, assumed: bool, most: int
) -> list[Counters] | None:
    counters: dict[int, Node | None] = {}
    for position in positions:
        known: Counters = {} if predicate is None else {predicate: Constant(shape=(), dtype=BOOL, bits=int(assumed))}
        counters[position] = _folded(builder.graph(()), loop.operands[position], known)
    course: list[Counters] = []
    while len(course) <= most:
        now = {position: value for position, value in counters.items() if value is not None}
        condition = now.get(0)
        if len(now) < len(positions) or not isinstance(condition, Constant):
            return None
        course.append(now)
        if not condition.value:
            return course
        carried = (each for each in positions if each < loop.carry_count)
        counters |= {each: _folded(loop.body, loop.body.outputs[each], now) for each in carried}
    return None


def _folded(graph: Graph, root: int, known: dict[int, Node]) -> Node | None:
    """The constant that a scalar node is, given some others."""
    builder = Simplifier()
    ids: dict[int, int] = {}
    for node_id in sorted({root, *upstream(graph.nodes, [root], set(known)), *known}):
        node = known.get(node_id, graph[node_id])
        if not isinstance(node, Constant | Map) or isinstance(node, Uninitialised):
            return None
        ids[node_id] = builder.add(replace(node, operands=tuple(ids[each] for each in node.operands)))
    return builder[ids[root]] if isinstance(builder[ids[root]], Constant) else None


def trips_as_graph(loop: Loop, course: list[Counters]) -> Graph:
    """From the loop's operands to its carries, after a trip that starts with each of these counters."""
    builder = Simplifier()
    values = [builder.input(loop.body[each].shape, loop.body[each].dtype) for each in range(len(loop.operands))]
    for counters in course:
        arguments = [builder.add(counters[at]) if at in counters else value for at, value in enumerate(values)]
        values[: loop.carry_count] = builder.splice(loop.body, arguments)
    return builder.graph(values[: loop.carry_count])
