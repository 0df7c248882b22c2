"""Tells a user what the compiler did with their program."""

import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from textwrap import indent
from typing import Any

from fusetrace.display.estimates import bytes_read_again
from fusetrace.display.overview import NOTHING_RUNS
from fusetrace.display.widths import why_narrow
from fusetrace.ir.addressed import Addressed, AddressedChain, AddressedMatmul
from fusetrace.ir.analyses import VECTOR_BITS, ByteRange, byte_range, joint_footprint
from fusetrace.ir.chain import Chain
from fusetrace.ir.nodes import (
    Call,
    Contract,
    Input,
    Partial,
    Result,
    Source,
    View,
    all_nodes,
    array_type,
    scopes_of,
    upstream,
)
from fusetrace.ir.plan import Launch, Plan
from fusetrace.ir.program import Bundle, Evaluate, Program, Segment, in_launch_order
from fusetrace.ir.section import Buffer, DotValue, Store
from fusetrace.ir.whole_kernels import WholeKernel
from fusetrace.ir.words import counted, listed, size


def explain(
    stages: Mapping[str, Any], input_names: Sequence[str], numbers: Sequence[int], only: Container[int] | None = None
) -> str:
    """The bytes moved, what XLA runs, and each kernel with its lines, its arrays and why it ends where it does.

    `numbers` are its kernels' places in the whole function, and `only` picks some of them.
    """
    return "\n".join(_Explainer(stages, input_names, numbers).lines(only))


def _at(source: Source | None) -> str:
    return f" at {source}" + f" in {source.scope}" * bool(source.scope) if source else ""


def _widths(addressed: Addressed | AddressedMatmul | AddressedChain) -> dict[int, int]:
    """For each access, the elements that one instruction moves."""
    if isinstance(addressed, AddressedChain):
        return {}
    if isinstance(addressed, AddressedMatmul):
        boxes = {box.value: math.prod(box.tensor_map.box) for operand in addressed.operands for box in operand.boxes}
        return {value_id: width for team in addressed.teams for value_id, width in _widths(team).items()} | boxes
    staged = zip(sorted(set(addressed.scheduled.schedule.staged)), addressed.copies, strict=True)
    widths = {value_id: vector.width for vector in addressed.vectors for value_id, _ in vector.members}
    return widths | {value_id: tile.outside.width for value_id, tile in staged}


def _about_a_chain(chain: Chain) -> Iterator[str]:
    section = chain.section
    products, square = len(section.of_kind(DotValue)), " x ".join(str(axis.extent) for axis in section.square_axes)
    if section.summed:
        yield f"chains {counted(products, 'matrix product')} on tensor cores, and keeps their {square} elements on chip"
    else:
        yield f"stores the {square} elements of a chain: {'; '.join(chain.notes)}"
    if section.masks:
        yield "skips the tiles that are wholly masked"
    if section.parts > 1:
        yield f"leaves its sums in {section.parts} parts, so that they fill the GPU"


