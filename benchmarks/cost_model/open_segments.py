"""A function's segments, with the number of parts of their reductions open again, as the segmenter saw them."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import fusetrace
from fusetrace import Schedule, ScheduleError, Target
from fusetrace.ir.analyses import Contiguity
from fusetrace.ir.nodes import Fold, Graph, Input, Node, Partial, Reduce
from fusetrace.ir.plan import Plan
from fusetrace.ir.program import Bundle, Evaluate, Program, Rejected, Segment
from fusetrace.ir.schedule import Scheduled, part_count
from fusetrace.ir.section import Section, StoreParts
from fusetrace.passes.broadcast import analyse_broadcast
from fusetrace.passes.contiguity import analyse_contiguity
from fusetrace.passes.planner import Planner
from fusetrace.passes.schedule.edit import with_schedule
from fusetrace.passes.schedule.search import ranked_schedules
from fusetrace.tuning.candidates import varied
from fusetrace.tuning.inputs import inputs_of
from fusetrace.tuning.isolate import emitted
from fusetrace.tuning.records import segment_key

_BREADTH = 120
_LEADING_PER_KIND, _MOST_PER_KIND = 4, 24
"""Multiples of the number of candidates of each kind."""

Parts = tuple[int, ...]
"""For each output of a segment, the number of parts in which it is left."""


def open_segments(fn: Callable[..., Any], specs: Sequence[Any], target: Target) -> dict["OpenSegment", float]:
    """The distinct ones, from the dearest, each with its share of the function's estimated time."""
    stages = fusetrace.jit(fn, fallback="error").lower(*specs, target=target).stages
    pairs = zip(stages["segment"].segments(), stages["schedule"].segments(), strict=True)
    found: dict[str, OpenSegment] = {}
    times: Counter[str] = Counter()
    for cut, scheduled in pairs:
        segment = OpenSegment(cut.work, scheduled.work, target)
        found.setdefault(segment.key, segment)
        times[segment.key] += scheduled.work.microseconds
    return {found[key]: time / times.total() for key, time in times.most_common()}


class OpenSegment:
    """Its plans finish their reductions with further kernels, so that they all give the same results."""

    def __init__(self, graph: Graph, chosen: Scheduled, target: Target) -> None:
        self.target = target
        self.chosen = chosen.schedule
        """What the compiler would run."""
        self._graph = Graph(tuple(map(_finished, graph.nodes)), graph.outputs)
        self._section = chosen.section
        self.section = self._section_with((1,) * len(graph.outputs))
        self.key = segment_key(self.section)
        self._contiguity = functools.cache(lambda parts: _analysed(self._section_with(parts)))
        self._combine = functools.cache(self._scheduled_alone)

    def candidates(self, per_kind: int) -> list[Schedule]:
        """The compiler's choice, and then a few of every kind, in every number of parts that the scheduler tries."""
        ranked = ranked_schedules(_analysed(self.section), self.target, may_split=True, breadth=_BREADTH)
        possible = (each for each in ranked if self._can_finish(self.parts(each.schedule)))
        chosen = varied(
            possible, leading=_LEADING_PER_KIND * per_kind, per_kind=per_kind, most=_MOST_PER_KIND * per_kind
        )
        return list(dict.fromkeys([self.chosen, *(each.schedule for each in chosen)]))

    def parts(self, schedule: Schedule) -> Parts:
        stores = {store.buffer: store for _, store in self.section.of_kind(StoreParts)}
        totals = (
            self.section.values[stores[each].operands[0]] if each in stores else None for each in self.section.outputs
        )
        return tuple(part_count(schedule, total) if total else 1 for total in totals)

    def costed(self, schedule: Schedule) -> Scheduled:
        """With the cost model's estimate, which allows for combining the parts. Raises `ScheduleError` if illegal."""
        work = with_schedule(self._contiguity(self.parts(schedule)), schedule, self.target)
        if isinstance(work, Rejected):
            raise ScheduleError(work.reason)
        return work

    def plan(self, schedule: Schedule) -> Plan:
        """Its first launch has this schedule."""
        graph, nodes = self._graph, list(self._graph.nodes)
        written = list(graph.outputs)
        families: dict[object, dict[int, int]] = {}
        for position, (output, count) in enumerate(zip(graph.outputs, self.parts(schedule), strict=True)):
            if count > 1:
                written[position] = len(nodes)
                nodes.append(_as_kind(Partial, graph[output], (count, *graph[output].shape)))
                families.setdefault(graph[output].family, {})[graph[output].result] = position
        inputs = tuple(range(len(inputs_of(graph))))
        launches, outputs = [Bundle((Segment(inputs, tuple(written), self.costed(schedule)),))], list(written)
        for family in families.values():
            positions = [family[result] for result in sorted(family)]
            partials = tuple(written[position] for position in positions)
            for position in positions:
                outputs[position] = len(nodes)
                nodes.append(replace(graph[graph.outputs[position]], operands=partials, axes=(0,)))
            combine = self._combine(_combining([nodes[each] for each in partials], nodes[-len(partials) :]))
            launches.append(Bundle((Segment(partials, tuple(outputs[each] for each in positions), combine),)))
        return emitted(Program(Graph(tuple(nodes), tuple(outputs)), (*map(Evaluate, inputs), *launches)), self.target)

    def _can_finish(self, parts: Parts) -> bool:
        """Combining needs every element of the reducer's tuple, and the segment may store only some."""
        split = [self._graph[output] for output, count in zip(self._graph.outputs, parts, strict=True) if count > 1]
        stored = Counter(node.family for node in split)
        return all(stored[node.family] == len(node.operands) for node in split)

    def _section_with(self, parts: Parts) -> Section:
        section = self._section
        counts = dict(zip(section.outputs, parts, strict=True))
        buffers = {
            buffer: replace(buffer, size=counts[buffer] * self._graph[output].size)
            for buffer, output in zip(section.outputs, self._graph.outputs, strict=True)
        }
        values = tuple(
            replace(
                value, buffer=buffers[value.buffer], parts=counts[value.buffer] if counts[value.buffer] > 1 else None
            )
            if isinstance(value, StoreParts)
            else value
            for value in section.values
        )
        return replace(section, outputs=tuple(buffers.values()), values=values)

    def _scheduled_alone(self, graph: Graph) -> Scheduled:
        return Planner(self.target).plan(graph)


def _analysed(section: Section) -> Contiguity:
    return analyse_contiguity(analyse_broadcast(section))


def _as_kind(kind: type[Fold], node: Fold, shape: tuple[int, ...]) -> Fold:
    return kind(
        shape=shape, dtype=node.dtype, operands=node.operands, reducer=node.reducer, axes=node.axes, result=node.result
    )


def _finished(node: Node) -> Node:
    return _as_kind(Reduce, node, node.shape[1:]) if isinstance(node, Partial) else node


def _combining(partials: Sequence[Node], combines: Sequence[Node]) -> Graph:
    count = len(partials)
    inputs = (Input(shape=node.shape, dtype=node.dtype, position=number) for number, node in enumerate(partials))
    nodes = (*inputs, *(replace(node, operands=tuple(range(count))) for node in combines))
    return Graph(nodes, tuple(range(count, 2 * count)))
