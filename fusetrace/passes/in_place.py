"""Write results over arrays that are no longer needed.

A loop's next carries go over the present ones, so that no trip ends with copies. A large result of the program goes
over a temporary, which then needs no memory of its own.
"""

from collections.abc import Iterator
from dataclasses import replace

from fusetrace.ir.nodes import Graph, Scatter, carry_pairs
from fusetrace.ir.program import Bundle, Program, Segment
from fusetrace.ir.section import Buffer, Folded, Load, Section, Store, StoreParts
from fusetrace.ir.target import MIB, Target
from fusetrace.passes.schedule import Scheduled
from fusetrace.passes.schedule.model import open_totals

_LEAST_BYTES_WORTH_SHARING = 16 * MIB


def overwrite_dead_arrays(program: Program[Scheduled], target: Target) -> Program[Scheduled]:
    """A launch overwrites an array if nothing reads it later, and each element only by the thread that replaces it."""
    graph = program.graph
    carry_of = dict(carry_pairs(graph))
    temporaries = {output for segment in program.segments() for output in segment.outputs}
    read_later = set(graph.outputs)
    steps, rewriter = list(program.steps), _Rewriter()
    for position, step in reversed(list(enumerate(steps))):
        if not isinstance(step, Bundle):
            read_later.update(graph[step.node].operands)
            continue
        segments = list(step.segments)
        for number, segment in enumerate(step.segments):
            others = [other for other in step.segments if other is not segment]
            shared = {node for other in others for node in (*other.inputs, *other.outputs)}
            scattered_into = {graph[each].operands[0] for each in segment.outputs if isinstance(graph[each], Scatter)}
            for output, old in _candidates(graph, segment, carry_of, temporaries):
                taken = {node for pair in segments[number].overwrites for node in pair}
                is_needed = old in read_later or old in shared or old in scattered_into
                if not is_needed and output not in shared and taken.isdisjoint((output, old)):
                    segments[number] = rewriter.overwriting(segments[number], output, old)
        steps[position] = Bundle(tuple(segments))
        read_later.update(node for segment in segments for node in segment.inputs)
    return Program(graph, tuple(steps))


def _candidates(
    graph: Graph, segment: Segment[Scheduled], carry_of: dict[int, int], temporaries: set[int]
) -> Iterator[tuple[int, int]]:
    """Each output of the segment with an array that it might overwrite."""
    for output in segment.outputs:
        node = graph[output]
        if isinstance(node, Scatter) or graph.outputs.count(output) != 1:
            continue
        if output in carry_of:
            yield output, carry_of[output]
        elif node.nbytes >= _LEAST_BYTES_WORTH_SHARING:
            for each in segment.inputs:
                if each in temporaries and (graph[each].shape, graph[each].dtype) == (node.shape, node.dtype):
                    yield output, each


class _Rewriter:
    """Segments that share their work, such as repeated layers, still do afterwards."""

    def __init__(self) -> None:
        self._done: dict[tuple[int, int, int], tuple[Scheduled, Scheduled | None]] = {}
        """The work is kept beside its result, so that nothing else takes its id."""

    def overwriting(self, segment: Segment[Scheduled], output: int, old: int) -> Segment[Scheduled]:
        """The segment with that output in the old array's buffer, or as it is if that would be a race."""
        work: Scheduled | None = segment.work
        if old in segment.inputs:
            positions = segment.inputs.index(old), segment.outputs.index(output)
            if (key := (id(segment.work), *positions)) not in self._done:
                self._done[key] = segment.work, _reading_from_the_output(segment.work, *positions)
            work = self._done[key][1]
        return segment if work is None else replace(segment, work=work, overwrites=(*segment.overwrites, (output, old)))


def _reading_from_the_output(work: Scheduled, input_position: int, output_position: int) -> Scheduled | None:
    """Through one pointer, the compiler keeps each load before the store of its element."""
    section = work.section
    old, new = section.inputs[input_position], section.outputs[output_position]
    if not _each_thread_reads_what_it_writes(section, old, new):
        return None
    values = tuple(
        replace(value, buffer=new) if isinstance(value, Load) and value.buffer == old else value
        for value in section.values
    )
    broadcast = replace(work.contiguity.broadcast, section=replace(section, values=values))
    return replace(work, contiguity=replace(work.contiguity, broadcast=broadcast))


def _each_thread_reads_what_it_writes(section: Section, old: Buffer, new: Buffer) -> bool:
    stores = [store for _, store in section.of_kind(Store) if store.buffer == new]
    # After a fold that the section waits for, a thread may load an element again.
    has_phases = len(open_totals(section)) < len(section.of_kind(Folded))
    is_plain = all(set(each.axes) == set(section.axes) and not each.guards for each in stores)
    if has_phases or not is_plain or new.dtype.bits < 8 or any(isinstance(each, StoreParts) for each in stores):
        return False
    written = {store.index for store in stores}
    return all(load.index in written for _, load in section.of_kind(Load) if load.buffer == old)
