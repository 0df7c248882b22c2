"""Choose how a section runs: the cheapest legal schedule among a few hundred candidates."""

import math
import sys
from collections.abc import Iterator
from dataclasses import replace

from fusetrace.ir.program import Rejected
from fusetrace.ir.section import Access, Total
from fusetrace.ir.target import WARP, Target
from fusetrace.passes.broadcast import analyse_broadcast
from fusetrace.passes.contiguity import Contiguity, analyse_contiguity
from fusetrace.passes.schedule.candidates import Outline, candidates, ceil_div, shared_out, shortlist
from fusetrace.passes.schedule.cost import Estimate, Tallies, estimate, usable_sms
from fusetrace.passes.schedule.features import Demand
from fusetrace.passes.schedule.groups import groupings
from fusetrace.passes.schedule.keep import Keep, ways_to_keep
from fusetrace.passes.schedule.leading import at_nominal_extent, stretched
from fusetrace.passes.schedule.legality import check_schedule
from fusetrace.ir.schedule import Schedule, Scheduled, Tiling, folded_by, open_totals, part_count

__all__ = ["Schedule", "Scheduled", "Tiling", "choose_schedule", "costed", "ranked_schedules"]

_BREADTH = 10
_WIDE_BREADTH = 60
_LAST_RESORT = 1.2
"""Tiny sections all take about as long, and blocks of one thread should not win such a tie."""
_LONGEST_LONE_FOLD = 64
_NEAR_FLOOR = 1.2
_WORTH_SEARCHING_US = 4.0


def choose_schedule(
    contiguity: Contiguity, target: Target, *, may_split: bool = False, threads: int | None = None, quick: bool = False
) -> Scheduled | Rejected:
    """With `may_split`, reductions that nothing waits for may be left in parts. `threads` fixes the block size.

    The full search finds a schedule whenever a `quick` one does, and perhaps a faster one.
    """
    section = contiguity.section
    if nominal := at_nominal_extent(section):
        best = _fastest(analyse_contiguity(analyse_broadcast(nominal)), target, may_split, threads, quick)
        # Longer extents of the range need a serial loop, so all get one. It ends with the data, and costs only that.
        schedule = best and stretched(best.schedule, section, fewest_steps=2)
        if best and schedule and check_schedule(section, schedule, target, may_split=may_split) is None:
            time = costed(contiguity, stretched(best.schedule, section, fewest_steps=1), target).microseconds
            return Scheduled(contiguity, schedule, time, best.registers)
    best = _fastest(contiguity, target, may_split, threads, quick)
    return best or Rejected("no schedule can run all of its reductions in one kernel")


def costed(contiguity: Contiguity, schedule: Schedule, target: Target) -> Scheduled:
    """With the estimates for this legal schedule."""
    known = (keep for keep in ways_to_keep(contiguity.broadcast) if keep.kept == schedule.kept)
    keep = next(known, Keep(schedule.kept, schedule.kept, ()) if schedule.kept else None)
    cost = estimate(Demand(contiguity, tuple(tiling.axes for tiling in schedule.tilings)), schedule, keep, target)
    return Scheduled(contiguity, schedule, cost.microseconds, cost.registers)


def _fastest(
    contiguity: Contiguity, target: Target, may_split: bool, threads: int | None, quick: bool
) -> Scheduled | None:
    best: Scheduled | None = None
    search = _Search(contiguity, target, may_split, threads)
    good_enough = _NEAR_FLOOR * contiguity.footprint(Access) / target.bytes_per_us + _WORTH_SEARCHING_US
    for breadth in (_BREADTH, _WIDE_BREADTH, sys.maxsize):
        best = next(search.ranked(breadth), None)
        # The segmenter may have found this section's only schedule far down the list, so the final search goes on.
        if best is None and search.parts is None and (quick or threads):
            break
        # Look further only where there is much to gain, or where a settled number of parts must be matched.
        if best is not None and (quick or breadth > _BREADTH or best.microseconds < good_enough):
            break
    return best


def ranked_schedules(
    contiguity: Contiguity,
    target: Target,
    *,
    may_split: bool = False,
    threads: int | None = None,
    breadth: int = _BREADTH,
) -> Iterator[Scheduled]:
    """The legal candidates, from the one that is expected to be fastest."""
    return _Search(contiguity, target, may_split, threads).ranked(breadth)


