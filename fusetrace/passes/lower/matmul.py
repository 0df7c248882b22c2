"""Writes a section with matrix products as kernel IR: teams of warps, each with a loop over the block's tiles.

Loaders fill a ring of operand tiles, one team multiplies them into a ring of result tiles, and the epilogue's team
drains that. So a tile's epilogue runs while the next tile is multiplied. The `barriers` pass adds the waits.
"""

from collections.abc import Sequence
from dataclasses import replace

from fusetrace.ir.addressed import AddressedMatmul, Operand
from fusetrace.ir.analyses import VECTOR_BITS
from fusetrace.ir.dtypes import I32, I64
from fusetrace.ir.index import Guard, Index, Var, constant, of
from fusetrace.ir.kernel.ops import (
    AsyncCopyOp,
    BoxCopyOp,
    KernelOp,
    LoopOp,
    TeamOp,
    TileLoopOp,
    unrolled,
    walk,
    written_array,
)
from fusetrace.ir.kernel.routine import Grid, Names, Routine
from fusetrace.ir.kernel.values import Digit, Level, Ring
from fusetrace.ir.section import Load, Store
from fusetrace.ir.target import Target
from fusetrace.passes.index.matmul import TileWalk, geometry_of
from fusetrace.passes.lower.context import Context, array
from fusetrace.passes.lower.sweeps import Sweeps
from fusetrace.passes.lower.tensor_cores import Multiplier
from fusetrace.passes.matmul.demands import FETCHER_REGISTERS, epilogue_demand, loader_demands, team_registers
from fusetrace.passes.matmul.parts import Group, Side, extent_of


def lower_matmul(addressed: AddressedMatmul, target: Target) -> Routine:
    scheduled, section = addressed.scheduled, addressed.section
    teams = _Teams(addressed, target)
    body, geometry = teams.body(), teams.geometry
    loaded = {load.buffer for _, load in section.of_kind(Load)}
    blocks, size = min(scheduled.schedule.blocks, target.sm_count), teams.size
    return Routine(
        grid=Grid(blocks, geometry.threads, 1, digits=(), size=(size.var, size.value) if size else None),
        inputs=tuple((position, array(buffer)) for position, buffer in enumerate(section.inputs) if buffer in loaded),
        outputs=tuple(map(array, section.outputs)),
        index_type=I64 if any(team.is_wide for team in addressed.teams) else I32,
        body=tuple(body),
        summary=(f"tiles of {' x '.join(str(tile.lines) for tile in geometry.operands)} on tensor cores",),
        registers=scheduled.registers,
        bytes_read=scheduled.contiguity.footprint(Load),
        kind="matmul",
        bytes_written=scheduled.contiguity.footprint(Store),
    )


