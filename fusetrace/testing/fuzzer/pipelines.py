"""A compiler that makes random legal choices in place of good ones. It must give the same values."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from random import Random
from typing import Any

from fusetrace.ir.analyses import Contiguity
from fusetrace.ir.dtypes import NO_VALUE
from fusetrace.ir.index import ceil_div
from fusetrace.ir.nodes import Call, Graph, Input, Node, Result
from fusetrace.ir.program import Bundle, Evaluate, Program, Rejected, Segment
from fusetrace.ir.schedule import Schedule, Scheduled, Tiling, folded_by, greatest_shift
from fusetrace.ir.section import Access, FoldValue
from fusetrace.ir.target import Target
from fusetrace.ir.whole_kernels import Worker
from fusetrace.passes.chains.form import form_chains
from fusetrace.passes.index.derive import derive_indices
from fusetrace.passes.kernel.shared_memory import allocate_shared_memory
from fusetrace.passes.loops.fuse import fuse_loops
from fusetrace.passes.lower.routine import lower
from fusetrace.passes.manager import Pass
from fusetrace.passes.matmul.search import has_products, ranked_matmuls
from fusetrace.passes.planner import Planner
from fusetrace.passes.schedule.edit import with_schedule
from fusetrace.passes.schedule.keep import row_values
from fusetrace.passes.schedule.search import ranked_schedules
from fusetrace.passes.segment.segmenter import segment
from fusetrace.pipeline import Pipeline

_MOST_ELEMENTS = 64
"""For one thread at a time. More only takes longer to compile."""
_MOST_OVERSHOOT = 8
_LONGEST_SUM = 64
_EDITS = 12
_TILES_PER_PICK = 8
_POINTS_PER_US = 2**20

Edit = Callable[[Random, Schedule, Contiguity], Schedule]


@functools.lru_cache(maxsize=64)
def random_pipeline(seed: int) -> Pipeline:
    """The default passes, but with kernels cut and merged at random, and a random legal schedule for each."""
    cut = Pass("cut", lambda graph, _: _cut_at_random(Random(seed), graph))
    merge = Pass("segment", lambda graph, target: segment(graph, target, _Misjudging(target, Random(seed))))
    schedule = Pass("schedule", lambda program, target: _schedule_at_random(Random(seed), program, target))
    chains = Pass("chains", lambda graph, target: _chain_at_random(Random(seed), graph, target))
    loops = Pass("loops", lambda graph, target: _fuse_loops_at_random(Random(seed), graph, target))
    return (
        Pipeline.default().replace(chains).replace(loops).insert(cut, before="segment").replace(merge).replace(schedule)
    )


def _chain_at_random(rng: Random, graph: Graph, target: Target) -> Graph:
    return form_chains(graph, target, prefers=lambda _: rng.randrange(_TILES_PER_PICK) == 0)


def _fuse_loops_at_random(rng: Random, graph: Graph, target: Target) -> Graph:
    """By any worker that can, or not at all."""
    return fuse_loops(graph, target, rng.sample(list(Worker), len(Worker))) if rng.randrange(5) else graph


def _cut_at_random(rng: Random, graph: Graph) -> Graph:
    """Some values go through a call that does nothing, so one kernel must store them and others load them."""
    share = rng.choice((0, 1, 2, 4)) / max(sum(not isinstance(node, Input) for node in graph.nodes), 8)
    nodes: list[Node] = []
    new_ids: list[int] = []
    for node in graph.nodes:
        nodes.append(replace(node, operands=tuple(new_ids[operand] for operand in node.operands)))
        if not isinstance(node, Input | Call | Result) and rng.random() < share:
            last = len(nodes) - 1
            call = Call(shape=(), dtype=NO_VALUE, primitive="cut", role="free", params="", serial=~last, bind=_same)
            nodes.append(replace(call, operands=(last,)))
            nodes.append(Result(shape=node.shape, dtype=node.dtype, operands=(last + 1,), position=0))
        new_ids.append(len(nodes) - 1)
    return Graph(tuple(nodes), tuple(new_ids[output] for output in graph.outputs))


def _same(value: object) -> list[object]:
    return [value]


def _any_candidate(rng: Random, contiguity: Contiguity, target: Target, may_split: bool) -> Scheduled | Rejected:
    """One of the scheduler's own, good or bad."""
    if has_products(contiguity.section):
        tiled = ranked_matmuls(contiguity, target, margin=2, may_split=may_split)
        return rng.choice(tiled) if tiled else Planner(target).schedule(contiguity, may_split=may_split)
    ranked = ranked_schedules(contiguity, target, may_split=may_split, breadth=1)
    candidates = [each for each in ranked if _is_modest(each.schedule, contiguity)]
    return rng.choice(candidates) if candidates else Planner(target).schedule(contiguity, may_split=may_split)


