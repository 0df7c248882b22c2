"""Ranks the schedules of a section: its candidates, each completed in every useful way, by their estimated times."""

import math
from collections.abc import Iterator

from fusetrace.ir.analyses import Contiguity
from fusetrace.ir.index import ceil_div
from fusetrace.ir.schedule import Schedule, Scheduled, Tiling, folded_by, part_count
from fusetrace.ir.section import ReduceValue
from fusetrace.ir.target import WARP, Target
from fusetrace.passes.schedule.candidates import Candidates, Outline, shared_out
from fusetrace.passes.schedule.cost import Estimate, Options, Tally, estimate, usable_sms
from fusetrace.passes.schedule.extents import Extents
from fusetrace.passes.schedule.features import AccessSummary, CostFeatures
from fusetrace.passes.schedule.groups import groupings
from fusetrace.passes.schedule.keep import Keep, ways_to_keep
from fusetrace.passes.schedule.legality import check_schedule

BREADTH = 10
"""How many outlines of the most promising kind a search starts with."""
_LAST_RESORT = 1.2
"""Tiny sections all take about as long, and blocks of one thread should not win such a tie."""
_LONGEST_LONE_FOLD = 64

KnownExtents = dict[tuple[tuple[Tiling, ...], AccessSummary | None], Extents]


def keep_of(contiguity: Contiguity, schedule: Schedule, target: Target) -> Keep | None:
    known = (keep for keep in ways_to_keep(contiguity.broadcast, target) if keep.kept == schedule.kept)
    return next(known, Keep(schedule.kept, schedule.kept, ()) if schedule.kept else None)


def costed(contiguity: Contiguity, schedule: Schedule, target: Target) -> Scheduled:
    """With the estimates for this legal schedule."""
    keep = keep_of(contiguity, schedule, target)
    features = CostFeatures(contiguity, tuple(tiling.axes for tiling in schedule.tilings))
    return _scheduled(contiguity, schedule, estimate(features, schedule, keep, target))


def ranked_schedules(
    contiguity: Contiguity,
    target: Target,
    *,
    may_split: bool = False,
    threads: int | None = None,
    breadth: int = BREADTH,
) -> Iterator[Scheduled]:
    """The legal candidates, from the one that is expected to be fastest."""
    return Search(contiguity, target, may_split, threads, {}).ranked(breadth)


def _scheduled(contiguity: Contiguity, schedule: Schedule, cost: Estimate) -> Scheduled:
    return Scheduled(contiguity, schedule, cost.microseconds, cost.registers, scratch_bytes=cost.scratch_bytes)


