"""The schedules that are worth costing for a section with matrix products."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusetrace.ir.analyses import VECTOR_BITS
from fusetrace.ir.index import ceil_div
from fusetrace.ir.schedule import Schedule, Tiles, Tiling
from fusetrace.ir.section import FoldValue, Load, ReduceValue, Store
from fusetrace.ir.target import MIB, Target, has_wgmma
from fusetrace.ir.tensor_cores import ROW_BYTES, SWIZZLE_ROWS, WARPGROUP, WARPGROUP_ROWS
from fusetrace.passes.matmul.geometry import Geometry, spread_threads
from fusetrace.passes.matmul.legality import tile_problems
from fusetrace.passes.matmul.parts import Group, Parts, Side, alignment_along, extent_of

_WGMMA_SHAPES = (
    *((128, columns, (8, 1)) for columns in (256, 192, 128, 96, 64)),
    *((256, columns, (8, 1)) for columns in (128, 64)),
    *((64, columns, (4, 1)) for columns in (256, 128, 64, 32, 16, 8)),
    *((rows, columns, (4, 1)) for rows in (128, 256) for columns in (32, 16, 8)),
)
_MMA_SHAPES = (
    (128, 128, (2, 4)), (128, 64, (2, 2)), (64, 128, (1, 4)), (64, 64, (2, 2)), (32, 256, (1, 8)),
    *((rows, columns, (4, 1)) for rows in (128, 64) for columns in (32, 16)),
)  # fmt: skip
"""Each is rows, columns and warps."""
_ELEMENTS_PER_STEP = (32, 16, 8)
"""For each thread of an epilogue."""
_SQUARE = 4
_WIDEST_BAND, _BAND_BYTES = 16, 12 * MIB


def outlines(parts: Parts, target: Target) -> Iterator[Geometry]:
    """The shapes of tiles. Their schedules have one thread for the epilogue, and the fewest stages."""
    is_computed = not all(side.is_plain for side in parts.sides)
    row_length = 8 * ROW_BYTES // parts.sides[0].dtype.bits
    depths = [
        row_length * slabs
        for slabs in (1, 2, 4)
        if slabs == 1 or (is_computed and row_length * slabs <= extent_of(parts.depth))
    ]
    for is_swapped, (rows, columns, warps) in itertools.product(
        (False, True), _WGMMA_SHAPES if has_wgmma(target) else _MMA_SHAPES
    ):
        sides = parts.sides[::-1] if is_swapped else parts.sides
        if not (_is_worth(sides[0], rows, WARPGROUP_ROWS) and _is_worth(sides[1], columns, 16)):
            continue
        lengths = _cut(sides[0], rows) | _cut(sides[1], columns) | dict.fromkeys(parts.batch, 1)
        if 0 in lengths.values():
            continue
        tilings = [Tiling(group, block=ceil_div(extent_of(group), lengths[group])) for group in parts.groups]
        for depth, threads in itertools.product(depths, (128, 256, 512) if is_computed else (128,)):
            steps = ceil_div(extent_of(parts.depth), depth)
            summed = Tiling(parts.depth, step=ceil_div(steps, parts.part.extent if parts.part else 1), lane=depth)
            extents = (*(lengths[group] for group in parts.groups), depth)
            tiles = Tiles(extents, is_swapped, warps, 2, 1, threads, _band(sides, rows, parts, target))
            geometry = Geometry(parts, Schedule((*tilings, summed), tiles=tiles), target)
            if next(tile_problems(geometry), None) is None:
                yield geometry


def _is_worth(side: Side, lines: int, fewest: int) -> bool:
    """Whether a tile of half the length would not cover the side too."""
    fewest = max(fewest, WARPGROUP_ROWS * len(side.values) * side.is_transposed)
    needed = len(side.values) * math.prod(1 << (extent_of(group) - 1).bit_length() for group in side.groups)
    return lines <= max(fewest, needed) and (lines >= WARPGROUP_ROWS or needed <= 2 * lines)


def _cut(side: Side, lines: int) -> dict[Group, int]:
    """The tile's length along each of the side's groups. It spans the inner ones if it can."""
    left, lengths = lines // len(side.values) * (lines % len(side.values) == 0), {}
    unit = WARPGROUP_ROWS if side.is_transposed and side.is_plain else SWIZZLE_ROWS
    for group in side.groups[:-1]:
        spanning = (length for length in range(unit, left, unit) if length >= extent_of(group) and left % length == 0)
        lengths[group] = next(spanning, left)
        left, unit = left // max(lengths[group], 1), 1
    return lengths | {side.groups[-1]: left}


def _band(sides: Sequence[Side], rows: int, parts: Parts, target: Target) -> int:
    """Where all of the columns' operand stays in L2, the tiles are best taken row by row."""
    line_bytes = extent_of(parts.depth) * sides[1].dtype.bits // 8
    if line_bytes * len(sides[1].values) * math.prod(map(extent_of, sides[1].groups)) <= target.l2_bytes / 3:
        return 1
    return min(_WIDEST_BAND, max(_WIDEST_BAND // 2, _BAND_BYTES // (rows * line_bytes)))


def with_epilogues(outline: Geometry) -> Iterator[Schedule]:
    """The outline with each way to spread an epilogue's threads over its tile."""
    parts, lengths = outline.parts, outline.lengths
    order, widths = _order(outline)
    section = parts.epilogue.section
    crossing = [group for group in order if group[0] in section.persistent_axes and outline.tilings[group].block > 1]
    slow = [group for side in parts.sides if order[0] not in side.groups for group in side.groups]
    serials = crossing or [max(slow, key=lengths.__getitem__)]
    if not crossing and any(order[0][0] in section.values[each].axes for each in section.terminal_reductions):  # type: ignore[attr-defined]
        serials.append(order[0])
    has_row_folds = any(order[0][0] in fold.axes for _, fold in section.of_kind(FoldValue))
    found: dict[Schedule, None] = {}
    for serial, threads in itertools.product(serials if len(crossing) < 2 else (), (WARPGROUP, 2 * WARPGROUP)):
        for most_first in (2, 4) if serial == order[0] else (32, 8) if has_row_folds or len(widths) > 1 else (32,):
            groups = [group for group in order if group != serial or group == order[0]] + [serial] * (
                serial != order[0]
            )
            lanes = [widths.get(group, 1) for group in groups]
            tilings = spread_threads(groups, [lengths[group] for group in groups], lanes, threads, most_first)
            for elements, blocks in itertools.product(
                _ELEMENTS_PER_STEP, _block_counts(outline, serial, bool(crossing))
            ):
                found |= {_stepping(outline, tilings, serial, elements, blocks): None} if tilings else {}
    return iter(found)


def _order(outline: Geometry) -> tuple[list[Group], dict[Group, int]]:
    """The groups from that of the fastest threads, which follow the largest access; and the widths of their vectors.

    A second group has vectors if another access lies across those threads. Each then transposes a small square.
    """
    parts, (rows, columns), epilogue = outline.parts, outline.sides, outline.parts.epilogue
    spanning = [
        pattern
        for pattern in epilogue.patterns
        if not epilogue.access(pattern).buffer.is_tile
        and all(
            any(group[0] in epilogue.broadcast.varies[pattern.value] for group in side.groups) for side in parts.sides
        )
    ]
    largest = max(spanning, key=lambda each: (each.footprint, isinstance(epilogue.access(each), Store)), default=None)
    order = [*columns.groups, *rows.groups]
    fastest = next((group for group in order if largest and largest.fastest in group), order[0])
    order.sort(key=lambda group: (group != fastest, (group in rows.groups) != (fastest in rows.groups)))
    width = VECTOR_BITS // parts.result_dtype.bits
    if largest and largest.fastest in fastest:
        access = epilogue.access(largest)
        vector, alignment = VECTOR_BITS // access.dtype.bits, alignment_along(access, fastest)
        width = min(8, max(width, vector) if alignment == vector else alignment)
    widths = {fastest: width}
    for pattern, group in itertools.product(spanning, order[1:]):
        if pattern.fastest in group and pattern.step == 1 and len(widths) == 1:
            widths = {fastest: min(width, _SQUARE), group: min(8, alignment_along(epilogue.access(pattern), group))}
    return [*order, *parts.batch], widths


def _block_counts(outline: Geometry, serial: Group, is_crossed: bool) -> list[int]:
    """Along the serial loop's group. A reduction along it has fewer partial results if a block does several tiles."""
    tiles, section = outline.tilings[serial].block, outline.parts.epilogue.section
    if is_crossed or not any(serial[0] in fold.axes for _, fold in section.of_kind(ReduceValue)):
        return [1 if is_crossed else tiles]
    one_wave = outline.target.sm_count // (outline.epilogue.blocks // tiles)
    return sorted({1, min(tiles, max(1, one_wave)), tiles})


def _stepping(outline: Geometry, tilings: Sequence[Tiling], serial: Group, elements: int, blocks: int) -> Schedule:
    """With as many of the serial group's `rep`s turned into steps as leave a thread so many elements at a time."""
    epilogue, tiles = outline.parts.epilogue, outline.tilings[serial].block
    held = len(outline.parts.results) * math.prod(
        each.lane * (1 if each.axes == serial else each.rep) for each in tilings
    )

    def finished(tiling: Tiling) -> Tiling:
        if tiling.axes != serial:
            return replace(tiling, block=outline.tilings[tiling.axes].block)
        rep = math.gcd(tiling.rep, 1 << max(1, elements // held).bit_length() - 1)
        steps = min(tiling.rep // rep, ceil_div(tiling.extent, tiling.tile // tiling.rep * rep))
        return replace(tiling, rep=rep, step=steps * ceil_div(tiles, blocks), block=blocks)

    own = tuple(map(finished, tilings))
    streams = any(
        not load.buffer.is_tile and not load.operands and not load.variables.isdisjoint(serial)
        for _, load in epilogue.section.of_kind(Load)
    )
    extents = (*(outline.lengths[tiling.axes] for tiling in own), outline.tiles.extents[-1])
    return Schedule(
        (*own, outline.schedule.tilings[-1]),
        prefetch=streams and any(tiling.step > 1 for tiling in own),
        tiles=replace(outline.tiles, extents=extents),
    )
