"""Makes the loop variables of a schedule, and decides whether its leading extent is given at the launch."""

import math
from dataclasses import replace

from fusetrace.ir.index import Var, of
from fusetrace.ir.loops import Loops, Overlap, RunTimeSize, number_of, piece_var
from fusetrace.ir.schedule import PIECES, Schedule, folded_by, tiling_name
from fusetrace.ir.section import Access, FoldValue, Load, ScatterStore, Section
from fusetrace.passes.schedule.leading import growing_buffers, leading_axis
from fusetrace.passes.schedule.legality import row_start


def make_loops(section: Section, schedule: Schedule) -> Loops:
    pieces = ([piece_var(schedule, number, piece) for piece in PIECES] for number in range(len(schedule.tilings)))
    positions = list(map(number_of, pieces))
    size = _run_time_size(section, schedule)
    if size and size.overlap:
        tiling = schedule.tilings[size.tiling]
        scale = math.gcd(size.unit, tiling.rank * tiling.tile)
        positions[size.tiling] += (of(size.overlap.var) - size.overlap.regular) * scale
    if schedule.align_to is not None:
        anchor = section.values[schedule.align_to]
        assert isinstance(anchor, Access)
        start = row_start(anchor, schedule.tilings[0])
        assert start is not None
        positions[0] -= start.substitute(Loops(schedule, tuple(positions)).axis_values()) % schedule.tilings[0].lane
    return Loops(schedule, tuple(positions), size)


def _run_time_size(section: Section, schedule: Schedule) -> RunTimeSize | None:
    axis = leading_axis(section)
    number = next((number for number, tiling in enumerate(schedule.tilings) if tiling.axes[0] == axis), None)
    if axis is None or number is None or (tiling := schedule.tilings[number]).step * tiling.block == 1:
        return None
    inner, share = tiling.extent // axis.extent, tiling.rank * tiling.tile
    # An extent of whole vectors needs no guard for each element, so such extents get code of their own.
    unit = math.gcd(tiling.extent, math.lcm(inner, tiling.lane))
    size = RunTimeSize(number, unit, tiling.extent // unit, growing_buffers(section, axis), is_ragged=False)
    if tiling.step == 1 and tiling.covered == tiling.extent and inner % share == 0:
        return size
    if (
        tiling.step == 1
        and tiling.extent > share
        and unit % tiling.lane == 0
        and _may_repeat(section, schedule, number)
    ):
        scale = math.gcd(unit, share)
        start = Var(f"{tiling_name(number)}_start", (tiling.extent - share) // scale + 1)
        regular = of(piece_var(schedule, number, "block")) * (share // scale)
        return replace(size, overlap=Overlap(start, regular, of(size.var) * (unit // scale) - share // scale))
    return replace(size, is_ragged=True)


def _may_repeat(section: Section, schedule: Schedule, number: int) -> bool:
    """Whether two blocks may do the same part of a tiling, and a block may start anywhere without losing width."""
    is_folded = any(number in folded_by(schedule, fold) for _, fold in section.of_kind(FoldValue))
    is_shifted = number == 0 and schedule.align_to is not None
    reads_output = any(load.buffer in section.outputs for _, load in section.of_kind(Load))
    return not (is_folded or is_shifted or schedule.staged or reads_output or section.of_kind(ScatterStore))
