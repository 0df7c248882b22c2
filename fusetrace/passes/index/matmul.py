"""The addresses of a section with matrix products: where each team is in its tile, and where that tile is."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fusetrace.ir.addressed import Addressed, AddressedChain, AddressedMatmul, BoxCopy, Operand
from fusetrace.ir.analyses import VECTOR_BITS, Contiguity
from fusetrace.ir.chain import ChainSection
from fusetrace.ir.dtypes import BOOL, F32
from fusetrace.ir.index import Index, Var, constant, flatten, of
from fusetrace.ir.loops import RunTimeSize, TileLoops, number_of
from fusetrace.ir.program import Rejected
from fusetrace.ir.schedule import Piece, Schedule, Scheduled
from fusetrace.ir.section import Buffer, Inside, Literal, Load, MapValue, Store, Value
from fusetrace.ir.target import Target
from fusetrace.ir.tensor_cores import OperandTile, TensorMap
from fusetrace.passes.index.chain import index_chain
from fusetrace.passes.index.derive import address, derive_indices
from fusetrace.passes.matmul.geometry import Geometry
from fusetrace.passes.matmul.parts import Group, Side, analysed, extent_of, only, position_in, stride_along, take_apart
from fusetrace.passes.schedule.leading import growing_buffers

_LOCAL: tuple[Piece, ...] = ("rep", "thread", "lane")
_THREAD_OUTERMOST: tuple[Piece, ...] = ("thread", "rep", "lane")
_LONGEST_VECTOR = 16


def index_section(scheduled: Scheduled, target: Target) -> Addressed | AddressedMatmul | AddressedChain:
    """The `index` pass, for one segment."""
    if isinstance(scheduled.section, ChainSection):
        return index_chain(scheduled, target)
    if scheduled.schedule.tiles is None:
        return derive_indices(scheduled)
    walk = TileWalk(geometry_of(scheduled, target))
    geometry = walk.geometry
    rows, columns = (
        _operand(walk, side, tile, name)
        for side, tile, name in zip(geometry.sides, geometry.operands, ("left", "right"), strict=True)
    )
    results = Buffer("products", geometry.parts.result_dtype, geometry.result_size, is_tile=True)
    return AddressedMatmul(scheduled, (rows, columns), results, _epilogue(walk, results))


def geometry_of(scheduled: Scheduled, target: Target) -> Geometry:
    parts = take_apart(scheduled.contiguity, target)
    assert not isinstance(parts, Rejected), "a section that has tiles has been taken apart before"
    return Geometry(parts, scheduled.schedule, target)


class TileWalk:
    """The variables that say which tile a block is at, and the positions at which that starts."""

    def __init__(self, geometry: Geometry) -> None:
        self.geometry, parts = geometry, geometry.parts
        kinds = zip("mnb", (*(side.groups for side in geometry.sides), parts.batch), strict=True)
        self.names = {group: f"{kind}{number or ''}" for kind, groups in kinds for number, group in enumerate(groups)}
        self.names[parts.depth] = "k"

    def block(self, group: Group) -> Var:
        return Var(f"{self.names[group]}_block", self.geometry.tilings[group].block)

    def trip(self, group: Group) -> Var:
        """Counts the tiles that a block does in a row, or the steps of the sum."""
        if group == self.geometry.parts.depth:
            return Var("k_step", self.geometry.depth_steps)
        return Var(f"{self.names[group]}_tile", self.geometry.span(group))

    def start(self, group: Group, trip: Index | None = None) -> Index:
        """The blocks that share a group take its tiles in turns, and so do the parts of a sum."""
        part = self.geometry.parts.part
        sharing = self.block((part,) if part and group == self.geometry.parts.depth else group)
        trip = of(self.trip(group)) if trip is None else trip
        return (trip * sharing.extent + of(sharing)) * self.geometry.lengths[group]

    def size(self, groups: Sequence[Group]) -> RunTimeSize | None:
        """For a team whose tilings have these groups."""
        parts, leading = self.geometry.parts, self.geometry.parts.leading
        if leading is None or leading not in groups:
            return None
        extent, inner = extent_of(leading), extent_of(leading[1:])
        unit = inner if leading != parts.depth else math.gcd(extent, math.lcm(inner, _LONGEST_VECTOR))
        buffers = growing_buffers(parts.section, leading[0])
        return RunTimeSize(groups.index(leading), unit, extent // unit, buffers, is_ragged=True)

    def loops(self, schedule: Schedule, tiles: Sequence[Group]) -> tuple[TileLoops, dict[Group, Index]]:
        """A team's loops, and its position in the tile along each group. Its steps count the `tiles` of some."""
        groups = [tiling.axes for tiling in schedule.tilings]
        loops = TileLoops(
            schedule, (), self.size(groups), names=tuple(map(self.names.__getitem__, groups)), step_starts=()
        )
        local, starts = {}, []
        for number, (group, tiling) in enumerate(zip(groups, schedule.tilings, strict=True)):
            step = loops.var(number, "step")
            steps = max(1, min(tiling.step, self.geometry.lengths[group] // tiling.tile))
            # A thread's terms of the sum are neighbours, so that they can share a packed word or a scale.
            pieces = _THREAD_OUTERMOST if group == self.geometry.parts.depth else _LOCAL
            local[group] = of(step) % steps * tiling.tile + number_of([loops.var(number, piece) for piece in pieces])
            starts.append((step, number, self.start(group, of(step) // steps if group in tiles else None)))
        positions = tuple(start + local[group] for (*_, start), group in zip(starts, groups, strict=True))
        return replace(loops, positions=positions, step_starts=tuple(starts)), local

    def line(self, side: Side, number: int, local: Mapping[Group, Index]) -> Index:
        """In the tile, of the side's value with this number."""
        groups = side.groups[::-1]
        within = flatten([local[group] for group in groups], [self.geometry.lengths[group] for group in groups])
        return within + number * self.geometry.lines_of_one(side)


def _epilogue(walk: TileWalk, results: Buffer) -> Addressed:
    geometry, parts = walk.geometry, walk.geometry.parts
    loops, local = walk.loops(geometry.epilogue, parts.groups)
    in_tiles = {}
    for number, value_id in enumerate(parts.results):
        row, column = (walk.line(side, number * (side is parts.sides[1]), local) for side in geometry.sides)
        in_tiles[value_id] = results, geometry.result_address(row, column)
    return address(_as_scheduled(parts.epilogue, geometry.epilogue), loops, in_tiles)


def _as_scheduled(contiguity: Contiguity, schedule: Schedule) -> Scheduled:
    """A team has no estimates of its own."""
    return Scheduled(contiguity, schedule, microseconds=0.0, registers=0)


def _operand(walk: TileWalk, side: Side, tile: OperandTile, name: str) -> Operand:
    buffer = Buffer(name, tile.dtype, tile.lines * tile.depth, is_tile=True)
    if schedule := walk.geometry.loaders.get(side):
        return Operand(buffer, tile, loader=_loader(walk, side, tile, buffer, schedule))
    boxes = (box for number in range(len(side.values)) for box in _boxes(walk, side, tile, number))
    return Operand(buffer, tile, boxes=tuple(boxes))


def _boxes(walk: TileWalk, side: Side, tile: OperandTile, number: int) -> list[BoxCopy]:
    geometry, parts = walk.geometry, walk.geometry.parts
    load = parts.section.values[side.values[number]]
    assert isinstance(load, Load)
    inner, *outer = side.groups
    groups = [*((inner, parts.depth) if tile.is_transposed else (parts.depth, inner)), *outer]
    groups += [group for group in parts.batch if group[0] in load.variables]
    box = tile.row_length, geometry.lengths[groups[1]]
    tensor_map = TensorMap(
        parts.section.inputs.index(load.buffer),
        load.dtype,
        load.index.constant,
        tuple(map(extent_of, groups)),
        tuple(stride_along(load.index, group) or 0 for group in groups),
        box,
    )
    steps = (*box, *[1] * (len(groups) - len(box)))
    copies = []
    for corner in itertools.product(
        *(range(0, geometry.lengths[each], step) for each, step in zip(groups, steps, strict=True))
    ):
        local = dict(zip(groups, map(constant, corner), strict=True))
        coordinates = tuple(walk.start(group) + local[group] for group in groups)
        place = tile.address(walk.line(side, number, local), local[parts.depth])
        copies.append(BoxCopy(side.values[number], tensor_map, coordinates, place))
    return copies


def _loader(walk: TileWalk, side: Side, tile: OperandTile, buffer: Buffer, schedule: Schedule) -> Addressed:
    """A section that computes the side's values, in the type that tensor cores take, and stores them in the tile."""
    geometry, parts = walk.geometry, walk.geometry.parts
    groups = [tiling.axes for tiling in schedule.tilings]
    loops, local = walk.loops(schedule, [parts.depth])
    axes = tuple(axis for group in groups for axis in group)
    values = only(parts.section, side.needed)

    def add(value: Value) -> int:
        values.append(value)
        return len(values) - 1

    # Terms past the end of the sum must be zero. A load gives that only where whole vectors are missing.
    loads_zeros = side.is_plain and (side.is_transposed or extent_of(parts.depth) * side.dtype.bits % VECTOR_BITS == 0)
    exists = () if loads_zeros else loops.inside(groups.index(parts.depth))
    in_tiles = {}
    for number, value_id in enumerate(side.values):
        if values[value_id].dtype != side.dtype:
            value_id = add(MapValue(dtype=side.dtype, operands=(value_id,), op="convert"))
        if side.dtype == F32 and geometry.is_hopper:  # `mma.sync`s round their own operands, and `wgmma`s do not.
            value_id = add(MapValue(dtype=F32, operands=(value_id,), op="round_to_tf32"))
        if exists:
            choices = add(Inside(dtype=BOOL, guards=exists)), value_id, add(Literal(dtype=side.dtype, bits=0))
            value_id = add(MapValue(dtype=side.dtype, operands=choices, op="select"))
        store = add(Store(dtype=side.dtype, operands=(value_id,), buffer=buffer, index=position_in(axes), axes=axes))
        in_tiles[store] = buffer, tile.address(walk.line(side, number, local), local[parts.depth])
    section = replace(parts.section, axes=axes, outputs=(buffer,), values=tuple(values))
    return address(_as_scheduled(analysed(section), schedule), loops, in_tiles)
