"""Everything that a function runs, through all its loops and branches, with the time that the cost model expects."""

import math
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from fusetrace.ir.addressed import AddressedChain, AddressedMatmul
from fusetrace.ir.nodes import (
    Call,
    Contract,
    ControlFlow,
    Fold,
    Graph,
    Loop,
    Map,
    Node,
    ProductCall,
    Scatter,
    Source,
    loop_extents,
    upstream,
)
from fusetrace.ir.program import Bundle, Segment
from fusetrace.ir.schedule import Scheduled, folded_by
from fusetrace.ir.section import Access, FoldValue, Load, ReduceValue, Store
from fusetrace.ir.target import Target
from fusetrace.ir.whole_kernels import LoopKernel, WholeKernel
from fusetrace.passes.matmul.cost import library_time
from fusetrace.passes.schedule.keep import row_values


@dataclass(frozen=True)
class Item:
    """A kernel, a call that XLA runs, or what XLA's own loop or branch costs apart from its bodies."""

    kind: str
    node: Node
    """The one that stands for its work."""
    runs: float
    """In one call of the function."""
    microseconds: float
    """Of all its runs."""
    number: int | None = None
    """A kernel's place in `Lowered.kernels`."""
    bytes_read_again: int = 0
    is_lower_bound: bool = False
    """Only the bytes that it moves are counted."""

    @property
    def source(self) -> Source | None:
        return self.node.source


@dataclass(frozen=True)
class Part:
    """A function, or a body of one of its loops, branches and other calls."""

    title: str
    stages: Any
    around: tuple[tuple[Call, int], ...] = ()
    """The calls that it is inside, each with the number of its bodies."""
    numbers: list[int] = field(default_factory=list)
    """The places of its own kernels in `Lowered.kernels`."""


def estimated(parts: Sequence[Part], target: Target) -> list[Item]:
    with_bodies = {call for part in parts for call, _ in part.around}
    return [item for part in parts for item in _items(part, with_bodies, target)]


def _items(part: Part, with_bodies: Container[Call], target: Target) -> Iterator[Item]:
    graph: Graph = part.stages["emit"].graph
    users, numbers = graph.users(), iter(part.numbers)
    runs = math.prod(_trips(call, target) if isinstance(call, Loop) else 1 / arms for call, arms in part.around)
    for step in part.stages["index"].steps:
        if isinstance(step, Bundle):
            yield _bundle(step, graph, runs, next(numbers), target)
        elif isinstance(call := graph[step.node], WholeKernel):
            kind = "loops" if isinstance(call, LoopKernel) else "sorts"
            yield Item(kind, call, runs, runs * (call.microseconds + target.costs.launch_us), next(numbers))
        elif isinstance(call, Call) and call.role != "free":
            has_bodies = call in with_bodies
            operands, results = ([graph[each] for each in ids] for ids in (call.operands, users[step.node]))
            time = _call_time(call, operands, results, target) if isinstance(call, ControlFlow) or not has_bodies else 0
            kind = f"XLA's {call.primitive}" + " (a fallback)" * (call.role == "fallback")
            yield Item(kind, call, runs, runs * time, is_lower_bound=not (has_bodies or isinstance(call, ProductCall)))


def _bundle(bundle: Bundle[Any], graph: Graph, runs: float, number: int, target: Target) -> Item:
    kind, node = _kind_of(max(bundle.segments, key=lambda segment: segment.work.scheduled.microseconds), graph)
    times = [segment.work.scheduled.microseconds for segment in bundle.segments]
    # The cost model gives up on an edited schedule that it expects to run out of registers.
    if is_unknown := math.inf in times:
        times = [each.work.scheduled.contiguity.footprint(Access) / target.bytes_per_us for each in bundle.segments]
    read_again = sum(bytes_read_again(each.work) for each in bundle.segments)
    return Item(kind, node, runs, runs * (target.costs.launch_us + sum(times)), number, read_again, is_unknown)


def _trips(loop: Loop, target: Target) -> float:
    return target.costs.loop.while_trips if loop.trips is None else loop.trips


def _call_time(call: Call, operands: Sequence[Node], results: Sequence[Node], target: Target) -> float:
    if isinstance(call, Loop):
        return _trips(call, target) * target.costs.loop.wait_us * (call.trips is None)
    if isinstance(call, ControlFlow):
        return target.costs.loop.wait_us
    nbytes = sum(node.nbytes for node in (*operands, *results))
    if isinstance(call, ProductCall):
        return library_time(math.prod(loop_extents(call.contraction, operands)), operands[0].dtype.bits, nbytes, target)
    return target.costs.launch_us + nbytes / target.bytes_per_us


def _kind_of(segment: Segment[Any], graph: Graph) -> tuple[str, Node]:
    nodes = [graph[each] for each in upstream(graph.nodes, segment.outputs, segment.inputs)]
    placed = [node for node in nodes if node.source] or nodes

    def last(kind: Any) -> Node | None:
        return next((node for node in reversed(placed) if isinstance(node, kind)), None)

    if isinstance(segment.work, AddressedChain):
        return "attention and other chains", last(Call) or placed[0]
    if isinstance(segment.work, AddressedMatmul):
        return "matrix products", last(Contract) or placed[-1]
    if scatter := last(Scatter):
        return "scatters", scatter
    if fold := last(Fold):
        return "reductions and scans", fold
    return "elementwise work and copies", last(Map) or placed[-1]


def bytes_read_again(work: Any) -> int:
    """Those of the rows that do not stay on chip during a reduction. `Kernel.bytes_read` counts them only once."""
    scheduled: Scheduled = work.scheduled
    if isinstance(work, AddressedChain) or scheduled.schedule.keep_in_shared or not _loops_over_rows(scheduled):
        return 0
    rows, reads = row_values(scheduled.broadcast), Counter(_reads_of_each_sweep(scheduled))
    again = (pattern for pattern in scheduled.contiguity.patterns if pattern.value in reads and pattern.value in rows)
    return sum((reads[pattern.value] - 1) * pattern.footprint for pattern in again)


def _loops_over_rows(scheduled: Scheduled) -> bool:
    section, schedule = scheduled.section, scheduled.schedule
    folds = (fold for value_id, fold in section.of_kind(ReduceValue) if value_id not in section.terminal_reductions)
    return any(schedule.tilings[number].step > 1 for fold in folds for number in folded_by(schedule, fold))


def _reads_of_each_sweep(scheduled: Scheduled) -> Iterator[int]:
    section = scheduled.section
    values, depths = section.values, section.fold_depths()
    for depth in set(depths):
        ends = (
            value for at, value in enumerate(values) if depths[at] == depth and isinstance(value, FoldValue | Store)
        )
        roots = [operand for value in ends for operand in value.operands]
        needed = section.upstream(roots, lambda each: isinstance(values[each], FoldValue))
        yield from (each for each in needed if isinstance(values[each], Load))
