"""Which carries a loop needs, and what its counters say about it."""

from collections.abc import Collection
from dataclasses import replace

from fusetrace.ir.builder import Builder
from fusetrace.ir.nodes import Call, Constant, Graph, Input, Loop, Map, Scatter, Uninitialised, upstream
from fusetrace.passes.simplify import Simplifier
from fusetrace.passes.simplify.rewriting import without_dead_nodes


def without_needless_carries(loop: Loop, wanted: Collection[int]) -> tuple[Loop, dict[int, int]]:
    """The loop without the carries that nothing reads, that never change, or that repeat another.

    It also gives the new position of each carry that is left or has a twin. Any other keeps its first value.
    """
    body, twins = loop.body, _twins(loop)
    condition = [0] if loop.trips is None else []
    changing = {each for each, output in enumerate(body.outputs) if output != each}.union(condition)
    effects = [node_id for node_id, node in enumerate(body.nodes) if isinstance(node, Call) and node.effectful]
    live = {twins.get(each, each) for each in (*wanted, *condition)} & changing
    seen: set[int] = set()
    roots = [*effects, *(body.outputs[each] for each in live)]
    while found := upstream(body.nodes, roots, seen):
        seen.update(found)
        live |= changing.intersection(found)
        roots = [body.outputs[each] for each in live]

    carries = sorted(live)
    order = carries + [each for each in range(len(loop.operands)) if each in seen and each not in live]
    builder = Simplifier()
    inputs = {old: builder.input(body[old].shape, body[old].dtype, is_carry=old in live) for old in order}
    needed = {**inputs}
    for node_id in sorted(seen.difference(inputs)):
        node = body[node_id]
        needed[node_id] = builder.add(replace(node, operands=tuple(needed[each] for each in node.operands)))
    new_body = without_dead_nodes(builder.graph([needed[body.outputs[each]] for each in carries]))
    positions = {old: new for new, old in enumerate(carries)}
    positions |= {twin: positions[first] for twin, first in twins.items() if first in positions}
    operands, is_masked = tuple(loop.operands[old] for old in order), loop.is_masked and 1 in live
    return replace(loop, operands=operands, bodies=(new_body,), is_masked=is_masked), positions


def _twins(loop: Loop) -> dict[int, int]:
    """For each carry that starts as an earlier one does and gets the same updates, that earlier one."""
    firsts: dict[object, int] = {}
    twins: dict[int, int] = {}
    for position, output in enumerate(loop.body.outputs):
        node = loop.body[output]
        if isinstance(node, Scatter) and node.operands[0] == position:
            first = firsts.setdefault((loop.operands[position], replace(node, operands=node.operands[1:])), position)
            twins |= {position: first} if first != position else {}
    return twins


def counter_values(builder: Builder, loop: Loop, position: int) -> tuple[int, int] | None:
    """The first value and the step of a carry, if it is an integer that starts at a constant and changes by one."""
    first, update = builder[loop.operands[position]], loop.body[loop.body.outputs[position]]
    if not isinstance(first, Constant) or isinstance(first, Uninitialised) or first.shape or not first.dtype.is_integer:
        return None
    if not (isinstance(update, Map) and update.op in ("add", "sub") and update.operands[0] == position):
        return None
    step = loop.body[update.operands[1]]
    if not isinstance(step, Constant):
        return None
    return int(first.value), int(step.value) * (1 if update.op == "add" else -1)


_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "ne": "ne"}


def counted_trips(builder: Builder, loop: Loop) -> int | None:
    """How often a while loop runs, if it compares a counter with a constant. The host then need not wait for it."""
    entered, body = builder[loop.operands[0]], loop.body
    if not isinstance(entered, Constant):
        return None
    if not entered.value:
        return 0
    test = body[body.outputs[0]]
    if not (isinstance(test, Map) and test.op in _MIRRORED):
        return None
    for op, (counter, bound) in ((test.op, test.operands), (_MIRRORED[test.op], test.operands[::-1])):
        limit = body[bound]
        if counter in body.outputs and isinstance(limit, Constant) and limit.dtype.bits >= 32:
            values = counter_values(builder, loop, body.outputs.index(counter))
            return values and _trips_until(*values, op, int(limit.value), signed=limit.dtype.kind == "int")
    return None


def _trips_until(first: int, step: int, op: str, limit: int, *, signed: bool) -> int | None:
    """None where the counter would wrap around before the comparison failed."""
    is_towards = op == "ne" or (step > 0) == (op in ("lt", "le"))
    stop = limit + {"le": 1, "ge": -1}.get(op, 0)
    if step == 0 or not is_towards or (op == "ne" and (stop - first) % step):
        return None
    trips = -((first - stop) // step)
    return trips if 0 < trips < 2**31 and -(2**31) * signed <= first + trips * step < 2**31 else None


def input_count(graph: Graph) -> int:
    return sum(isinstance(node, Input) for node in graph.nodes)
