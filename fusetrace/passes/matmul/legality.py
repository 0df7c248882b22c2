"""What makes a matrix product's schedule legal."""

import math
from collections.abc import Iterator

from fusetrace.ir.index import ceil_div
from fusetrace.ir.program import Rejected
from fusetrace.ir.schedule import PIECES
from fusetrace.ir.section import FoldValue, Store
from fusetrace.ir.target import MOST_BLOCKS
from fusetrace.ir.tensor_cores import LONGEST_BOX, SWIZZLE_ROWS, WARPGROUP
from fusetrace.passes.matmul.demands import epilogue_demand, fixed_bytes, loader_demands, team_registers
from fusetrace.passes.matmul.geometry import WARP_ROWS, Geometry
from fusetrace.passes.matmul.parts import Group, Parts, extent_of
from fusetrace.passes.schedule.legality import check_schedule

MOST_SLOTS = 8


def check_matmul(geometry: Geometry, *, may_split: bool = False) -> Rejected | None:
    """The first rule that the schedule breaks. With `may_split`, the epilogue's reductions may be left in parts."""
    rules = (_form(geometry), _epilogue(geometry, may_split), tile_problems(geometry), _room(geometry))
    return next((Rejected(reason) for broken in rules for reason in broken), None)


def _form(geometry: Geometry) -> Iterator[str]:
    parts, schedule, tiles = geometry.parts, geometry.schedule, geometry.schedule.tiles
    if tiles is None:
        yield "a section with matrix products needs `tiles`"
        return
    if not (isinstance(tiles.extents, tuple) and isinstance(tiles.warps, tuple) and isinstance(tiles.is_swapped, bool)):
        yield "the `extents` and `warps` of its `tiles` must be tuples, and `is_swapped` True or False"
    groups = [tiling.axes for tiling in schedule.tilings]
    if groups[-1:] != [parts.depth] or sorted(groups[:-1]) != sorted(parts.groups) or len(tiles.extents) != len(groups):
        yield "it must keep its tilings' axes, the summed ones last, and a tile's extent for each"
    counts = (
        *(getattr(tiling, piece) for tiling in schedule.tilings for piece in PIECES),
        *tiles.extents,
        *tiles.warps,
        tiles.stages,
        tiles.results,
        tiles.loader_threads,
        tiles.band,
    )
    if len(tiles.warps) != 2 or not all(type(count) is int and count > 0 for count in counts):
        yield "its pieces and the numbers of its `tiles` must be integers of at least 1"
    if (
        schedule.kept
        or schedule.staged
        or schedule.align_to is not None
        or schedule.keep_in_shared
        or schedule.cluster > 1
    ):
        yield "an epilogue keeps, stages and shifts nothing, and has no cluster"


def _epilogue(geometry: Geometry, may_split: bool) -> Iterator[str]:
    parts, schedule, section = geometry.parts, geometry.epilogue, geometry.parts.epilogue.section
    if rejected := check_schedule(section, schedule, geometry.target, may_split=may_split):
        yield rejected.reason
    if schedule.threads % WARPGROUP or sum(tiling.step > 1 for tiling in schedule.tilings) > 1:
        yield f"an epilogue has a multiple of {WARPGROUP} threads, and at most one serial loop"
    for tiling in schedule.tilings:
        length = geometry.lengths[tiling.axes]
        if length % tiling.tile or (tiling.axes in parts.batch and length > 1):
            yield f"the threads do not divide the tile along {tiling}"
        steps, span = geometry.steps_per_tile(tiling.axes), geometry.span(tiling.axes)
        if tiling.step % steps or (steps * tiling.tile < length and tiling.block > 1):
            yield f"the steps do not fill the tiles along {tiling}"
        if (tiling.block - 1) * length >= tiling.extent:
            yield f"some blocks have nothing to do along {tiling}"
        if span > 1 and _sweeps_along(parts, tiling.axes) > 1:
            yield "a tile would be needed again after a reduction"
    depth, splits = geometry.schedule.tilings[-1], parts.part.extent if parts.part else 1
    steps = ceil_div(depth.extent, geometry.tiles.extents[-1])
    wanted = ceil_div(steps, splits), geometry.tiles.extents[-1], 1, 1
    if (depth.step, depth.tile, depth.thread, depth.block) != wanted:
        yield "the summed tiling must take one tile in each step, until the sum is done"
    if splits > steps:
        yield "the sum has fewer steps than parts"
    if schedule.blocks > MOST_BLOCKS // 2 or max(map(extent_of, geometry.lengths)) > MOST_BLOCKS // 2:
        yield "it has too many tiles"


def _sweeps_along(parts: Parts, group: Group) -> int:
    """How often the epilogue runs its serial loop along this group. A fold that ends outside it ends a sweep."""
    section, varies = parts.epilogue.section, parts.epilogue.broadcast.varies
    outside = {each for each, _ in section.of_kind(FoldValue) if group[0] not in varies[each]}
    depths = section.fold_depths(outside.__contains__)
    sinks = ((each, value) for each, value in enumerate(section.values) if isinstance(value, Store | FoldValue))
    return len({depths[each] for each, value in sinks if group[0] in (*value.axes, *varies[each])})


def tile_problems(geometry: Geometry) -> Iterator[str]:
    """The rules that do not concern the epilogue."""
    tiles, (rows, columns) = geometry.tiles, geometry.operands
    unit = SWIZZLE_ROWS if geometry.is_hopper else WARP_ROWS
    if (
        rows.lines % (WARP_ROWS * tiles.warps[0])
        or columns.lines % (unit * tiles.warps[1])
        or math.prod(tiles.warps) % 4
    ):
        yield "the warps do not divide the tile"
    if geometry.is_hopper and (tiles.warps[1] > 1 or tiles.loader_threads % WARPGROUP):
        yield "on Hopper, warps come in whole warpgroups, each across the whole tile"
    for side, tile in zip(geometry.sides, geometry.operands, strict=True):
        inner = geometry.lengths[side.groups[0]]
        unit = tile.row_length if tile.is_transposed else SWIZZLE_ROWS
        if tile.depth % tile.row_length or tile.lines % unit or (geometry.is_fetched(side) and inner % unit):
            yield "an operand's tile is not whole rows of 128 bytes"
        if geometry.is_fetched(side) and (tile.depth if tile.is_transposed else inner) > LONGEST_BOX:
            yield "an operand's tile is too long for the copy engine"
    if None in geometry.loaders.values() or tiles.loader_threads % 32:
        yield "the loading threads do not divide their tile"
    if not (2 <= tiles.stages <= MOST_SLOTS and tiles.results <= MOST_SLOTS):
        yield f"there must be 2 to {MOST_SLOTS} stages"


def _room(geometry: Geometry) -> Iterator[str]:
    target, epilogue = geometry.target, epilogue_demand(geometry)
    loaders = loader_demands(geometry)
    if geometry.threads > target.threads_per_block:
        yield f"a block has {geometry.threads} threads; {target.threads_per_block} fit"
    if team_registers(geometry, [*loaders, (geometry.schedule.threads, epilogue)]) is None:
        yield "its teams need too many registers"
    if geometry.is_hopper and not geometry.wgmma_columns:
        yield "its threads have too few registers for a wgmma"
    needed = geometry.tiles.stages * geometry.stage_bytes + fixed_bytes(geometry, epilogue)
    if needed > target.shared_bytes_per_block:
        yield f"a block needs {needed} bytes of shared memory; {target.shared_bytes_per_block} fit"
