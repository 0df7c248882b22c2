"""Write a loop's next carries over the present ones, so that no trip ends with copies."""

from dataclasses import replace

from fusetrace.ir.nodes import Scatter, carry_pairs
from fusetrace.ir.program import Bundle, Program, Segment
from fusetrace.ir.section import Buffer, Folded, Load, Section, Store, StoreParts
from fusetrace.ir.target import Target
from fusetrace.passes.schedule import Scheduled
from fusetrace.passes.schedule.model import open_totals


def overwrite_carries(program: Program[Scheduled], target: Target) -> Program[Scheduled]:
    """A launch overwrites a carry if nothing reads it later, and each element only by the thread that replaces it."""
    graph = program.graph
    carry_of = {
        output: carry
        for output, carry in carry_pairs(graph)
        if not isinstance(graph[output], Scatter) and graph.outputs.count(output) == 1
    }
    read_later = set(graph.outputs)
    steps = list(program.steps)
    for position, step in reversed(list(enumerate(steps))) if carry_of else ():
        if not isinstance(step, Bundle):
            read_later.update(graph[step.node].operands)
            continue
        segments = list(step.segments)
        for number, segment in enumerate(segments):
            others = [other for other in step.segments if other is not segment]
            shared = {node for other in others for node in (*other.inputs, *other.outputs)}
            scattered_into = {graph[each].operands[0] for each in segment.outputs if isinstance(graph[each], Scatter)}
            for output in segment.outputs:
                carry = carry_of.get(output)
                if carry is not None and output not in shared and carry not in read_later | shared | scattered_into:
                    segments[number] = _overwriting(segments[number], output, carry)
        steps[position] = Bundle(tuple(segments))
        read_later.update(node for segment in segments for node in segment.inputs)
    return Program(graph, tuple(steps))


def _overwriting(segment: Segment[Scheduled], output: int, carry: int) -> Segment[Scheduled]:
    """The segment with that output in the carry's buffer, or as it is if that would be a race."""
    work, overwrites = segment.work, (*segment.overwrites, (output, carry))
    if carry not in segment.inputs:
        return replace(segment, overwrites=overwrites)
    section = work.section
    old, new = section.inputs[segment.inputs.index(carry)], section.outputs[segment.outputs.index(output)]
    if not _each_thread_reads_what_it_writes(section, old, new):
        return segment
    # Through one pointer, the compiler keeps each load before the store of its element.
    values = tuple(
        replace(value, buffer=new) if isinstance(value, Load) and value.buffer == old else value
        for value in section.values
    )
    broadcast = replace(work.contiguity.broadcast, section=replace(section, values=values))
    in_place = replace(work, contiguity=replace(work.contiguity, broadcast=broadcast))
    return replace(segment, work=in_place, overwrites=overwrites)


def _each_thread_reads_what_it_writes(section: Section, old: Buffer, new: Buffer) -> bool:
    stores = [store for _, store in section.of_kind(Store) if store.buffer == new]
    # After a fold that the section waits for, a thread may load an element again.
    has_phases = len(open_totals(section)) < len(section.of_kind(Folded))
    is_plain = all(set(each.axes) == set(section.axes) and not each.guards for each in stores)
    if has_phases or not is_plain or new.dtype.bits < 8 or any(isinstance(each, StoreParts) for each in stores):
        return False
    written = {store.index for store in stores}
    return all(load.index in written for _, load in section.of_kind(Load) if load.buffer == old)
