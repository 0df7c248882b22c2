"""What makes a schedule legal. Every legal schedule gives the same values, up to the order of reductions."""

import math
from collections.abc import Iterator

from fusetrace.ir.index import ZERO, Index, Var
from fusetrace.ir.program import Rejected
from fusetrace.ir.schedule import PIECES, Schedule, Tiling, folded_by, greatest_shift, part_count
from fusetrace.ir.section import Access, FoldValue, ScanValue, ScatterStore, Section, Store, StoreParts
from fusetrace.ir.target import MOST_BLOCKS, Target

_MOST_UNROLLED = 1024


def check_schedule(section: Section, schedule: Schedule, target: Target, *, may_split: bool = False) -> Rejected | None:
    """The first rule that the schedule breaks. With `may_split`, reductions may still be left in parts."""
    rules = (
        _form(section, schedule),
        _cover(section, schedule, target),
        _folds(section, schedule, may_split),
        _staging(section, schedule),
        _alignment(section, schedule),
    )
    return next((Rejected(reason) for broken in rules for reason in broken), None)


def _form(section: Section, schedule: Schedule) -> Iterator[str]:
    """What the other rules take for granted, and only an edit can break."""
    for tiling in schedule.tilings:
        if not tiling.axes or not all(type(count := getattr(tiling, piece)) is int and count > 0 for piece in PIECES):
            yield "a tiling needs an axis, and pieces that are integers of at least 1"
    named = (*schedule.kept, *schedule.staged, *([] if schedule.align_to is None else [schedule.align_to]))
    for value_id in named:
        if value_id not in range(len(section.values)):
            yield f"the section has no value v{value_id}"
    for value_id in schedule.kept:
        if isinstance(section.values[value_id], Store | FoldValue):
            yield f"v{value_id} is a store or a fold, and cannot be kept"
    if schedule.tiles:
        yield "only a section with matrix products has `tiles`"
    if schedule.align_to is not None and not schedule.tilings:
        yield "there are no rows to shift"
    if (elements := math.prod(tiling.rep * tiling.lane for tiling in schedule.tilings)) > _MOST_UNROLLED:
        yield f"a thread would hold {elements} elements at once; at most {_MOST_UNROLLED} are unrolled"


def _cover(section: Section, schedule: Schedule, target: Target) -> Iterator[str]:
    axes = [axis for tiling in schedule.tilings for axis in tiling.axes]
    if len(axes) != len(section.axes) or set(axes) != set(section.axes):
        yield "every axis must be in exactly one tiling"
    for number, tiling in enumerate(schedule.tilings):
        slack = greatest_shift(schedule, number)
        if tiling.covered < tiling.extent + slack:
            yield f"the pieces of {tiling} cover only {tiling.covered} of {tiling.extent + slack} elements"
        if tiling.step > tiling.extent + slack:
            yield f"the serial loop over ({', '.join(map(str, tiling.axes))}) has more steps than there are elements"
    if schedule.threads > target.threads_per_block:
        yield f"a block has {schedule.threads} threads; {target.threads_per_block} fit"
    if schedule.cluster > target.cluster_size:
        yield f"a cluster has {schedule.cluster} blocks; {target.cluster_size} fit"
    if sum(tiling.rank > 1 for tiling in schedule.tilings) > 1:
        yield "only one tiling may be spread over a cluster"
    if schedule.blocks > MOST_BLOCKS:
        yield f"a grid of {schedule.blocks} blocks is too large"


def _folds(section: Section, schedule: Schedule, may_split: bool) -> Iterator[str]:
    serial = {number for number, tiling in enumerate(schedule.tilings) if tiling.step > 1}
    terminal = section.terminal_reductions
    for value_id, fold in section.of_kind(FoldValue):
        folded = folded_by(schedule, fold)
        tilings = [schedule.tilings[number] for number in folded]
        if {axis for tiling in tilings for axis in tiling.axes} != set(fold.axes):
            yield f"v{value_id} folds only some of a tiling's axes"
        if not serial.isdisjoint(folded) and not serial <= set(folded):
            yield f"v{value_id} folds some of the serial loops but not all"
        if isinstance(fold, ScanValue) and (tilings[0].axes != fold.axes or tilings[0].rank > 1):
            yield f"the scan v{value_id} needs one tiling, of its own axes in order, within one block"
        parts, wanted = part_count(schedule, fold), terminal.get(value_id, 1)
        if parts != (wanted or 1) and not (wanted is None and may_split):
            yield f"v{value_id} would be left in {parts} parts, and must be in {wanted or 1}"
    for _, store in section.of_kind(StoreParts):
        total = section.values[store.operands[0]]
        is_in_parts = store.parts or (isinstance(total, FoldValue) and part_count(schedule, total) > 1)
        if is_in_parts and any(len({axis in store.axes for axis in tiling.axes}) > 1 for tiling in schedule.tilings):
            yield "partial results need tilings that they span wholly or not at all"


def _staging(section: Section, schedule: Schedule) -> Iterator[str]:
    for value_id in schedule.staged:
        access = section.values[value_id]
        if not isinstance(access, Access) or not can_stage(section, access):
            yield f"v{value_id} is not a plain, unguarded load or store of whole bytes over all axes"
    if schedule.staged and (schedule.align_to is not None or any(tiling.step > 1 for tiling in schedule.tilings)):
        yield "staged accesses cannot be combined with a serial loop or with shifted rows"


def can_stage(section: Section, access: Access) -> bool:
    is_plain = not isinstance(access, ScatterStore | StoreParts) and not access.guards and access.dtype.bits >= 8
    spans_all = not isinstance(access, Store) or access.axes == section.axes
    return is_plain and spans_all and access.variables == set(section.axes)


def _alignment(section: Section, schedule: Schedule) -> Iterator[str]:
    if schedule.align_to is None:
        return
    access = section.values[schedule.align_to]
    start = row_start(access, schedule.tilings[0]) if isinstance(access, Access) else None
    if start is None or not start.variables <= set(section.axes):
        yield f"v{schedule.align_to} is not an access with fixed, contiguous rows along the first tiling"
        return
    shifting = (start % schedule.tilings[0].lane).variables
    for value_id, fold in section.of_kind(FoldValue):
        folded = folded_by(schedule, fold)
        for number in folded if 0 not in folded else ():
            tiling = schedule.tilings[number]
            # Steps that jump a whole number of vectors' worth of rows see the same shift every time.
            steady = tiling.block % schedule.tilings[0].lane == 0 and tiling.rank * tiling.tile == 1
            if not shifting.isdisjoint(tiling.axes) and not (steady and len(tiling.axes) == 1 and start.is_linear):
                yield f"v{value_id} would fold rows that are shifted differently"


def row_start(access: Access, tiling: Tiling) -> Index | None:
    """The address at position 0 of the tiling, if the access is contiguous along all of it."""
    stride = 1
    for axis in reversed(tiling.axes):
        if access.index.stride(axis) != stride:
            return None
        stride *= axis.extent
    origin: dict[Var, Index] = dict.fromkeys(tiling.axes, ZERO)
    return access.index.substitute(origin)
