"""Write results over arrays that are no longer needed.

A loop's next carries go over the present ones, so that no trip ends with copies. Any other large result goes
over a temporary, and then needs no memory of its own.
"""

from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import replace

from fusetrace.ir.nodes import Call, Graph, Node, Result, Scatter, carry_pairs
from fusetrace.ir.program import Bundle, Program, Segment
from fusetrace.ir.schedule import Scheduled
from fusetrace.ir.section import Buffer, FoldValue, Load, Section, Store, StoreParts
from fusetrace.ir.target import MIB, Target

_LEAST_BYTES_WORTH_SHARING = 16 * MIB
_PRODUCTS = ("dot_general", "conv_general_dilated")


def overwrite_dead_arrays(program: Program[Scheduled], target: Target) -> Program[Scheduled]:
    """A launch overwrites an array if nothing reads it later, and each element only by the thread that replaces it."""
    graph = program.graph
    carry_of = dict(carry_pairs(graph))
    stored = {output for segment in program.segments() for output in segment.outputs}
    read_later = _arrays_behind(graph, graph.outputs, stored)
    steps = list(program.steps)
    for position, step in reversed(list(enumerate(steps))):
        if not isinstance(step, Bundle):
            read_later |= _arrays_behind(graph, graph[step.node].operands, stored)
            continue
        segments = list(step.segments)
        for number, segment in enumerate(step.segments):
            others = [other for other in step.segments if other is not segment]
            shared = {node for other in others for node in (*other.inputs, *other.outputs)}
            scattered_into = {graph[each].operands[0] for each in segment.outputs if isinstance(graph[each], Scatter)}
            for output, old in _candidates(graph, segment, carry_of, stored):
                taken = {node for pair in segments[number].overwrites for node in pair}
                is_needed = old in read_later or old in shared or old in scattered_into
                if not is_needed and output not in shared and taken.isdisjoint((output, old)):
                    segments[number] = _overwriting(segments[number], output, old)
        steps[position] = Bundle(tuple(segments))
        read_later |= _arrays_behind(graph, [node for segment in segments for node in segment.inputs], stored)
    return Program(graph, tuple(steps))


def _arrays_behind(graph: Graph, node_ids: Iterable[int], stored: Container[int]) -> set[int]:
    """The nodes, and what they are views or casts of. XLA makes those where they are used, and so reads it there."""
    found = list(node_ids)
    for node_id in found:
        found += () if node_id in stored or isinstance(graph[node_id], Result) else graph[node_id].operands
    return set(found)


def _candidates(
    graph: Graph, segment: Segment[Scheduled], carry_of: Mapping[int, int], stored: Container[int]
) -> Iterator[tuple[int, int]]:
    """Each output of the segment with an array that it might overwrite."""
    for output in segment.outputs:
        node = graph[output]
        if isinstance(node, Scatter | Result) or graph.outputs.count(output) > 1:
            continue
        if output in carry_of:
            yield output, carry_of[output]
        elif node.nbytes >= _LEAST_BYTES_WORTH_SHARING:
            for each in segment.inputs:
                old = graph[each]
                fits = old.shape == node.shape if each in stored else _is_library_result(graph, old)
                if fits and (old.size, old.dtype) == (node.size, node.dtype):
                    yield output, each


def _is_library_result(graph: Graph, node: Node) -> bool:
    """Whether it is the result of one of XLA's products, and so has a buffer of its own.

    A loop or an `optimization_barrier` may return its argument, which XLA would copy before we overwrote it.
    """
    call = graph[node.operands[0]] if isinstance(node, Result) else None
    return isinstance(call, Call) and call.primitive in _PRODUCTS and not call.complex_operands


def _overwriting(segment: Segment[Scheduled], output: int, old: int) -> Segment[Scheduled]:
    work: Scheduled | None = segment.work
    if old in segment.inputs:
        work = _reading_from_the_output(segment.work, segment.inputs.index(old), segment.outputs.index(output))
    return segment if work is None else replace(segment, work=work, overwrites=(*segment.overwrites, (output, old)))


def _reading_from_the_output(work: Scheduled, input_position: int, output_position: int) -> Scheduled | None:
    """Through one pointer, the compiler keeps each load before the store of its element."""
    section = work.section
    old, new = section.inputs[input_position], section.outputs[output_position]
    if not (_each_thread_reads_what_it_writes(section, old, new) and _stores_come_last(work, old, new)):
        return None
    values = tuple(
        replace(value, buffer=new) if isinstance(value, Load) and value.buffer == old else value
        for value in section.values
    )
    broadcast = replace(work.contiguity.broadcast, section=replace(section, values=values))
    return replace(work, contiguity=replace(work.contiguity, broadcast=broadcast))


def _each_thread_reads_what_it_writes(section: Section, old: Buffer, new: Buffer) -> bool:
    stores = [store for _, store in section.of_kind(Store) if store.buffer == new]
    is_plain = all(set(each.axes) == set(section.axes) and not each.guards for each in stores)
    if not is_plain or new.dtype.bits < 8 or any(isinstance(each, StoreParts) for each in stores):
        return False
    written = {store.index for store in stores}
    return all(load.index in written for _, load in section.of_kind(Load) if load.buffer == old)


def _stores_come_last(work: Scheduled, old: Buffer, new: Buffer) -> bool:
    """After a fold that the section waits for, a thread may load an element again."""
    section, broadcast = work.section, work.contiguity.broadcast
    totals, persistent = section.terminal_reductions, section.persistent_axes
    awaited = {broadcast.varies[value_id] for value_id, _ in section.of_kind(FoldValue) if value_id not in totals}
    if not awaited:
        return True
    # Only in a plain normalisation do the phases run in the order of their depths.
    if len(awaited) > 1 or any(
        each.step > 1 and not persistent.isdisjoint(each.axes) for each in work.schedule.tilings
    ):
        return False
    depths = section.fold_depths()
    last_use = max((depths[value_id] for value_id in _computed_from(section, old)), default=0)
    return all(depths[value_id] >= last_use for value_id, store in section.of_kind(Store) if store.buffer == new)


def _computed_from(section: Section, buffer: Buffer) -> set[int]:
    """The values that need an element of the buffer, other than through the result of a fold."""
    found: set[int] = set()
    for value_id, value in enumerate(section.values):
        operands = (each for each in value.operands if not isinstance(section.values[each], FoldValue))
        if (isinstance(value, Load) and value.buffer == buffer) or not found.isdisjoint(operands):
            found.add(value_id)
    return found
