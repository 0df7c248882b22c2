"""How long a chain's kernel takes, and so which tile it gets."""

import math
from collections.abc import Callable, Iterator

from fusetrace.ir.analyses import Contiguity
from fusetrace.ir.chain import ChainSection
from fusetrace.ir.index import ceil_div, round_up
from fusetrace.ir.program import Rejected
from fusetrace.ir.schedule import Schedule, Scheduled, Tiles, Tiling
from fusetrace.ir.section import Load, MapValue, Store
from fusetrace.ir.target import Target
from fusetrace.ir.tensor_cores import LONGEST_BOX, WARPGROUP_ROWS
from fusetrace.passes.broadcast import analyse_broadcast
from fusetrace.passes.chains.geometry import WARP_ROWS, Geometry
from fusetrace.passes.chains.parts import Parts
from fusetrace.passes.contiguity import analyse_contiguity
from fusetrace.passes.matmul.cost import peak_rate
from fusetrace.passes.recomputation import instructions

_SPECIAL_OPS = {
    "shifted_exp2": 1,
    "fast_exp": 1,
    "exp": 1,
    "fast_tanh": 1,
    "fast_logistic": 2,
    "logistic": 2,
    "tanh": 2,
}
"""How often each uses the special function unit, which takes 8 cycles for a warp."""
_SPECIAL_CYCLES = 8
_NARROWEST_AT_PEAK = 64
"""With fewer columns, a product of two tiles waits for shared memory."""
_COLUMNS = (16, 32, 48, 64, 96, 128)
_SPLITS = (2, 4, 8, 16, 32, 64)


Preference = Callable[[Geometry], bool]
"""Which geometries to choose among, if any of those fits. It serves tests and measurements."""


def best_geometry(section: ChainSection, target: Target, prefers: Preference) -> tuple[Geometry, float] | None:
    """The fastest that fits, with its time in microseconds."""
    parts, contiguity = Parts(section), analyse_contiguity(analyse_broadcast(section))
    timed = ((geometry, chain_time(geometry, contiguity)) for geometry in candidates(parts, target) if geometry.fits)
    return min(timed, key=lambda pair: (not prefers(pair[0]), pair[1]), default=None)


