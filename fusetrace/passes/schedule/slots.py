"""The slots in shared memory where a fold's partial results meet: who reads them, and how much room they take."""

import math

from fusetrace.ir.target import WARP
from fusetrace.passes.schedule.features import Demand, FoldDemand, Span
from fusetrace.ir.schedule import spread
from fusetrace.passes.schedule.traffic import Extents

_DIRECT_READS = 48
"""A thread reads up to this many words of partial results itself; beyond, the block shares that work."""
_PADDING_BYTES = 32


def folds_by_warp(parts: int, lanes: int) -> bool:
    """Whether a warp reads partial results one to a lane and shuffles them, rather than all of them in every lane."""
    return lanes == WARP and parts > 8


def shares_final_fold(parts: int, words_per_thread: int, lanes: int) -> bool:
    """Whether partial results in shared memory are folded once by the block, rather than by every thread."""
    reads = -(-parts // WARP) if folds_by_warp(parts, lanes) else parts
    return reads * words_per_thread > _DIRECT_READS and parts > 2


def slot_bytes(demand: Demand, extents: Extents, fold: FoldDemand) -> int:
    """Never less than lowering takes, because a schedule that turns out not to fit cannot be taken back."""
    layout = spread(extents.threads, list(fold.folded))
    ranks = math.prod(extents.tilings[group].rank for group in fold.folded)
    if (parts := layout.parts * ranks) == 1:
        return 0

    def slots_per_line(results: int) -> int:
        may_share = not fold.is_scan and layout.parts > 1
        is_shared = may_share and shares_final_fold(parts, results * fold.words, layout.lanes)
        return layout.parts + ranks if is_shared else parts

    most = _most_results(demand, extents, fold)
    slots = max(slots_per_line(extents.elements(fold.results)), slots_per_line(most))
    lines = most * math.prod(count for group, count in enumerate(extents.threads) if group not in fold.folded)
    lines *= extents.tilings[fold.folded[0]].rep if fold.is_scan else 1
    return _most_copies(demand, extents, fold) * (lines * slots * fold.words * 4 + _PADDING_BYTES)


def _most_results(demand: Demand, extents: Extents, fold: FoldDemand) -> int:
    """In one thread. Lanes differ in an outer axis too, if they straddle the ends of the innermost."""
    tilings = extents.tilings
    if _is_shifted(extents, fold):
        return math.prod(each.rep * each.lane for group, each in enumerate(tilings) if group not in fold.folded)
    straddling = {group for group in fold.results.groups if demand.groups[group][-1].extent % tilings[group].lane}
    return extents.elements(Span(fold.results.groups, tuple(straddling.union(fold.results.lanes))))


def _most_copies(demand: Demand, extents: Extents, fold: FoldDemand) -> int:
    """A fold inside the serial loop is made again by each pass that needs it, in slots of its own."""
    if not _is_in_loop(extents, fold):
        return 1
    return 1 + len({each.depth for each in demand.folds if not each.is_open and not _is_in_loop(extents, each)})


def _is_in_loop(extents: Extents, fold: FoldDemand) -> bool:
    if not extents.serial.isdisjoint(fold.folded):
        return fold.is_scan
    return bool(extents.serial) and (_is_shifted(extents, fold) or not extents.serial.isdisjoint(fold.span.groups))


def _is_shifted(extents: Extents, fold: FoldDemand) -> bool:
    """Each row then has a result of its own, even where all have the same elements."""
    return extents.schedule.align_to is not None and 0 in fold.span.groups
