"""What one fold costs under some tilings: its instructions, its waits, and its slots in shared memory."""

import math
from typing import NamedTuple

from fusetrace.ir.spread import Spread, folds_by_warp, shares_final_fold, spread
from fusetrace.ir.target import WARP
from fusetrace.passes.schedule.extents import Extents
from fusetrace.passes.schedule.features import FoldFeatures, GroupSet

_PADDING_BYTES = 32


class FoldCost(NamedTuple):
    instructions: float
    """Of one thread."""
    cache_cycles: float
    state_words: int
    resident_words: int
    """The registers that it holds while loads are under way."""
    streamed_words: int
    outlasts_loop: bool
    wait_us: float
    """At barriers."""
    slot_bytes: int
    """Never less than the `shared_memory` pass gives it, since a schedule that does not fit cannot be taken back."""
    is_in_loop: bool
    """Each sweep that needs it then makes it again, in slots of its own."""
    partial_bytes: int
    """Of the partial results that it leaves in memory."""
    combined_parts: int
    """How many of those one cluster of the combining kernel has to read."""


def fold_cost(extents: Extents, fold: FoldFeatures) -> FoldCost:
    tilings, elements, trips = extents.tilings, extents.elements(fold.span), extents.trips(fold.span)
    results = extents.elements(fold.results) * (tilings[fold.folded[0]].rep if fold.is_scan else 1)
    is_masked = any(extents.overshoots[group] for group in fold.folded)
    crosses_loop = not extents.serial.isdisjoint(fold.folded)
    outlasts_loop = crosses_loop and not fold.is_scan
    times = 1 if outlasts_loop else trips
    layout, ranks = spread(extents.threads, list(fold.folded)), math.prod([tilings[each].rank for each in fold.folded])
    shuffles, combines, wait = _exchange(extents, fold, layout, ranks, results)
    in_thread = elements * trips * (fold.combine * (1 + fold.is_scan) + is_masked / 2)
    parts = math.prod([tilings[group].block for group in fold.folded])
    lines = math.prod([extents.totals[group] for group in fold.results.groups])
    varies_by_step = _is_shifted(extents, fold) or not extents.serial.isdisjoint(fold.span.groups)
    return FoldCost(
        instructions=in_thread + times * results * (shuffles * fold.words + combines * (fold.words + fold.combine)),
        cache_cycles=times * results * shuffles * fold.words,
        state_words=results * fold.words,
        resident_words=results * fold.words if outlasts_loop or results > 1 else 0,
        streamed_words=elements * fold.words if fold.is_scan else 0,
        outlasts_loop=outlasts_loop,
        wait_us=times * wait,
        slot_bytes=_slot_bytes(extents, fold, layout, ranks),
        is_in_loop=fold.is_scan if crosses_loop else bool(extents.serial) and varies_by_step,
        partial_bytes=parts * lines * fold.words * 4 if parts > 1 else 0,
        combined_parts=parts * min(lines, WARP) if parts > 1 else 0,
    )


def _is_folded_once(fold: FoldFeatures, layout: Spread, ranks: int, results: int) -> bool:
    """Whether the block's threads share out the final fold of the slots."""
    may_share = not fold.is_scan and layout.parts > 1
    return may_share and shares_final_fold(layout.parts * ranks, results * fold.words, layout.lanes)


def _lines_of_threads(extents: Extents, fold: FoldFeatures) -> int:
    return math.prod([count for group, count in enumerate(extents.threads) if group not in fold.folded])


def _exchange(
    extents: Extents, fold: FoldFeatures, layout: Spread, ranks: int, results: int
) -> tuple[float, float, float]:
    """For one result: the shuffles and the combines across threads, and the time spent at barriers."""
    shuffles, parts, costs = math.log2(layout.lanes), layout.parts * ranks, extents.costs
    if parts == 1:
        return shuffles, shuffles, 0.0
    wait = costs.cluster_barrier_us if ranks > 1 else costs.barrier_us
    if _is_folded_once(fold, layout, ranks, results):
        rounds = results * _lines_of_threads(extents, fold) / extents.block_size
        reads = layout.parts * rounds / results + ranks + 3
        wait += costs.barrier_us + layout.parts * math.ceil(rounds) * costs.shared_read_us
    else:
        reads = ranks + (6 if folds_by_warp(parts, layout.lanes) and not fold.is_scan else parts)
    return shuffles, shuffles + reads, wait


def _slot_bytes(extents: Extents, fold: FoldFeatures, layout: Spread, ranks: int) -> int:
    if (parts := layout.parts * ranks) == 1:
        return 0
    most = _most_results(extents, fold)
    counts = (extents.elements(fold.results), most)
    slots = max(layout.parts + ranks if _is_folded_once(fold, layout, ranks, each) else parts for each in counts)
    lines = most * _lines_of_threads(extents, fold) * (extents.tilings[fold.folded[0]].rep if fold.is_scan else 1)
    return lines * slots * fold.words * 4 + _PADDING_BYTES


def _most_results(extents: Extents, fold: FoldFeatures) -> int:
    """In one thread. A vector's elements differ in an outer axis too, if it straddles the end of the innermost."""
    tilings = extents.tilings
    if _is_shifted(extents, fold):
        return math.prod(each.rep * each.lane for group, each in enumerate(tilings) if group not in fold.folded)
    straddling = {group for group in fold.results.groups if tilings[group].axes[-1].extent % tilings[group].lane}
    return extents.elements(GroupSet(fold.results.groups, tuple(straddling.union(fold.results.elements))))


def _is_shifted(extents: Extents, fold: FoldFeatures) -> bool:
    """Each row then has a result of its own, even where all have the same elements."""
    return extents.anchor is not None and 0 in fold.span.groups
