"""How long a matrix product takes: in our kernel, whose teams work at the same time, and in XLA's library."""

import math
from collections.abc import Sequence

from fusetrace.ir.index import ceil_div
from fusetrace.ir.schedule import part_count
from fusetrace.ir.section import Access, ReduceValue
from fusetrace.ir.target import Target, arch_number, has_wgmma
from fusetrace.ir.tensor_cores import WARPGROUP, WARPGROUP_ROWS
from fusetrace.passes.matmul.demands import Demand
from fusetrace.passes.matmul.geometry import WARP_ROWS, Geometry
from fusetrace.passes.matmul.parts import Parts, Side, extent_of

_PEAKS = {80: 2048, 90: 4096, 100: 8192, 103: 8192}
_USUAL_PEAK = 512
"""By architecture: an SM's multiply-adds in a cycle, times the bytes of an operand's element."""
_MMA_SYNC_PEAK = 2048
_SHARED_BYTES_PER_CYCLE = 128


def peak_rate(target: Target) -> int:
    return _PEAKS.get(arch_number(target.arch), _USUAL_PEAK)


def library_time(multiply_adds: float, operand_bits: int, nbytes: int, target: Target, widened: int = 0) -> float:
    """In microseconds. The library has a kernel for every shape, so it is taken to waste nothing on tiles or waves.

    `widened` counts the operands' elements that it casts or scales as it reads them.
    """
    costs, peak = target.costs.matmul, peak_rate(target)
    share = costs.library_share * (costs.library_prologue_share if widened else 1)
    cycles = multiply_adds * operand_bits / 8 / (peak * share), widened / costs.library_widened_per_cycle
    limits = [each / (target.sm_count * target.cycles_per_us) for each in cycles]
    return costs.library_start_us + _blend([*limits, nbytes / target.bytes_per_us / costs.library_bandwidth], target)


def least_time(parts: Parts, target: Target) -> float:
    """What `kernel_time` would be if tiles wasted nothing, and no team kept the tensor cores waiting."""
    costs, depth = target.costs.matmul, extent_of(parts.depth) / (parts.part.extent if parts.part else 1)
    work = len(parts.results) * math.prod(map(extent_of, parts.groups)) * depth * parts.sides[0].dtype.bits / 8
    moving = parts.contiguity.footprint(Access) / target.bytes_per_us / costs.bandwidth
    busy = work / (_rate(target) * target.sm_count * target.cycles_per_us) + moving * costs.memory_drag
    return costs.start_us + _blend([busy, moving], target)


def _rate(target: Target) -> float:
    """What our kernels reach of `peak_rate`."""
    costs, peak = target.costs.matmul, peak_rate(target)
    return peak * costs.wgmma_share if has_wgmma(target) else min(peak, _MMA_SYNC_PEAK) * costs.mma_sync_share


def kernel_time(geometry: Geometry, loaders: Sequence[tuple[int, Demand]], epilogue: Demand) -> float:
    """In microseconds, with that of any kernel that combines partial results. `loaders` come with their threads."""
    target, costs, schedule = geometry.target, geometry.target.costs.matmul, geometry.epilogue
    groups, steps = geometry.parts.groups, geometry.depth_steps
    span, epilogue_steps = math.prod(map(geometry.span, groups)), math.prod(map(geometry.steps_per_tile, groups))
    latency = costs.load_latency_us * target.cycles_per_us

    instructions = epilogue.each_step * epilogue_steps + epilogue.once / span
    finishing = _issue_cycles(instructions, schedule.threads, target)
    if epilogue.streamed_bytes:
        waiting = epilogue_steps * latency
        finishing = max(finishing, waiting) if schedule.prefetch else finishing + waiting
    issued = instructions * schedule.threads / WARPGROUP
    loading = 0.0
    for threads, demand in loaders:
        step = _issue_cycles(demand.each_step, threads, target) * costs.loader_slowdown
        waiting = latency * costs.loader_latency_share * bool(demand.streamed_bytes)
        step = _blend([step, waiting], target) if steps > 1 else step + waiting
        loading = max(loading, steps * step + latency * (steps > 1 and demand.streamed_bytes > 0))
        issued += steps * demand.each_step * threads / WARPGROUP
    stored = geometry.result_size * (4 if geometry.are_results_transposed else geometry.parts.result_dtype.bits / 8)
    handing_over = stored / _SHARED_BYTES_PER_CYCLE * costs.handover_share + costs.tile_cycles
    multiplying = steps * _step_cycles(geometry, latency) + handing_over
    # With one tile of results, the next cannot be handed over until the epilogue is done with it.
    finishing += handing_over * (geometry.tiles.results == 1)
    streamed = epilogue.streamed_bytes * epilogue_steps * schedule.threads
    streamed += steps * sum(threads * demand.streamed_bytes for threads, demand in loaders)
    # The tensor cores read their operands from the shared memory through which all the teams' data goes too.
    through_shared = steps * (_operand_reads(geometry) + geometry.stage_bytes) + 2 * (stored + streamed)
    limits = [multiplying, loading, finishing, issued / costs.issue_share]
    tile = _blend([*limits, through_shared / _SHARED_BYTES_PER_CYCLE / costs.shared_share], target)
    tile += issued * costs.issue_drag + min(loading, multiplying) * costs.loader_drag

    waves = ceil_div(schedule.blocks, target.sm_count) * span
    busy = ((waves - 1) * tile + max(multiplying, loading)) / target.cycles_per_us
    moving = _moved_bytes(geometry) / target.bytes_per_us / costs.bandwidth
    busy += finishing / target.cycles_per_us + moving * costs.memory_drag
    return costs.start_us + _blend([busy, moving], target) + _combining(geometry)


