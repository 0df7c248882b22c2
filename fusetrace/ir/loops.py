"""The loop variables of a schedule, and the one total map from them to each axis."""

import math
from dataclasses import dataclass

from fusetrace.ir.index import Guard, Index, Var, flatten, of, open_guards, unflatten
from fusetrace.ir.schedule import Piece, Schedule, Tiling, greatest_shift, piece_name, tiling_name
from fusetrace.ir.section import Buffer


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
        return Var("size", self.value + 1)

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
        return piece_var(self.schedule, number, piece)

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
        """Holds if the serial loop has a trip `ahead` trips after this one. All the threads of a cluster agree."""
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


@dataclass(frozen=True, kw_only=True)
class TileLoops(Loops):
    """Those of one team of a matrix product's block. All teams name a tiling's pieces alike, in whatever order."""

    names: tuple[str, ...]
    step_starts: tuple[tuple[Var, int, Index], ...]
    """Each serial variable, with its tiling and the position at which its step's tile starts."""

    def var(self, number: int, piece: Piece) -> Var:
        return Var(f"{self.names[number]}_{piece_name(piece)}", getattr(self.schedule.tilings[number], piece))

    def has_step(self, step: Var, ahead: int = 0) -> Guard:
        number, start = next((number, start) for var, number, start in self.step_starts if var == step)
        start = start.substitute({step: of(step) + ahead})
        if not start.variables & {step}:  # All the steps are in one tile.
            return Guard(of(step) + ahead, 0, step.extent)
        if self.size and self.size.tiling == number:
            return self.size.exceeds(start)
        return Guard(start, 0, self.schedule.tilings[number].extent)


def number_of(variables: list[Var]) -> Index:
    """The row-major number of a point of these variables."""
    return flatten([of(var) for var in variables], [var.extent for var in variables])


def count_of(variables: list[Var] | tuple[Var, ...]) -> int:
    return math.prod(var.extent for var in variables)


def axes_at(tiling: Tiling, position: Index) -> dict[Var, Index]:
    return dict(zip(tiling.axes, unflatten(position, [axis.extent for axis in tiling.axes]), strict=True))


def piece_var(schedule: Schedule, number: int, piece: Piece) -> Var:
    return Var(f"{tiling_name(number)}_{piece_name(piece)}", getattr(schedule.tilings[number], piece))