def candidates(parts: Parts, target: Target) -> Iterator[Geometry]:
    rows, columns = parts.section.rows.extent, parts.section.columns.extent
    evenly = {round_up(ceil_div(columns, ceil_div(columns, most)), WARP_ROWS) for most in (128, LONGEST_BOX)}
    widths = {each for each in _COLUMNS if each < columns} | {each for each in evenly if each <= 128 or each >= columns}
    for height in range(WARPGROUP_ROWS, min(3 * WARPGROUP_ROWS, round_up(rows, WARPGROUP_ROWS)) + 1, WARPGROUP_ROWS):
        for width in sorted(widths):
            yield (whole := Geometry(parts, target, (height, width), 1))
            if parts.section.sums_columns and whole.tile_count < 4 * target.sm_count:
                splits = sorted({*_SPLITS, max(2, target.sm_count // whole.tile_count)})
                yield from (Geometry(parts, target, (height, width), n) for n in splits if 2 * n <= whole.column_tiles)


def chain_time(geometry: Geometry, contiguity: Contiguity) -> float:
    """In microseconds, with that of any kernel that combines its parts."""
    target, section, costs = geometry.target, geometry.section, geometry.target.costs.chain
    across = geometry.column_tiles if section.sums_columns else 1
    longest = math.prod(axis.extent for axis in geometry.outer_axes) * across / geometry.split
    # Masks are taken to hide half of the square, less the tiles that their edge crosses.
    overhang = geometry.rows - math.gcd(geometry.rows, geometry.columns) if geometry.is_skewed else 0
    edge = (geometry.columns + overhang) / 2 / section.columns.extent
    share = min(1.0, 0.5 + edge) if geometry.parts.selects_by_masks else 1.0
    steps, results = longest * share, contiguity.footprint(Store) / section.parts
    stored = sum(geometry.width(sink) for sink in geometry.parts.sinks) if section.sums_columns else geometry.columns
    assert geometry.slots is not None
    ending = costs.tile_cycles * (1.5 if geometry.slots.resident == 1 else 1) + costs.store_cycles * stored
    step, waves = _step_cycles(geometry), geometry.turns / target.sm_count
    if share < 1 and not geometry.pairs_rows:
        busiest = max(longest, waves * steps + longest / 2)
        cycles = busiest * step + math.ceil(waves) * ending
    else:
        busiest = math.ceil(waves) * (1 + geometry.pairs_rows) * steps
        cycles = busiest * (step + ending / steps)
    # An SM can draw a few times its share of the bandwidth, while others are idle.
    nbytes = contiguity.footprint(Load) * (1.0 if geometry.is_skewed else share) + results * geometry.split
    imbalance = busiest * target.sm_count / (steps * geometry.tile_count)
    moving = nbytes / target.bytes_per_us / costs.bandwidth * max(1.0, imbalance / costs.lone_sm_speedup)
    time = math.pow(
        (cycles / target.cycles_per_us) ** costs.smoothness + moving**costs.smoothness, 1 / costs.smoothness
    )
    combining = 2 * geometry.split * results / target.bytes_per_us + target.costs.matmul.combine_us
    return costs.start_us + time + combining * (geometry.split > 1)


def _step_cycles(geometry: Geometry) -> float:
    """While one warpgroup's products run, the others work on theirs."""
    parts, target, costs = geometry.parts, geometry.target, geometry.target.costs.chain
    narrow = max(1.0, (1 + _NARROWEST_AT_PEAK / geometry.columns) / 2)
    terms = sum(narrow * geometry.terms(each) * geometry.bits(each) for each in parts.sources)
    terms += sum(geometry.width(each) * geometry.bits(each) for each in parts.sinks)
    rate = peak_rate(target) * (costs.wgmma_share if geometry.is_hopper else costs.mma_sync_share)
    multiplying = WARPGROUP_ROWS * geometry.columns * terms / 8 / rate
    values = [
        geometry.section.values[each] for each in parts.each_step if geometry.section.columns in parts.varies[each]
    ]
    in_pairs = [each for each in parts.fetched.values() if each.inner == geometry.section.columns]
    singly = len(set(parts.of_the_square).difference(each.load for each in in_pairs))
    issued = (
        sum(map(instructions, values)) + len(parts.folds) + len(parts.staged) / 2 + singly * costs.load_instructions
    )
    special = sum(_SPECIAL_OPS.get(value.op, 0) for value in values if isinstance(value, MapValue))
    working = geometry.columns / 2 * max(issued, _SPECIAL_CYCLES * special)
    working += sum(geometry.width(each) / 2 for each in parts.sinks) * bool(parts.running)
    groups = geometry.rows // WARPGROUP_ROWS
    alone = multiplying + working + costs.step_cycles * (1 if geometry.lags else 1.5)
    busiest = max(groups * multiplying, groups * working, alone)
    assert geometry.slots is not None
    waiting = target.costs.matmul.load_latency_us * target.cycles_per_us * (geometry.slots.stages == 1)
    return busiest + costs.drag * (groups * (multiplying + working) - busiest) + waiting


def chain_geometry(section: ChainSection, target: Target) -> Geometry:
    return Geometry(Parts(section), target, section.tile, section.parts)


def schedule_chain(contiguity: Contiguity, target: Target) -> Scheduled | Rejected:
    """There is only one schedule, since the spans were worked out for the section's own tile."""
    section = contiguity.section
    assert isinstance(section, ChainSection)
    geometry = chain_geometry(section, target)
    if not (geometry.fits and geometry.slots):
        return Rejected("its tiles do not fit in this GPU's registers and shared memory")
    rows = Tiling((section.rows,), block=geometry.row_tiles, thread=geometry.rows)
    batch = Tiling(geometry.batch_axes, block=math.prod(axis.extent for axis in geometry.batch_axes))
    across = {"step": ceil_div(geometry.column_tiles, section.parts), "block": section.parts}
    columns = Tiling(
        (section.columns,), rep=geometry.columns, **(across if section.sums_columns else {"block": across["step"]})
    )
    outer = Tiling(geometry.outer_axes, step=math.prod(axis.extent for axis in geometry.outer_axes))
    tilings = (rows, columns, *(each for each in (outer, batch) if each.axes))
    tiles = Tiles(section.tile, False, (geometry.warps, 1), geometry.slots.stages)
    time = chain_time(geometry, contiguity)
    return Scheduled(contiguity, Schedule(tilings, tiles=tiles), time, geometry.launch_registers, is_fixed=True)