def _step_cycles(geometry: Geometry, latency: float) -> float:
    """The tensor cores', or those of whatever keeps them waiting."""
    target, costs, (rows, columns) = geometry.target, geometry.target.costs.matmul, geometry.operands
    depth_bytes = geometry.used_depth * rows.dtype.bits / 8
    multiplying = rows.lines * columns.lines * depth_bytes / _rate(target)
    multiplying *= 1 + costs.promotion_penalty * geometry.promotes
    fetched = depth_bytes * sum(
        min(tile.lines, len(side.values) * math.prod(map(extent_of, side.groups))) * _fetched_share(geometry, side)
        for side, tile in zip(geometry.sides, geometry.operands, strict=True)
    )
    in_flight = geometry.tiles.stages - 1 - geometry.overlaps_steps
    limits = [
        multiplying,
        fetched / costs.l2_bytes_per_cycle,
        latency / in_flight,
    ]
    is_alone = geometry.is_hopper and geometry.math_threads == WARPGROUP
    return _blend(limits, target) + costs.step_cycles * (1 + is_alone)


def _operand_reads(geometry: Geometry) -> float:
    """The bytes that one step's products read from shared memory."""
    rows, columns = geometry.operands
    if geometry.is_hopper:
        lines = rows.lines * columns.lines * (1 / max(geometry.wgmma_columns, 1) + 1 / WARPGROUP_ROWS)
    else:
        lines = math.prod(geometry.tiles.warps) * (geometry.strips * WARP_ROWS + geometry.warp_columns)
    return lines * geometry.used_depth * rows.dtype.bits / 8


def _fetched_share(geometry: Geometry, side: Side) -> float:
    if not geometry.stationary or geometry.stationary[0] != side:
        return 1.0
    return min(1.0, geometry.tiles.stages / geometry.depth_steps / geometry.span(geometry.stationary[1]))


def _issue_cycles(instructions: float, threads: int, target: Target) -> float:
    """Each of an SM's four schedulers has one warp of each warpgroup. A lone warp often waits for its own results."""
    warps, costs = max(1.0, threads / WARPGROUP), target.costs.matmul
    return instructions * math.hypot(costs.lone_warp_cycles, warps / costs.issue_share)


def _moved_bytes(geometry: Geometry) -> float:
    """Each band of rows reads all the columns' operand, from L2 if that has kept it."""
    parts, (rows, columns) = geometry.parts, geometry.sides
    operand = columns.main.footprint * len(columns.values) if columns.main else 0
    is_evicted = operand / math.prod(map(extent_of, parts.batch)) > geometry.target.l2_bytes / 2
    bands = math.prod(geometry.tilings[group].block for group in rows.groups) / geometry.tiles.band
    return parts.contiguity.footprint(Access) + operand * max(0.0, bands - 1) * is_evicted


def _combining(geometry: Geometry) -> float:
    section, target = geometry.parts.epilogue.section, geometry.target
    varies = geometry.parts.epilogue.broadcast.varies
    nbytes = 0
    for value_id, fold in section.of_kind(ReduceValue):
        if section.terminal_reductions.get(value_id, 1) is None and (count := part_count(geometry.epilogue, fold)) > 1:
            nbytes += 2 * 4 * count * extent_of(varies[value_id])
    return target.costs.matmul.combine_us + nbytes / target.bytes_per_us if nbytes else 0.0


def _blend(limits: Sequence[float], target: Target) -> float:
    power = target.costs.matmul.smoothness
    return float(sum(limit**power for limit in limits) ** (1 / power))