class Search:
    """Completes outlines with what is kept, how serial loops are shared out, and prefetching."""

    def __init__(
        self, contiguity: Contiguity, target: Target, may_split: bool, threads: int | None, extents: KnownExtents
    ) -> None:
        """With `may_split`, terminal reductions may be left in any number of parts. `threads` fixes the block size."""
        self.contiguity, self._target, self._may_split, self._threads = contiguity, target, may_split, threads
        parts, reductions = contiguity.section.terminal_reductions, contiguity.section.of_kind(ReduceValue)
        self._settled = [(reduction, count) for value_id, reduction in reductions if (count := parts.get(value_id))]
        """The reductions that must be left in a given number of parts."""
        self.parts = max((count for _, count in self._settled), default=None)
        self._keeps: list[Keep | None] = [*ways_to_keep(contiguity.broadcast, target)] or [None]
        every_grouping = (CostFeatures(contiguity, groups) for groups in dict.fromkeys(groupings(contiguity)))
        self._groupings = [(features, Candidates(features, target, threads)) for features in every_grouping]
        self._extents = extents
        self._completed: dict[Outline, list[tuple[Estimate, Outline, Options]]] = {}

    def ranked(self, breadth: int) -> Iterator[Scheduled]:
        """What a narrower search has costed is not costed again."""
        found: list[tuple[Estimate, Outline, Options]] = []
        for features, candidates in self._groupings:
            for outline in candidates.shortlist(breadth):
                if (completed := self._completed.get(outline)) is None:
                    completed = self._completed[outline] = list(self._complete(features, outline))
                found += completed
            if self._threads is None:
                plain = Outline(self._plainest(features))
                cost = self._tally(features, plain).estimate(Options())
                found.append((cost._replace(microseconds=cost.microseconds * _LAST_RESORT), plain, Options()))
        seen = set()
        for cost, outline, (keep, keep_in_shared, prefetch) in sorted(found, key=lambda each: each[0].microseconds):
            kept = keep.kept if keep else ()
            schedule = Schedule(outline.tilings, kept, keep_in_shared, outline.staged, outline.align_to, prefetch)
            section = self.contiguity.section
            if schedule not in seen and not check_schedule(section, schedule, self._target, may_split=self._may_split):
                yield _scheduled(self.contiguity, schedule, cost)
            seen.add(schedule)

    def _tally(self, features: CostFeatures, outline: Outline) -> Tally:
        key = outline.tilings, None if outline.align_to is None else features.summaries[outline.align_to]
        extents = self._extents.get(key) or self._extents.setdefault(key, Extents(*key, self._target.costs))
        return Tally(features, extents, outline.staged, self._target)

    def _plainest(self, features: CostFeatures) -> tuple[Tiling, ...]:
        """One thread or one warp for each result. A single op can always run so, on any target."""
        folded = features.persistent | features.terminal
        longest = max(folded, key=features.extents.__getitem__, default=None)

        def tiling(number: int, extent: int) -> Tiling:
            if number not in folded:
                return Tiling(features.groups[number], ceil_div(extent, 2**30), min(extent, 2**30))
            # One thread would lose digits in a long sum.
            is_long = number == longest and extent > _LONGEST_LONE_FOLD
            threads = min(WARP, self._target.threads_per_block) if is_long else 1
            return Tiling(features.groups[number], step=ceil_div(extent, threads), thread=threads)

        tilings = tuple(tiling(number, extent) for number, extent in enumerate(features.extents))
        return shared_out(tilings, max(folded), self.parts) if self.parts else tilings

    def _complete(self, features: CostFeatures, outline: Outline) -> Iterator[tuple[Estimate, Outline, Options]]:
        tally, terminal = self._tally(features, outline), features.terminal
        rereads = not tally.extents.serial.isdisjoint(features.persistent)
        loops_over_rows = not rereads and not tally.extents.serial.isdisjoint(terminal)
        may_prefetch = loops_over_rows or (rereads and any(fold.is_scan for fold in features.folds))
        shared: dict[int, tuple[Outline, Tally]] = {}
        for keep in self._keeps:
            choices = [Options(keep)]
            choices += [Options(keep, keep_in_shared=True)] if rereads and keep and keep.kept else []
            choices += [Options(keep, prefetch=True)] if may_prefetch else []
            for options in choices:
                cost = tally.estimate(options)
                if not cost.blocks_per_sm:
                    continue
                yield cost, outline, options
                for blocks in self._block_counts(tally.extents, terminal, cost):
                    if blocks not in shared:
                        split = outline._replace(tilings=shared_out(outline.tilings, max(terminal), blocks))
                        shared[blocks] = split, self._tally(features, split)
                    split, split_tally = shared[blocks]
                    if not options.prefetch or split.tilings[max(terminal)].step > 1:
                        yield split_tally.estimate(options), split, options

    def _block_counts(self, extents: Extents, terminal: set[int], cost: Estimate) -> list[int]:
        """How many blocks might share the outermost terminal reduction: a full wave of them, or fewer."""
        if not terminal or (self.parts is None and not self._may_split):
            return []
        if self.parts is not None:
            schedule = Schedule(extents.tilings)
            sharing = [each for each in self._settled if max(terminal) in folded_by(schedule, each[0])]
            return [max(1, parts // part_count(schedule, reduction)) for reduction, parts in sharing[:1]]
        steps = extents.tilings[max(terminal)].step
        counts, sms = {steps}, usable_sms(extents.cluster, self._target)
        unit = extents.tilings[0].lane if extents.anchor else 1
        for per_sm in {cost.blocks_per_sm, ceil_div(cost.blocks_per_sm, 2), 1}:
            count = min(steps, sms * per_sm // extents.blocks)
            counts.add(count // unit * unit if unit > 1 or count < 2 else math.ceil(steps / ceil_div(steps, count)))
        return sorted(count for count in counts if count > 1)
