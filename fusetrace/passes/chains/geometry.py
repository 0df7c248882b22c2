"""What follows from a chain's tile: its teams, their registers, its rings, and the blocks' shares of the work."""

import math
from typing import NamedTuple

from fusetrace.ir.caching import computed_once
from fusetrace.ir.index import Var, ceil_div, round_up
from fusetrace.ir.target import WARP, Target, has_wgmma
from fusetrace.ir.tensor_cores import INSTRUCTION_BYTES, ROW_BYTES, WARPGROUP, OperandTile
from fusetrace.passes.chains.parts import Fetched, Parts, Product

WARP_ROWS = 16
_MOST_REGISTERS = 255
_WORKING_REGISTERS, _FRAGMENT_REGISTERS = 20, 24
"""For addresses, counters and the element at hand; and for `mma.sync`'s operands."""
_FETCHER_REGISTERS, _STAGER_REGISTERS = 24, 40
_BARRIER_BYTES = 512
_MOST_STAGES = 4


class Slots(NamedTuple):
    resident: int
    stages: int


class Geometry:
    def __init__(self, parts: Parts, target: Target, tile: tuple[int, int], split: int) -> None:
        """`split` is the number of parts. The section's own tile and parts are ignored, so others can be tried."""
        self.parts, self.section, self.target, self.split = parts, parts.section, target, split
        self.rows, self.columns = tile
        self.is_hopper = has_wgmma(target)
        self.warps = self.rows // WARP_ROWS
        self.threads = self.warps * WARP + WARPGROUP
        self.row_tiles = ceil_div(self.section.rows.extent, self.rows)
        self.column_tiles = ceil_div(self.section.columns.extent, self.columns)

    # Tiles

    def length(self, axis: Var) -> int:
        """Of a tile along this axis."""
        lengths = {self.section.rows: self.rows, self.section.columns: self.columns}
        return lengths.get(axis) or round_up(axis.extent, WARP_ROWS)

    def tile_of(self, fetched: Fetched) -> OperandTile:
        dtype = self.section.values[fetched.load].dtype
        row_length = 8 * ROW_BYTES // dtype.bits
        return OperandTile(dtype, self.length(fetched.outer), round_up(self.length(fetched.inner), row_length), False)

    def bits(self, product: Product) -> int:
        return self.section.values[product.right].dtype.bits

    def terms(self, source: Product) -> int:
        return round_up(source.depth.extent, 8 * INSTRUCTION_BYTES // self.bits(source))

    def width(self, sink: Product) -> int:
        return round_up(sink.depth.extent, 8 if self.is_hopper else 16)

    # Shared memory

    def _bytes(self, *, are_resident: bool) -> int:
        tiles = (
            self.tile_of(each) for each in self.parts.fetched.values() if (each.ring == "resident") == are_resident
        )
        return sum(tile.lines * tile.depth * tile.dtype.bits // 8 for tile in tiles)

    @computed_once
    def resident_bytes(self) -> int:
        return self._bytes(are_resident=True)

    @computed_once
    def stage_bytes(self) -> int:
        return self._bytes(are_resident=False) + 4 * self.columns * len(self.parts.staged)

    @computed_once
    def slots(self) -> Slots | None:
        """A second resident slot lets the next rows arrive early, but enough stages matter more."""
        room = self.target.shared_bytes_per_block - _BARRIER_BYTES
        enough = 3 if any(each.ring == "both" for each in self.parts.fetched.values()) else 2
        options = [
            Slots(resident, min(_MOST_STAGES, (room - resident * self.resident_bytes) // max(self.stage_bytes, 1)))
            for resident in (2, 1)
        ]
        best = max(options, key=lambda each: min(each.stages, enough))
        return best if best.stages > 0 else None

    # Registers

    @computed_once
    def launch_registers(self) -> int:
        return min(_MOST_REGISTERS, self.target.registers_per_sm // self.threads // 8 * 8)

    @computed_once
    def team_registers(self) -> tuple[int, int]:
        """For the consumers and for the producer. 0 means as many as the launch gives."""
        if not self.is_hopper or self.launch_registers == _MOST_REGISTERS:
            return 0, 0
        total, consumers = self.launch_registers * self.threads, self.warps * WARP
        most = (total - _FETCHER_REGISTERS * WARPGROUP) // consumers // 8 * 8
        fewer = (total - _STAGER_REGISTERS * WARPGROUP) // consumers // 8 * 8
        has_room = self.parts.staged and self._demand(lags=True) <= fewer
        own = fewer if has_room else most
        return own, (total - own * consumers) // WARPGROUP // 8 * 8

    def _demand(self, *, lags: bool) -> int:
        """An estimate of what a consumer needs, which errs on the side of no spills."""
        parts, each_square = self.parts, self.columns // 2
        sums = len(parts.sources) * each_square + sum(self.width(sink) // 2 for sink in parts.sinks)
        kept = len(parts.reductions) * (4 if self.section.sums_columns else each_square)
        # Without a lag, most of the rounded square takes the place of the square.
        fragments = sum(each_square * self.bits(sink) // 32 for sink in parts.sinks) // (1 if lags else 3)
        # ptxas starts some of a step's loads early.
        loads = len(parts.staged) * each_square // 16 + len(parts.of_the_square) * each_square // 4
        return sums + kept + fragments + loads + _WORKING_REGISTERS + (0 if self.is_hopper else _FRAGMENT_REGISTERS)

    def _fits(self, *, lags: bool) -> bool:
        return self._demand(lags=lags) <= (self.team_registers[0] or self.launch_registers)

    @computed_once
    def lags(self) -> bool:
        """Whether a step's sinks are still running when the next step's sources start."""
        has_stages = self.slots is not None and self.slots.stages > 1
        return self.is_hopper and bool(self.parts.sinks) and has_stages and self._fits(lags=True)

    @property
    def fits(self) -> bool:
        return self.slots is not None and self._fits(lags=False)

    # The work

    @computed_once
    def outer_axes(self) -> tuple[Var, ...]:
        """The summed axes other than the columns."""
        return tuple(axis for axis in self.section.summed if axis != self.section.columns)

    @computed_once
    def batch_axes(self) -> tuple[Var, ...]:
        """Those that the steps' tiles ignore come last, so that blocks which run together read the same ones."""
        section, varies = self.section, self.parts.varies
        streamed = {
            axis for each in self.parts.fetched.values() if each.ring != "resident" for axis in varies[each.load]
        }
        others = (axis for axis in section.square_axes if axis not in (section.rows, section.columns, *section.summed))
        return tuple(sorted(others, key=lambda axis: axis not in streamed))

    @computed_once
    def tile_count(self) -> int:
        across = self.split if self.section.sums_columns else self.column_tiles
        return math.prod(axis.extent for axis in self.batch_axes) * self.row_tiles * across

    @computed_once
    def is_skewed(self) -> bool:
        """Whether some rows may walk further than others."""
        return any(self.section.rows in self.parts.varies[mask] for mask in self.section.masks) and self.row_tiles > 1

    @computed_once
    def pairs_rows(self) -> bool:
        """A block then takes a tile of rows and its mirror image. Under a triangular mask, all pairs are alike."""
        return self.is_skewed and self.tile_count > self.target.sm_count

    @computed_once
    def turns(self) -> int:
        """The shares of the work, which the blocks take in turn."""
        return self.tile_count // self.row_tiles * ceil_div(self.row_tiles, 2 if self.pairs_rows else 1)