def _plainest(demand: Demand, parts: int | None, target: Target) -> Schedule:
    """One thread or one warp for each result. A single op can always run so, on any target."""
    folded = demand.held | demand.summed
    longest = max(folded, key=demand.extents.__getitem__, default=None)

    def tiling(number: int, extent: int) -> Tiling:
        if number not in folded:
            return Tiling(demand.groups[number], ceil_div(extent, 2**30), min(extent, 2**30))
        # One thread would lose digits in a long sum.
        threads = min(WARP, target.threads_per_block) if number == longest and extent > _LONGEST_LONE_FOLD else 1
        return Tiling(demand.groups[number], step=ceil_div(extent, threads), thread=threads)

    tilings = tuple(tiling(number, extent) for number, extent in enumerate(demand.extents))
    return shared_out(Schedule(tilings), max(folded), parts) if parts else Schedule(tilings)


class _Search:
    """Completes outlines with what is kept, how serial loops are shared out, and prefetching."""

    def __init__(self, contiguity: Contiguity, target: Target, may_split: bool, threads: int | None) -> None:
        self.contiguity, self.target, self.may_split, self.threads = contiguity, target, may_split, threads
        parts = open_totals(contiguity.section)
        totals = contiguity.section.of_kind(Total)
        self.settled = [(total, count) for value_id, total in totals if (count := parts.get(value_id))]
        """The reductions that must be left in a given number of parts."""
        self.parts = max((count for _, count in self.settled), default=None)
        self.keeps: list[Keep | None] = [*ways_to_keep(contiguity.broadcast)] or [None]
        demands = (Demand(contiguity, groups) for groups in groupings(contiguity))
        self._kinds = [(demand, candidates(demand, target, threads)) for demand in demands]
        self._variants: dict[int, list[tuple[Schedule, Estimate]]] = {}

    def ranked(self, breadth: int) -> Iterator[Scheduled]:
        """What a narrower search has costed is not costed again."""
        estimates: dict[Schedule, Estimate] = {}
        for demand, kinds in self._kinds:
            for outline in shortlist(kinds, breadth):
                if id(outline) not in self._variants:
                    self._variants[id(outline)] = list(self._complete(demand, outline))
                estimates.update(self._variants[id(outline)])
            if self.threads is None:
                plain = _plainest(demand, self.parts, self.target)
                cost = estimate(demand, plain, None, self.target)
                estimates.setdefault(plain, replace(cost, microseconds=cost.microseconds * _LAST_RESORT))
        for schedule, cost in sorted(estimates.items(), key=lambda item: item[1].microseconds):
            if check_schedule(self.contiguity.section, schedule, self.target, may_split=self.may_split) is None:
                yield Scheduled(self.contiguity, schedule, cost.microseconds, cost.registers)

    def _complete(self, demand: Demand, outline: Outline) -> Iterator[tuple[Schedule, Estimate]]:
        held, summed = demand.held, demand.summed
        rereads = any(outline.tilings[group].step > 1 for group in held)
        loops_over_rows = not rereads and any(outline.tilings[group].step > 1 for group in summed)
        tallies: Tallies = {}
        for keep in self.keeps:
            kept = Schedule(
                outline.tilings, keep.kept if keep else (), staged=outline.staged, align_to=outline.align_to
            )
            options = [kept]
            if rereads and kept.kept:
                options.append(replace(kept, keep_in_shared=True))
            if loops_over_rows or (any(fold.is_scan for fold in demand.folds) and rereads):
                options.append(replace(kept, prefetch=True))
            for option in options:
                cost = estimate(demand, option, keep, self.target, tallies)
                if not cost.blocks_per_sm:
                    continue
                yield option, cost
                for blocks in self._block_counts(option, summed, cost):
                    shared = shared_out(option, max(summed), blocks)
                    if not shared.prefetch or shared.tilings[max(summed)].step > 1:
                        yield shared, estimate(demand, shared, keep, self.target, tallies)

    def _block_counts(self, schedule: Schedule, summed: set[int], cost: Estimate) -> list[int]:
        """How many blocks might share the outermost unawaited reduction: a full wave of them, or fewer."""
        if not summed or (self.parts is None and not self.may_split):
            return []
        if self.parts is not None:
            sharing = [each for each in self.settled if max(summed) in folded_by(schedule, each[0])]
            return [max(1, parts // part_count(schedule, total)) for total, parts in sharing[:1]]
        steps = schedule.tilings[max(summed)].step
        counts, sms = {steps}, usable_sms(schedule, self.target)
        for per_sm in {cost.blocks_per_sm, ceil_div(cost.blocks_per_sm, 2), 1}:
            count = min(steps, sms * per_sm // schedule.blocks)
            unit = schedule.tilings[0].lane if schedule.align_to is not None else 1
            counts.add(count // unit * unit if unit > 1 or count < 2 else math.ceil(steps / ceil_div(steps, count)))
        return sorted(count for count in counts if count > 1)