class _Teams:
    def __init__(self, addressed: AddressedMatmul, target: Target) -> None:
        self._addressed, self._names = addressed, Names()
        self.geometry = geometry = geometry_of(addressed.scheduled, target)
        self._walk, self._groups = TileWalk(geometry), [*geometry.parts.groups, geometry.parts.depth]
        self.size = self._walk.size(self._groups)
        stages, results = Ring("stages", geometry.tiles.stages), Ring("results", geometry.tiles.results)
        self._tiles = {
            each.buffer: replace(array(each.buffer), ring=stages, tile=each.tile) for each in addressed.operands
        }
        self._tiles[addressed.results] = replace(array(addressed.results), ring=results)

    def body(self) -> list[KernelOp]:
        geometry, addressed = self.geometry, self._addressed
        demands = [*loader_demands(geometry), (geometry.schedule.threads, epilogue_demand(geometry))]
        registers = team_registers(geometry, demands)
        assert registers is not None, "the schedule is legal"
        teams = [replace(self._multiplying(), registers=registers[0])]
        loading = [operand for operand in addressed.operands if operand.loader]
        others = [*(self._loading(each, asks_for_boxes=each is loading[0]) for each in loading), self._finishing()]
        teams += [replace(team, registers=count) for team, count in zip(others, registers[1], strict=True)]
        if geometry.has_fetcher:
            fetching = self._in_tiles(self._in_steps(self._boxes()))
            teams.append(replace(_team("fetcher", 1, (), fetching), registers=FETCHER_REGISTERS * bool(registers[0])))
        placed: list[KernelOp] = []
        first = 0
        for team in teams:
            placed.append(replace(team, first=first))
            first += team.digit.var.extent
        return placed

    # The loops that all teams share

    def _has_trip(self, group: Group) -> tuple[Guard, ...]:
        start = self._walk.start(group)
        if self.size and self._groups[self.size.tiling] == group:
            return (self.size.exceeds(start),)
        return (Guard(start, 0, extent_of(group)),)

    def _serial(self, group: Group, body: Sequence[KernelOp]) -> list[KernelOp]:
        if (trip := self._walk.trip(group)).extent == 1:
            return list(body)
        return [LoopOp(digit=Digit(trip, Level.STEP), guards=self._has_trip(group), body=tuple(body), slot_trips=1)]

    def _in_steps(self, body: Sequence[KernelOp]) -> list[KernelOp]:
        return self._serial(self.geometry.parts.depth, body)

    def _in_tiles(self, body: Sequence[KernelOp]) -> list[KernelOp]:
        for group in self.geometry.parts.groups:
            body = self._serial(group, body)
        return self._persistent(body)

    def _persistent(self, body: Sequence[KernelOp]) -> list[KernelOp]:
        geometry, (rows, columns) = self.geometry, self.geometry.sides
        long_row, long_column = (
            max(side.groups, key=lambda group: geometry.tilings[group].block) for side in (rows, columns)
        )
        others = [group for group in reversed(geometry.parts.groups) if group not in (long_row, long_column)]
        counts = [
            (Digit(self._walk.block(group), Level.BLOCK), self._count(group))
            for group in (*others, long_row, long_column)
        ]
        is_banded = all(digit.var.extent > 1 for digit, _ in counts[-2:])
        loop = TileLoopOp(
            digit=Digit(Var("turn", geometry.schedule.blocks), Level.STEP),
            counts=tuple((digit, count) for digit, count in counts if digit.var.extent > 1),
            band=geometry.tiles.band if is_banded else 1,
            body=tuple(body),
            slot_trips=1,
        )
        return [loop]

    def _count(self, group: Group) -> Index:
        geometry, size = self.geometry, self.size
        if size is None or self._groups[size.tiling] != group or geometry.span(group) > 1:
            return constant(geometry.tilings[group].block)
        return (of(size.var) * size.unit + (geometry.lengths[group] - 1)) // geometry.lengths[group]

    # The teams

    def _multiplying(self) -> TeamOp:
        geometry, multiplier = self.geometry, Multiplier(self.geometry, self._names)
        depth, (left, right, results) = geometry.parts.depth, self._tiles.values()
        step = Digit(self._walk.trip(depth), Level.STEP)
        tile = multiplier.tile((left, right), results, step, self._has_trip(depth) * (step.var.extent > 1))
        return _team("multiplier", geometry.math_threads, multiplier.threads, self._in_tiles(tile))

    def _boxes(self, *guards: Guard) -> list[KernelOp]:
        inputs = self._addressed.section.inputs
        return [
            BoxCopyOp(
                operands=(self._tiles[operand.buffer], array(inputs[box.tensor_map.buffer])),
                tensor_map=box.tensor_map,
                coordinates=box.coordinates,
                index=box.address,
                guards=(*guards, *self._is_missing(side)),
            )
            for side, operand in zip(self.geometry.sides, self._addressed.operands, strict=True)
            for box in operand.boxes
        ]

    def _is_missing(self, side: Side) -> tuple[Guard, ...]:
        """Whether the stage does not hold that side's tile yet."""
        geometry = self.geometry
        if not geometry.stationary or geometry.stationary[0] != side:
            return ()
        return (Guard(of(self._walk.trip(geometry.stationary[1])), 0, geometry.tiles.stages // geometry.depth_steps),)

    def _loading(self, operand: Operand, *, asks_for_boxes: bool) -> TeamOp:
        assert operand.loader is not None
        context = Context(operand.loader, self._names, self._tiles)
        if copies := [] if self.geometry.is_hopper else _async_copies(context):
            body = self._in_steps(copies)
        else:
            boxes = self._boxes(Guard(of(context.grid.thread.var), 0, 1)) * asks_for_boxes
            body = _before_stores(Sweeps(context, 0).body(), boxes)
        return _team(f"{operand.buffer.name} loader", context.grid.threads, context.grid.digits, self._in_tiles(body))

    def _finishing(self) -> TeamOp:
        geometry, context = self.geometry, Context(self._addressed.epilogue, self._names, self._tiles)
        crossing = [geometry.steps_per_tile(group) for group in geometry.parts.groups if geometry.span(group) > 1]
        body = [
            replace(op, slot_trips=crossing[0]) if crossing and isinstance(op, LoopOp) else op
            for op in Sweeps(context, 0).body()
        ]
        return _team("epilogue", context.grid.threads, context.grid.digits, self._persistent(body))


def _team(name: str, threads: int, digits: Sequence[Digit], body: Sequence[KernelOp]) -> TeamOp:
    own = tuple(digit for digit in digits if digit.level is Level.THREAD)
    return TeamOp(name=name, first=0, digit=Digit(Var("thread", threads), Level.THREAD), digits=own, body=tuple(body))


def _before_stores(body: Sequence[KernelOp], added: Sequence[KernelOp]) -> list[KernelOp]:
    """A loader's body, with more ops in each step. They come before its first store, but after its loads."""
    first = next(number for number, op in enumerate(body) if any(map(written_array, walk([op]))))
    if isinstance(loop := body[first], LoopOp):
        return [
            *body[:first],
            replace(loop, body=tuple(_before_stores(loop.body, added)), slot_trips=1),
            *body[first + 1 :],
        ]
    return [*body[:first], *added, *body[first:]]


def _async_copies(context: Context) -> list[KernelOp]:
    """If the loader only moves whole vectors, the copies that do so without its registers. Otherwise none."""
    addressed = context.addressed
    values, vectors = addressed.section.values, {each.members[0][0]: each for each in addressed.vectors}
    copies: list[KernelOp] = []
    for store_id, store in addressed.section.of_kind(Store):
        source, target = vectors.get(store.operands[0]), vectors.get(store_id)
        whole = ((0, VECTOR_BITS // store.dtype.bits),)
        if not (source and target and source.is_exact and source.chunks == target.chunks == whole):
            return []
        if values[store.operands[0]].operands or source.members[0][1] != target.members[0][1]:
            return []
        outer = [var for var in context.in_thread(store_id) if var not in target.elements]
        operands = context.array(target.buffer), context.array(source.buffer)
        copy = AsyncCopyOp(operands=operands, index=source.base, guards=source.guards, address=target.base)
        copies += unrolled(context.digits_of(outer), [copy])
    return copies