class _Misjudging(Planner):
    """Gives random times, so that any legal merge may be made or refused, unless it would take minutes to emulate."""

    def __init__(self, target: Target, rng: Random) -> None:
        super().__init__(target)
        self._rng = rng

    def schedule(
        self, contiguity: Contiguity, *, may_split: bool = False, threads: int | None = None, quick: bool = False
    ) -> Scheduled | Rejected:
        if threads:
            return super().schedule(contiguity, threads=threads, quick=quick)
        chosen = _any_candidate(self._rng, contiguity, self.target, may_split)
        if isinstance(chosen, Rejected):
            return chosen
        # Merging work over unrelated axes multiplies their extents.
        points = 0 if chosen.schedule.tiles else math.prod(axis.extent for axis in contiguity.section.axes)
        return replace(chosen, microseconds=self._rng.uniform(1, 20) + points // _POINTS_PER_US)

    def answers_about(self, graphs: Iterable[Graph]) -> tuple[()]:
        return ()


def _schedule_at_random(rng: Random, program: Program[Contiguity], target: Target) -> Program[Scheduled]:
    def scheduled(step: Bundle[Contiguity]) -> Bundle[Scheduled]:
        # The pieces of a concatenation must agree on a block size, which the "bundle" pass then chooses.
        edits = _EDITS if len(step.segments) == 1 else 0
        segments: list[Segment[Any]] = list(step.segments)
        return Bundle(tuple(replace(each, work=_random_schedule(rng, each.work, target, edits)) for each in segments))

    return Program(program.graph, tuple(s if isinstance(s, Evaluate) else scheduled(s) for s in program.steps))


def _random_schedule(rng: Random, contiguity: Contiguity, target: Target, edits: int) -> Scheduled:
    """Any candidate, after those of some random edits that keep it legal."""
    start = _any_candidate(rng, contiguity, target, may_split=False)
    if isinstance(start, Rejected):
        raise ValueError(start.reason)
    if start.is_fixed:
        return start
    if tiles := start.schedule.tiles:
        stages, band = rng.randint(2, tiles.stages), rng.choice((1, 2, 3))
        fewer = replace(tiles, stages=stages, results=rng.randint(1, tiles.results), band=band)
        tighter = with_schedule(contiguity, replace(start.schedule, tiles=fewer), target)
        return tighter if isinstance(tighter, Scheduled) else start
    legal = [start]
    for _ in range(rng.randint(0, edits) if start.schedule.tilings else 0):
        schedule = rng.choice(_KINDS_OF_EDIT)(rng, legal[-1].schedule, contiguity)
        edited = with_schedule(contiguity, schedule, target) if _is_modest(schedule, contiguity) else None
        if isinstance(edited, Scheduled):
            legal.append(edited)
    # Only the allocation tells how much shared memory a schedule takes.
    fitting = (each for each in legal[:0:-1] if _shared_bytes(each, target) <= target.shared_bytes_per_block)
    return next(fitting, start)


def _shared_bytes(scheduled: Scheduled, target: Target) -> int:
    return allocate_shared_memory(lower(derive_indices(scheduled), target), target).shared_bytes


def _is_modest(schedule: Schedule, contiguity: Contiguity) -> bool:
    """Whether the emulator compiles and runs it quickly, and no thread's sum is so long as to lose accuracy."""
    for _, fold in contiguity.section.of_kind(FoldValue):
        folded = [schedule.tilings[number] for number in folded_by(schedule, fold)]
        rounds = fold.dtype.is_float and fold.reducer.op not in ("max", "min")
        if rounds and math.prod(each.step * each.rep * each.lane for each in folded) > _LONGEST_SUM:
            return False
    elements = overshoot = 1.0
    for tiling in schedule.tilings:
        elements *= tiling.rep * tiling.lane
        overshoot *= tiling.covered / tiling.extent
    return elements <= _MOST_ELEMENTS and (overshoot <= _MOST_OVERSHOOT or schedule.blocks == schedule.cluster)


def _retile(rng: Random, schedule: Schedule, contiguity: Contiguity) -> Schedule:
    """Changes one piece of one tiling, and covers what remains with steps, blocks or both."""
    number = rng.randrange(len(schedule.tilings))
    piece, counts = rng.choice((
        ("lane", (1, 2, 3, 4, 8, 16)),
        ("thread", (1, 2, 3, 4, 5, 8, 16, 24, 32, 33, 64, 96, 128, 256)),
        ("rep", (1, 2, 3, 4)),
        ("rank", (1, 2, 3, 4, 8)),
    ))  # fmt: skip
    tiling = replace(schedule.tilings[number], **{piece: rng.choice(counts)})  # type: ignore[arg-type]
    slack = greatest_shift(schedule, number)
    tiles = ceil_div(tiling.extent + slack, tiling.rank * tiling.tile)
    blocks = rng.choice((tiling.block, 1, tiles, rng.randint(1, tiles)))
    tiling = replace(tiling, block=blocks, step=ceil_div(tiles, blocks))
    return replace(schedule, tilings=(*schedule.tilings[:number], tiling, *schedule.tilings[number + 1 :]))


def _regroup(rng: Random, schedule: Schedule, contiguity: Contiguity) -> Schedule:
    """Gives one axis a tiling of its own, or reorders a tiling's axes; and moves that tiling."""
    tilings = list(schedule.tilings)
    tiling = tilings.pop(rng.randrange(len(tilings)))
    axes = rng.sample(tiling.axes, len(tiling.axes))
    if len(axes) > 1 and rng.randrange(2):
        alone = axes.pop()
        tilings.append(Tiling((alone,), **{rng.choice(("step", "block")): alone.extent}))
    tilings.insert(rng.randint(0, len(tilings)), replace(tiling, axes=tuple(axes)))
    return replace(schedule, tilings=tuple(tilings))


def _reset(rng: Random, schedule: Schedule, contiguity: Contiguity) -> Schedule:
    """Changes one of the settings."""
    accesses = [value_id for value_id, _ in contiguity.section.of_kind(Access)]
    rows = sorted(row_values(contiguity.broadcast))
    return rng.choice((
        replace(schedule, prefetch=not schedule.prefetch),
        replace(schedule, keep_in_shared=not schedule.keep_in_shared),
        replace(schedule, kept=tuple(sorted(rng.sample(rows, min(len(rows), rng.randrange(3)))))),
        replace(schedule, staged=tuple(sorted({*schedule.staged} ^ {rng.choice(accesses)}))),
        replace(schedule, align_to=rng.choice((None, *accesses))),
    ))  # fmt: skip


_KINDS_OF_EDIT: tuple[Edit, ...] = (_retile, _retile, _retile, _regroup, _reset, _reset)
