"""What follows from a matrix product's schedule: the shapes of its tiles, its teams, and the room that they take."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusetrace.ir.analyses import VECTOR_BITS
from fusetrace.ir.caching import computed_once
from fusetrace.ir.index import Index, round_up
from fusetrace.ir.schedule import Schedule, Tiles, Tiling
from fusetrace.ir.target import WARP, Target, has_wgmma
from fusetrace.ir.tensor_cores import HARDWARE_FP8, INSTRUCTION_BYTES, WARPGROUP, WARPGROUP_ROWS, OperandTile
from fusetrace.passes.matmul.parts import Group, Parts, Side, extent_of

WARP_ROWS = 16
_WGMMA_OVERHEAD = 26
"""ptxas wants this many registers for a `wgmma` beside its sums, within what the launch gives each thread."""
_WIDEST_WGMMA, _STAGES_TO_OVERLAP = 256, 5
_LONGEST_PACKED_RUN = 32
_COPIER_THREADS = 64
"""For one operand's `cp.async`s."""


@dataclass(frozen=True)
class Geometry:
    parts: Parts
    schedule: Schedule
    target: Target

    @property
    def tiles(self) -> Tiles:
        assert self.schedule.tiles is not None
        return self.schedule.tiles

    def with_schedule(self, schedule: Schedule) -> "Geometry":
        return Geometry(self.parts, schedule, self.target)

    @computed_once
    def is_hopper(self) -> bool:
        return has_wgmma(self.target)

    @computed_once
    def sides(self) -> tuple[Side, Side]:
        """That of the rows, and that of the columns."""
        left, right = self.parts.sides
        return (right, left) if self.tiles.is_swapped else (left, right)

    @computed_once
    def lengths(self) -> dict[Group, int]:
        """The tile's, along each group."""
        return {tiling.axes: length for tiling, length in zip(self.schedule.tilings, self.tiles.extents, strict=True)}

    @computed_once
    def tilings(self) -> dict[Group, Tiling]:
        return {tiling.axes: tiling for tiling in self.schedule.tilings}

    @computed_once
    def epilogue(self) -> Schedule:
        return replace(self.schedule, tilings=self.schedule.tilings[:-1], tiles=None)

    @computed_once
    def operands(self) -> tuple[OperandTile, OperandTile]:
        rows, columns = (
            OperandTile(
                side.dtype, len(side.values) * self.lines_of_one(side), self.tiles.extents[-1], side.is_transposed
            )
            for side in self.sides
        )
        return rows, columns

    def lines_of_one(self, side: Side) -> int:
        return math.prod(self.lengths[group] for group in side.groups)

    def steps_per_tile(self, group: Group) -> int:
        """Of the epilogue's serial loop."""
        tiling = self.tilings[group]
        return min(tiling.step, self.lengths[group] // tiling.tile)

    def span(self, group: Group) -> int:
        """How many tiles along the group a block does in a row, for a fold to cross them."""
        return self.tilings[group].step // self.steps_per_tile(group)

    @computed_once
    def depth_steps(self) -> int:
        return self.schedule.tilings[-1].step

    @computed_once
    def used_depth(self) -> int:
        """A short sum does not multiply the zeros that fill its tile."""
        unit = 8 * INSTRUCTION_BYTES // self.operands[0].dtype.bits
        return min(self.tiles.extents[-1], round_up(extent_of(self.parts.depth), unit))

    # The team that multiplies

    @computed_once
    def math_threads(self) -> int:
        return WARP * math.prod(self.tiles.warps)

    @computed_once
    def strips(self) -> int:
        """How many runs of 16 rows each warp has."""
        return self.operands[0].lines // (WARP_ROWS * self.tiles.warps[0])

    @computed_once
    def warp_columns(self) -> int:
        return self.operands[1].lines // self.tiles.warps[1]

    @computed_once
    def promotes(self) -> bool:
        """Tensor cores keep only about 14 bits of a sum of fp8 products, so each step's sum is added in float32."""
        return self.operands[0].dtype in HARDWARE_FP8

    @computed_once
    def overlaps_steps(self) -> bool:
        """Whether a step's products run on while the next step's are started, which holds a stage for longer.

        Two warpgroups fill each other's gaps without that, and a stage is worth more than the gap where there are few.
        """
        is_alone = self.is_hopper and self.math_threads == WARPGROUP
        return is_alone and not self.promotes and self.tiles.stages >= _STAGES_TO_OVERLAP

    @computed_once
    def sum_registers(self) -> int:
        return self.strips * self.warp_columns // 2 * (1 + self.promotes)

    @computed_once
    def wgmma_columns(self) -> int:
        """The widest instruction that divides the tile and fits in the launch's registers. 0 if there is none."""
        columns, most = self.warp_columns, min(_WIDEST_WGMMA, 2 * (self.launch_registers - _WGMMA_OVERHEAD))
        unit = WARPGROUP_ROWS if self.operands[1].is_transposed else 16 if columns > 32 else 8
        return next((width for width in range(most // unit * unit, 0, -unit) if columns % width == 0), 0)

    # The teams that load

    def is_fetched(self, side: Side) -> bool:
        """Whether the copy engine brings it."""
        return side.is_plain and self.is_hopper

    @computed_once
    def stationary(self) -> tuple[Side, Group] | None:
        """A fetched side that is the same for all the tiles that a block does in a row, and the group that they follow.

        If the stages hold a whole number of such tiles, each already has its part of that side from the lap before.
        """
        crossed = next((group for group in self.parts.groups if self.span(group) > 1), None)
        if crossed in self.parts.batch:  # Both sides change along it.
            return None
        sides = [side for side in self.sides if crossed not in side.groups and self.is_fetched(side)]
        is_whole = self.tiles.stages % self.depth_steps == 0 and not self.parts.part
        return (sides[0], crossed) if crossed and sides and is_whole else None

    @computed_once
    def loaders(self) -> dict[Side, Schedule | None]:
        """For each side that threads load, how they are spread over its tile. None if they cannot be."""
        return {side: self._loader(side) for side in self.sides if not self.is_fetched(side)}

    def _loader(self, side: Side) -> Schedule | None:
        depth, (inner, *outer) = self.parts.depth, side.groups
        threads = _COPIER_THREADS if side.is_plain else self.tiles.loader_threads
        stored = VECTOR_BITS // side.dtype.bits
        if side.is_transposed:
            order, widths = [inner, depth], [stored, 1]
        elif (
            side.is_along_lines
        ):  # Each thread transposes a small square. Eight neighbours then fill a row of the tile.
            order, widths = [depth, inner], [stored, self._per_vector(side)]
        else:
            order, widths = [depth, inner], [max(stored, self._per_vector(side)), 1]
        groups = [*order, *outer]
        tilings = spread_threads(groups, [self.lengths[group] for group in groups], widths + [1] * len(outer), threads)
        if tilings is None:
            return None
        # The terms that are packed into one element share its load.
        summed, packing = tilings[groups.index(depth)], self._packing(side)
        if packing > 1:
            lane = math.gcd(summed.rep * summed.lane, packing)
            tilings[groups.index(depth)] = replace(summed, rep=summed.rep * summed.lane // lane, lane=lane)
        tilings += [Tiling(group) for group in self.parts.batch]
        return Schedule(
            tuple(
                replace(each, step=self.depth_steps)
                if each.axes == depth
                else replace(each, block=self.tilings[each.axes].block)
                for each in tilings
            ),
            prefetch=self.depth_steps > 1 and not side.is_plain,
        )

    def _packing(self, side: Side) -> int:
        """How many neighbouring terms of the sum one element of the side's largest load serves."""
        varies = self.parts.contiguity.broadcast.varies[side.main.value] if side.main else self.parts.depth
        return extent_of(itertools.takewhile(lambda axis: axis not in varies, reversed(self.parts.depth)))

    def _per_vector(self, side: Side) -> int:
        """How many of the side's elements the widest load brings."""
        loaded = VECTOR_BITS // self.parts.section.values[side.main.value].dtype.bits if side.main else 1
        return loaded if side.is_along_lines else min(_LONGEST_PACKED_RUN, loaded * self._packing(side))

    @computed_once
    def has_fetcher(self) -> bool:
        """Whether a team does nothing but ask the copy engine for boxes. Where there is a loader, that asks too."""
        return not self.loaders

    # The whole block

    @computed_once
    def threads(self) -> int:
        loading = sum(loader.threads for loader in self.loaders.values() if loader)
        return self.math_threads + loading + self.schedule.threads + WARPGROUP * self.has_fetcher

    @computed_once
    def launch_registers(self) -> int:
        """For each thread. Each quarter of an SM holds whole warps."""
        return min(248, self.target.registers_per_sm // round_up(self.threads, WARPGROUP) // 8 * 8)

    @computed_once
    def are_results_transposed(self) -> bool:
        """The tile of results is contiguous along whichever side the epilogue's fastest threads follow."""
        return self.schedule.tilings[0].axes in self.sides[0].groups

    def result_address(self, row: Index, column: Index) -> Index:
        return column * self._result_pitch + row if self.are_results_transposed else row * self._result_pitch + column

    @computed_once
    def _result_pitch(self) -> int:
        """With this padding, the elements that a warp writes together are in different banks."""
        if self.are_results_transposed:
            return self.operands[0].lines + VECTOR_BITS // self.parts.result_dtype.bits
        return self.operands[1].lines + 8

    @computed_once
    def result_size(self) -> int:
        return self.operands[self.are_results_transposed].lines * self._result_pitch

    @computed_once
    def stage_bytes(self) -> int:
        return sum(tile.lines * tile.depth * tile.dtype.bits // 8 for tile in self.operands)

    @computed_once
    def result_bytes(self) -> int:
        return self.result_size * self.parts.result_dtype.bits // 8


def spread_threads(
    groups: Sequence[Group], lengths: Sequence[int], widths: Sequence[int], threads: int, most_first: int = 0
) -> list[Tiling] | None:
    """Tilings in which these threads cover a tile, with vectors of up to these widths. The first has the fastest."""
    lanes = [math.gcd(length, width) for length, width in zip(lengths, widths, strict=True)]
    while True:
        tilings, left = list[Tiling](), threads
        for group, length, lane in zip(groups, lengths, lanes, strict=True):
            count = math.gcd(length // lane, left if tilings or not most_first else min(left, most_first))
            tilings.append(Tiling(group, rep=length // lane // count, thread=count, lane=lane))
            left //= count
        if left == 1 or max(lanes) == 1:
            return tilings if left == 1 else None
        lanes[max(number for number, lane in enumerate(lanes) if lane > 1)] //= 2
