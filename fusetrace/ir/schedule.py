"""One model of how a section is spread over a GPU. Heuristics only fill in its numbers."""

import math
from dataclasses import dataclass
from typing import Literal

from fusetrace.ir.analyses import Broadcast, Contiguity
from fusetrace.ir.caching import HashedOnce
from fusetrace.ir.index import Var, round_up
from fusetrace.ir.section import FoldValue, Section

Piece = Literal["step", "block", "rank", "rep", "thread", "lane"]
PIECES: tuple[Piece, ...] = ("step", "block", "rank", "rep", "thread", "lane")
"""From the most significant digit of a position to the least."""


@dataclass(frozen=True)
class Tiling:
    """Some axes, flattened in row-major order and cut into pieces. The product may overshoot their extent."""

    axes: tuple[Var, ...]
    step: int = 1
    """Trips of a serial loop."""
    block: int = 1
    """Clusters in the grid, or blocks if there are no clusters."""
    rank: int = 1
    """Blocks in a cluster."""
    rep: int = 1
    """Vectors that a thread holds in registers at once."""
    thread: int = 1
    lane: int = 1
    """Neighbouring elements in a vector."""

    @property
    def extent(self) -> int:
        return math.prod(axis.extent for axis in self.axes)

    @property
    def tile(self) -> int:
        """The elements that one block handles in one step."""
        return self.rep * self.thread * self.lane

    @property
    def covered(self) -> int:
        return self.step * self.block * self.rank * self.tile

    def __str__(self) -> str:
        return describe_tiling(self)


@dataclass(frozen=True)
class Tiles:
    """How a section's matrix products run on tensor cores: a tile at a time, in blocks that stay until all are done.

    The schedule's last tiling is then the summed one. The others lay out the threads that finish each tile.
    """

    extents: tuple[int, ...]
    """The tile's length along each tiling."""
    is_swapped: bool
    """The left operand, or the one that several products share, gives the tile's columns and not its rows."""
    warps: tuple[int, int]
    """How many of the multiplying warps lie along the rows, and along the columns."""
    stages: int
    """How many steps' operands shared memory holds."""
    results: int = 1
    """How many finished tiles it holds."""
    loader_threads: int = 128
    """Those that load each operand which the copy engine cannot fetch."""
    band: int = 1
    """So many rows of tiles are walked together, for their operands to stay in L2."""

    def __str__(self) -> str:
        extents = ", ".join(f"{extent} along {tiling_name(number)}" for number, extent in enumerate(self.extents))
        return f"tiles of {extents}; {math.prod(self.warps)} warps multiply them, in {self.stages} stages"


@dataclass(frozen=True)
class Schedule:
    tilings: tuple[Tiling, ...]
    """Every axis is in exactly one. The first has the fastest threads and the fastest blocks."""
    kept: tuple[int, ...] = ()
    """The values of a row that wait on chip for its reductions; the others are computed or read again."""
    keep_in_shared: bool = False
    """The kept values wait in shared memory from one serial loop to the next."""
    staged: tuple[int, ...] = ()
    """The accesses that go through a tile in shared memory, which is copied in their own order."""
    align_to: int | None = None
    """An access whose rows start anywhere: each row of the first tiling is shifted back to a whole vector of it."""
    prefetch: bool = False
    """Each step of the serial loop loads what the next will use."""
    tiles: Tiles | None = None
    """If the section has matrix products."""

    @property
    def threads(self) -> int:
        return math.prod(tiling.thread for tiling in self.tilings)

    @property
    def cluster(self) -> int:
        return math.prod(tiling.rank for tiling in self.tilings)

    @property
    def blocks(self) -> int:
        return self.cluster * math.prod(tiling.block for tiling in self.tilings)

    def __str__(self) -> str:
        lines = [f"{tiling_name(number)}: {tiling}" for number, tiling in enumerate(self.tilings)]
        if self.kept:
            place = "shared memory" if self.keep_in_shared else "registers"
            lines.append(f"keeps {', '.join(f'v{value}' for value in self.kept)} in {place}")
        if self.staged:
            lines.append(f"stages {', '.join(f'v{value}' for value in self.staged)} through shared memory")
        if self.align_to is not None:
            lines.append(f"shifts each row to the vector boundary of v{self.align_to}")
        if self.prefetch:
            lines.append("prefetches the next step")
        if self.tiles:
            lines.append(str(self.tiles))
        return "\n".join(lines) or "one thread"


@dataclass(frozen=True, eq=False)
class Scheduled(HashedOnce):
    contiguity: Contiguity
    schedule: Schedule
    microseconds: float
    """The cost model's estimate, without the launch."""
    registers: int
    """Its estimate for one thread."""
    is_fixed: bool = False
    """It was chosen by hand or by measurement, so sharing a launch must not change it."""
    scratch_bytes: float = 0.0
    """No less than the shared memory that its tiles and its folds take. Kept values may have the rest."""

    @property
    def section(self) -> Section:
        return self.contiguity.section

    @property
    def broadcast(self) -> Broadcast:
        return self.contiguity.broadcast

    def __str__(self) -> str:
        if self.microseconds == math.inf:
            return f"{self.schedule}\nno estimate: the cost model expects a block not to fit on an SM"
        return f"{self.schedule}\nestimated {self.microseconds:.1f} us"


def folded_by(schedule: Schedule, fold: FoldValue) -> list[int]:
    """The numbers of the tilings that a reduction or scan runs along."""
    return [number for number, tiling in enumerate(schedule.tilings) if tiling.axes[0] in fold.axes]


def part_count(schedule: Schedule, fold: FoldValue) -> int:
    """How many partial results a reduction leaves, one from each cluster along its axes."""
    return math.prod(schedule.tilings[number].block for number in folded_by(schedule, fold))


def greatest_shift(schedule: Schedule, number: int) -> int:
    """How far a row of this tiling may be shifted back, and so how much more than its extent it must cover."""
    return schedule.tilings[0].lane - 1 if number == 0 and schedule.align_to is not None else 0


def tile_side(tiling: Tiling) -> int:
    """The tile's length, without the vectors that lie wholly beyond the end of the axes."""
    return min(tiling.tile, round_up(tiling.extent, tiling.lane))


def piece_name(piece: Piece) -> str:
    """To CUDA a lane is a thread of a warp, so outside `Tiling` that piece goes by another name."""
    return "element" if piece == "lane" else piece


def describe_tiling(tiling: Tiling, extent: str = "") -> str:
    """Given the text of an extent that is only known at run time, it leaves the outermost count open."""
    counts = [f"{getattr(tiling, piece)} {piece_name(piece)}s" for piece in PIECES if getattr(tiling, piece) > 1]
    if extent:
        counts[0] = f"enough {counts[0].split()[1]}"
    return f"({', '.join(map(str, tiling.axes))}) = {extent or tiling.extent} as {' x '.join(counts)}"


def tiling_name(number: int) -> str:
    return "xyzw"[number] if number < 4 else f"g{number}"