class _Explainer:
    def __init__(self, stages: Mapping[str, Any], input_names: Sequence[str], numbers: Sequence[int]) -> None:
        self.numbers = numbers
        self.program: Program[Addressed] = stages["index"]
        self.plan: Plan = stages["emit"]
        self.graph, self.users, self.input_names = self.plan.graph, self.plan.graph.users(), input_names
        self.launches = [step for step in self.plan.steps if isinstance(step, Launch)]
        self.makers = {node: number for number, launch in enumerate(self.launches) for node in launch.outputs}
        self.readers: dict[int, list[int]] = defaultdict(list)
        for number, launch in enumerate(self.launches):
            for node in launch.inputs:
                self.readers[node].append(number)
        products = (node for node in getattr(stages.get("chains"), "nodes", ()) if isinstance(node, Contract))
        self.unchained = dict.fromkeys((node.source, node.unchained) for node in products if node.unchained)
        self.chained = {each for each in self.makers if isinstance(self.graph[each], Result)}
        self.schedule_numbers: dict[tuple[tuple[int, ...], ...], int] = {}
        for number, segment in enumerate(stages["schedule"].segments()):
            self.schedule_numbers.setdefault((segment.inputs, segment.outputs), number)

    def lines(self, only: Container[int] | None) -> Iterator[str]:
        def is_wanted(number: int) -> bool:
            return only is None or self.numbers[number] in only

        if only is None:
            yield self._summary()
            yield from (line for number in range(len(self.launches)) for line in self._copies(number))
            yield from (f"The product{_at(at)} is not chained with the next: {why}" for at, why in self.unchained)
        numbers = iter(range(len(self.launches)))
        for step in self.program.steps:
            if isinstance(step, Bundle):
                if is_wanted(number := next(numbers)):
                    yield from self._kernel(number, step)
            elif isinstance(node := self.graph[step.node], WholeKernel):
                if is_wanted(number := next(numbers)):
                    yield from self._whole_kernel(number, node)
            elif only is None:
                yield from self._evaluation(step)

    def _summary(self) -> str:
        roles = Counter(node.role for node in self.graph.nodes if isinstance(node, Call))
        if not self.launches and not roles["library"] and not roles["fallback"]:
            return NOTHING_RUNS
        counts = (len(self.launches), "kernel"), (roles["library"], "library call"), (roles["fallback"], "fallback")
        text = ", ".join(counted(*each) for each in counts) + "."
        if not (least := self._least_bytes()):
            return text
        moved = sum(launch.kernel.bytes_read + launch.kernel.bytes_written for launch in self.launches)
        moved += sum(bytes_read_again(segment.work) for segment in self.program.segments())
        return (
            f"{text} The kernels move {size(moved)}, which is {moved / least:.2f} times the minimum "
            "(each array that they share with you or with XLA, once)."
        )

    def _least_bytes(self) -> int:
        for_jax = {
            each for step in self.plan.steps if isinstance(step, Evaluate) for each in self.graph[step.node].operands
        }
        for_jax.update(self.graph.outputs)
        touched: dict[int, list[ByteRange]] = defaultdict(list)
        whole: dict[int, int] = {}
        for segment in self.program.segments():
            contiguity, nodes = segment.work.scheduled.contiguity, self._nodes(segment)
            for pattern in contiguity.patterns:
                access = contiguity.access(pattern)
                node = nodes[access.buffer]
                if node in for_jax if isinstance(access, Store) else node not in self.makers:
                    touched[node].append(byte_range(access, pattern))
        in_segments = {output for segment in self.program.segments() for output in segment.outputs}
        for launch in (each for each in self.launches if in_segments.isdisjoint(each.outputs)):
            shared = [*(set(launch.inputs) - self.makers.keys()), *for_jax.intersection(launch.outputs)]
            whole |= {node: self.graph[node].nbytes for node in shared}
        return sum(({node: joint_footprint(ranges) for node, ranges in touched.items()} | whole).values())

    def _copies(self, number: int) -> Iterator[str]:
        """Of the arrays that a kernel updates in place, but whose old values are still needed."""
        launch = self.launches[number]
        for node_id in (launch.inputs[position] for position, _ in launch.aliases):
            node, name = self.graph[node_id], self._name(node_id, False)
            copy = f"Kernel {self.numbers[number]} updates {name} in place, so XLA first copies its {size(node.nbytes)}"
            if node_id in self.graph.outputs or self.readers[node_id][-1] > number:
                yield f"{copy}, since the old values are needed too."
            elif isinstance(node, Input) and not node.is_carry:
                yield f"{copy}, unless it is donated."

    def _evaluation(self, step: Evaluate) -> Iterator[str]:
        node = self.graph[step.node]
        if isinstance(node, Call) and node.role == "library":
            why = f": {node.reason}" * bool(node.reason)
            yield f"XLA runs the library call {node.primitive}{_at(node.source)}{why}"
        elif isinstance(node, Call) and node.role == "fallback":
            yield f"XLA runs {node.primitive}{_at(node.source)} as a fallback: {node.reason}"
        elif step.delegated and not any(each in self.chained for each in node.operands):
            yield f"XLA folds {', '.join(step.delegated)}{_at(node.source)} into a library call"

    def _heading(self, number: int, read_again: int = 0) -> str:
        kernel = self.launches[number].kernel
        launch = f"{counted(kernel.grid[0], 'block')} of {counted(kernel.block[0], 'thread')}"
        return (
            f"kernel {self.numbers[number]}: {kernel.name}, {launch}; "
            f"reads {size(kernel.bytes_read + read_again)}, writes {size(kernel.bytes_written)}"
        )

    def _whole_kernel(self, number: int, node: WholeKernel) -> Iterator[str]:
        yield self._heading(number)
        sources = dict.fromkeys(each.source for each in all_nodes(node.work))
        yield from (f"  {source}: {source.text.strip()}" for source in sources if source)
        yield f"  runs the {node.primitive}{_at(node.source)}: {node.reason}"

    def _kernel(self, number: int, bundle: Bundle[Addressed]) -> Iterator[str]:
        yield self._heading(number, sum(bytes_read_again(segment.work) for segment in bundle.segments))
        made_in = (scopes_of(self.graph.nodes, segment.outputs, segment.inputs) for segment in bundle.segments)
        if scopes := dict.fromkeys(scope for each in made_in for scope in each):
            yield f"  in {', '.join(scopes)}"
        alike: dict[Addressed, list[Segment[Addressed]]] = {}
        for segment in in_launch_order(bundle.segments, lambda work: work.scheduled.schedule.blocks):
            alike.setdefault(segment.work, []).append(segment)
        is_alone = len(bundle.segments) == 1
        for place, (segment, *others) in enumerate(alike.values()):
            if not is_alone:
                yield f"  section {place}" + f", and the same for {counted(len(others), 'more set')} of arrays" * bool(
                    others
                )
            yield from (indent(line, "  " if is_alone else "    ") for line in self._section(segment))

    def _section(self, segment: Segment[Addressed]) -> Iterator[str]:
        sources = dict.fromkeys(value.source for value in segment.work.section.values)
        yield from (f"{source}: {source.text.strip()}" for source in sources if source)
        for node in map(self.graph.__getitem__, upstream(self.graph.nodes, segment.outputs, segment.inputs)):
            if isinstance(node, Contract):
                yield f"runs the matrix product{_at(node.source)} on tensor cores: {node.reason}"
            elif isinstance(node, Chain):
                yield from _about_a_chain(node)
        yield from self._accesses(segment)
        if again := bytes_read_again(segment.work):
            yield f"reads its rows again ({size(again)} of the above), as they do not stay on chip during a reduction"
        yield f"schedule {self.schedule_numbers[segment.inputs, segment.outputs]}:"
        yield indent(str(segment.work.scheduled), "  ")
        yield from (f"ends because: {reason}" for reason in dict.fromkeys(self._endings(segment)))

    def _nodes(self, segment: Segment[Addressed]) -> dict[Buffer, int]:
        section = segment.work.section
        return dict(zip((*section.inputs, *section.outputs), (*segment.inputs, *segment.outputs), strict=True))

    def _accesses(self, segment: Segment[Addressed]) -> Iterator[str]:
        addressed, nodes = segment.work, self._nodes(segment)
        scheduled, contiguity = addressed.scheduled, addressed.scheduled.contiguity
        widths = _widths(addressed)
        lines: dict[tuple[Buffer, int], str] = {}
        for pattern in contiguity.patterns:
            access, width = contiguity.access(pattern), widths.get(pattern.value, 1)
            node = self.graph[nodes[access.buffer]]
            is_store, nbytes = isinstance(access, Store), width * access.dtype.bits / 8
            text = (
                f"{'writes' if is_store else 'reads'} {self._name(nodes[access.buffer], is_store)} "
                f"({access.buffer.name}: {array_type(node)})"
            )
            if not isinstance(addressed, AddressedChain):
                text += f", {nbytes:g} byte{'s' * (nbytes != 1)} at a time"
            if width * access.dtype.bits < VECTOR_BITS and not scheduled.schedule.tiles:
                text += f": {why_narrow(scheduled, pattern, width)}"
            lines.setdefault((access.buffer, width), text)
        yield from lines.values()

    def _name(self, node_id: int, is_written: bool) -> str:
        node = self.graph[node_id]
        if node_id in self.makers and not is_written:
            what = "partial results" if isinstance(node, Partial) else "value"
            return f"the {what} from kernel {self.numbers[self.makers[node_id]]}"
        if is_written and node_id in self.graph.outputs:
            return f"result {self.graph.outputs.index(node_id)}"
        if isinstance(node, Input):
            has_name = node.position < len(self.input_names) and self.input_names[node.position]
            return f"`{self.input_names[node.position]}`" if has_name else f"input {node.position}"
        if isinstance(node, Result) and isinstance(call := self.graph[node.operands[0]], Call) and not is_written:
            return f"the result of {call.primitive}{_at(call.source)}"
        return f"{'partial results' if isinstance(node, Partial) else 'the value'}{_at(node.source)}"

    def _endings(self, segment: Segment[Addressed]) -> Iterator[str]:
        yield from segment.boundaries
        for output in segment.outputs:
            if output in self.graph.outputs:
                yield "it makes a result of the function"
            views = [user for user in self.users[output] if isinstance(self.graph[user], View)]
            for node in (self.graph[user] for each in (output, *views) for user in self.users[each]):
                if isinstance(node, Call):
                    yield f"{node.primitive}{_at(node.source)} needs its result in memory"
        readers = sorted({self.numbers[number] for output in segment.outputs for number in self.readers[output]})
        if readers:
            yield f"its result is read by kernel {listed(readers)}"
