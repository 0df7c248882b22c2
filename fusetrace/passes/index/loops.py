"""The loop variables of a schedule, and the one total map from them to each axis."""

import math
from dataclasses import dataclass, replace

from fusetrace.ir.index import Guard, Index, Var, flatten, of, open_guards, unflatten
from fusetrace.ir.section import Access, Buffer, Folded, Load, Section, Update
from fusetrace.passes.schedule.leading import growing_buffers, leading_axis
from fusetrace.passes.schedule.legality import row_start
from fusetrace.ir.schedule import PIECES, Piece, Schedule, Tiling, folded_by, greatest_shift, tiling_name

SIZE = "size"


@dataclass(frozen=True)
class Overlap:
    """The last block steps back to end where the tiling does, and makes some results a second time.

    That needs no guard, and guards cost instructions and registers. A block starts at `var`, which is the lesser of
    `regular` and `last`, times a number that divides both its share and the extent.
    """

    var: Var
    regular: Index
    last: Index


@dataclass(frozen=True)
class RunTimeSize:
    """The extent of the leading axis's tiling, as `unit * size`. The kernel is given `size` when it is launched."""

    tiling: int
    unit: int
    value: int
    buffers: tuple[Buffer, ...]
    """Those that grow with it."""
    is_ragged: bool
    """At some extents the tiling overshoots, so it needs guards."""
    overlap: Overlap | None = None

    @property
    def var(self) -> Var:
        return Var(SIZE, self.value + 1)

    def exceeds(self, position: Index) -> Guard:
        excess = position - of(self.var) * self.unit
        return Guard(excess, excess.low, 0)

    def of_buffer(self, buffer: Buffer) -> Index:
        """Its number of elements."""
        growth = round(buffer.size / self.value) if buffer in self.buffers else 0
        return of(self.var) * growth + (buffer.size - growth * self.value)


@dataclass(frozen=True)
class Loops:
    schedule: Schedule
    positions: tuple[Index, ...]
    """For each tiling, the row-major position in its axes. It may lie outside them."""
    size: RunTimeSize | None = None

    def var(self, number: int, piece: Piece) -> Var:
        return _piece_var(self.schedule, number, piece)

    def of_piece(self, piece: Piece, numbers: list[int] | None = None) -> list[Var]:
        """That piece of these tilings, or of all, from the outermost. Pieces of extent 1 do not exist."""
        chosen = range(len(self.positions)) if numbers is None else numbers
        return [var for number in sorted(chosen, reverse=True) if (var := self.var(number, piece)).extent > 1]

    def definitions(self) -> dict[Var, str]:
        """The variables that are made from the pieces, each with its formula."""
        overlap = self.size and self.size.overlap
        if not overlap:
            return {}
        return {overlap.var: f"{overlap.regular} < {overlap.last} ? {overlap.regular} : {overlap.last}"}

    def legend(self) -> list[str]:
        """For a reader: what each variable that is not a piece stands for."""
        given = [f"{self.size.var} = {self.size.value}, given at the launch"] if self.size else []
        return given + [f"{var} = {formula}" for var, formula in self.definitions().items()]

    @property
    def unrolled(self) -> list[Var]:
        """What a thread holds at once, in nesting order."""
        return self.of_piece("rep") + self.of_piece("lane")

    @property
    def serial(self) -> list[Var]:
        return self.of_piece("step")

    def inside(self, number: int, position: Index | None = None) -> tuple[Guard, ...]:
        """Holds where a position, by default the tiling's own, is within the tiling's axes."""
        position = self.positions[number] if position is None else position
        if self.size and self.size.tiling == number and self.size.is_ragged:
            return open_guards([Guard(position, 0, position.high + 1), self.size.exceeds(position)])
        return open_guards([Guard(position, 0, self.schedule.tilings[number].extent)])

    def has_step(self, step: Var, ahead: int = 0) -> Guard:
        """Holds if the serial loop gets this far past its present trip. All the threads of a cluster agree."""
        if self.size is None or step != self.var(self.size.tiling, "step"):
            return Guard(of(step) + ahead, 0, step.extent)
        tiling = self.schedule.tilings[self.size.tiling]
        cluster = (of(step) + ahead) * tiling.block + of(self.var(self.size.tiling, "block"))
        shift = greatest_shift(self.schedule, self.size.tiling)
        return self.size.exceeds(cluster * (tiling.rank * tiling.tile) - shift)

    def axis_values(self) -> dict[Var, Index]:
        return {
            axis: index
            for tiling, position in zip(self.schedule.tilings, self.positions, strict=True)
            for axis, index in axes_at(tiling, position).items()
        }


def number_of(variables: list[Var]) -> Index:
    """The row-major number of a point of these variables."""
    return flatten([of(var) for var in variables], [var.extent for var in variables])


def count_of(variables: list[Var] | tuple[Var, ...]) -> int:
    return math.prod(var.extent for var in variables)


def axes_at(tiling: Tiling, position: Index) -> dict[Var, Index]:
    return dict(zip(tiling.axes, unflatten(position, [axis.extent for axis in tiling.axes]), strict=True))


def make_loops(section: Section, schedule: Schedule) -> Loops:
    pieces = ([_piece_var(schedule, number, piece) for piece in PIECES] for number in range(len(schedule.tilings)))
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
    # Whole vectors need no guard for each lane, so the code does depend on whether the extent has them.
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
        regular = of(_piece_var(schedule, number, "block")) * (share // scale)
        return replace(size, overlap=Overlap(start, regular, of(size.var) * (unit // scale) - share // scale))
    return replace(size, is_ragged=True)


def _may_repeat(section: Section, schedule: Schedule, number: int) -> bool:
    """Whether two blocks may do the same part of a tiling, and a block may start anywhere without losing width."""
    is_folded = any(number in folded_by(schedule, fold) for _, fold in section.of_kind(Folded))
    is_shifted = number == 0 and schedule.align_to is not None
    reads_output = any(load.buffer in section.outputs for _, load in section.of_kind(Load))
    return not (is_folded or is_shifted or schedule.staged or reads_output or section.of_kind(Update))


def is_piece(var: Var, piece: Piece) -> bool:
    return var.name.endswith(f"_{piece}")


def _piece_var(schedule: Schedule, number: int, piece: Piece) -> Var:
    return Var(f"{tiling_name(number)}_{piece}", getattr(schedule.tilings[number], piece))
