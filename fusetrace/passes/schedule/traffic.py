"""What one load or store costs under a schedule: instructions, cache cycles, and bytes at each level."""

import math
from typing import NamedTuple

from fusetrace.ir.analyses import VECTOR_BITS
from fusetrace.ir.index import ceil_div
from fusetrace.ir.schedule import tile_side
from fusetrace.ir.target import KIB, WARP
from fusetrace.passes.schedule.extents import Extents
from fusetrace.passes.schedule.features import AccessSummary, CostFeatures

_SECTOR, _DRAM_ATOM, _LINE = 32, 64, 128
_L1_RESIDENT_BYTES = 64 * KIB


class Traffic(NamedTuple):
    instructions: float
    """Of one thread."""
    cache_cycles: float
    """Of one warp, in L1 and shared memory."""
    loads: float
    """The load instructions of one step."""
    words: float
    """The registers that one step's loads fill."""
    shared_bytes: float
    l2_bytes: float
    dram_bytes: float


class _Request(NamedTuple):
    """The memory that one instruction of a warp touches: some separate pieces, of some bytes each."""

    width: int
    is_realigned: bool
    pieces: float
    piece_bytes: float
    run_bytes: float
    """How much of the block's whole tile lies side by side."""
    is_dense: bool
    """The tile's rows follow each other without gaps."""


def traffic(extents: Extents, summary: AccessSummary, *, is_staged: bool) -> Traffic:
    size, costs = summary.bits / 8, extents.costs
    elements, trips = extents.elements(summary.span), extents.trips(summary.span)
    request = _direct_request(extents, summary)
    instructions = cache_cycles = shared_bytes = 0.0
    if is_staged:
        instructions = costs.request_instructions * elements / request.width + costs.copy_instructions
        cache_cycles = elements / request.width + elements * size * WARP / _LINE
        shared_bytes = _tile_bytes(extents, summary, is_dense=request.is_dense)
        request = _copy_request(request, summary)

    per_step = elements / request.width * (1 + request.is_realigned)
    requests = trips * per_step
    is_aligned = summary.alignment * summary.bits == VECTOR_BITS or (is_staged and request.is_dense)
    ragged = 0.0 if is_aligned or request.piece_bytes <= size else costs.ragged_sectors
    lines = request.pieces * (math.ceil(request.piece_bytes / _LINE) + ragged * min(1.0, request.piece_bytes / _LINE))
    if request.is_dense and not is_staged and summary.pitch:
        lines = min(lines, 1 + request.pieces * summary.pitch * size / _LINE)
    divides_each = bool(extents.tilings) and summary.run % extents.tilings[0].lane > 0
    instructions += requests * (costs.request_instructions + costs.realign_instructions * request.is_realigned)
    instructions += (requests if divides_each else trips) * summary.divisions * costs.division_instructions

    sharing = math.prod(map(extents.threads.__getitem__, summary.span.groups))
    if summary.is_store:
        # Stores go straight to L2, a whole sector at a time.
        blocks = math.prod(extents.tilings[group].block * extents.tilings[group].rank for group in summary.span.groups)
        warps = blocks * sharing / math.prod(map(extents.in_warp.__getitem__, summary.span.groups))
        l2_bytes = warps * requests * request.pieces * (math.ceil(request.piece_bytes / _SECTOR) + ragged) * _SECTOR
        l2_bytes *= costs.atomic_waste if summary.is_atomic or request.width * summary.bits < 8 else 1
    else:
        waste = max(1.0, (1 + ragged) * _SECTOR / request.run_bytes)
        misses = costs.l1_miss_rate if summary.footprint < _L1_RESIDENT_BYTES else summary.novelty**0.5
        l2_bytes = extents.blocks * sharing * trips * elements * size * waste * misses
    skipped = min(summary.spacing, _SECTOR / size) ** 0.5
    overhead = costs.scattered_waste if summary.along is None else 1 + costs.run_penalty_bytes / request.run_bytes
    if summary.is_store and ragged and not request.is_dense:
        # A sector that two blocks each write a part of may have to be read first.
        overhead += costs.partial_sector_bytes / request.run_bytes
    elif summary.is_store and not ragged and summary.along is not None and request.run_bytes % _DRAM_ATOM:
        overhead += costs.partial_sector_bytes / request.run_bytes / (1 if request.run_bytes % _SECTOR else 2)
    elif ragged and summary.along and not request.is_dense:
        # The rest of its sectors is read by a much later block.
        overhead += costs.ragged_column_bytes / request.run_bytes
    if is_staged and summary.along and not request.is_dense:
        overhead += costs.short_copy_penalty * _shortness(request)
    elif not is_staged and summary.along is not None:
        overhead += _fragmentation(request, summary, extents, is_ragged=bool(ragged))
    if summary.is_store and not is_staged:
        overhead += costs.interleaved_store_penalty * max(0.0, _interleaved_bits(extents, summary) / VECTOR_BITS - 1)
    if summary.is_store or not (request.is_dense and is_staged):
        overhead += costs.narrow_penalty * (VECTOR_BITS / max(request.width * summary.bits, 8) - 1)
    words = 0.0 if summary.is_store else per_step * max(1.0, request.width * size / 4)
    return Traffic(
        instructions,
        cache_cycles + requests * lines,
        0.0 if summary.is_store else per_step,
        words,
        shared_bytes,
        l2_bytes,
        summary.footprint * skipped * overhead,
    )


def evicted_bytes(features: CostFeatures, extents: Extents, l2_bytes: int) -> float:
    """What large tables add to the traffic, where blocks that read the same part of one are far apart in the grid."""
    evicted, costs, tiles = 0.0, extents.costs, [tiling.rank * tiling.tile for tiling in extents.tilings]
    for summary, count in features.summary_counts.items():
        read = float(count * summary.footprint)
        for group, stride, extent in summary.ignored:
            repeats = max(1.0, min(extent, stride * extent / tiles[group]))
            between = math.prod([*extents.totals[:group], max(stride, tiles[group]), *tiles[group + 1 :]])
            moved = features.footprint * min(1.0, between / math.prod(extents.totals))
            moved += min(moved, summary.footprint)
            missed = min(1.0, max(0.0, (moved / l2_bytes - costs.l2_safe) / (costs.l2_hopeless - costs.l2_safe)))
            evicted += read * (repeats - 1) * missed
            read *= 1 + (repeats - 1) * missed
    return evicted


def _interleaved_bits(extents: Extents, summary: AccessSummary) -> int:
    """How much one thread writes side by side, where it interleaves a short axis. Otherwise 0.

    Beyond one vector, each instruction of a warp fills only parts of sectors.
    """
    if summary.along is None:
        return 0
    if summary.step > summary.spacing:
        return extents.tilings[summary.along].lane * summary.step * summary.bits
    row_bits = extents.totals[0] * summary.bits
    has_short_rows = summary.along == 0 and summary.pitch == extents.totals[0] and row_bits < 8 * _SECTOR
    return extents.tilings[1].lane * row_bits if has_short_rows else 0


def _shortness(request: _Request) -> float:
    """How many times a cache line must be halved to be as short as the request's pieces."""
    return max(0.0, math.log2(_LINE / request.piece_bytes))


def _fragmentation(request: _Request, summary: AccessSummary, extents: Extents, *, is_ragged: bool) -> float:
    """The bandwidth lost where several instructions, or several warps, share the sectors of one line."""
    loss, costs, vector = 0.0, extents.costs, extents.tilings[summary.along or 0].lane
    if is_ragged and request.is_dense and request.pieces > 1 and extents.anchor:
        loss += (
            costs.shifted_piece_penalty * max(0.0, math.log2(4 * _LINE / request.piece_bytes)) ** 2 * summary.is_store
        )
    elif is_ragged and request.pieces > 2 and not request.is_dense:
        loss += costs.ragged_piece_penalty * _shortness(request)
    elif not is_ragged and request.pieces > 2 and summary.along:
        loss += costs.short_piece_penalty * _shortness(request)
    elif not is_ragged and request.pieces > 2 and summary.is_store and request.piece_bytes < _SECTOR:
        loss += costs.half_sector_penalty * (summary.pitch != request.piece_bytes * 8 / summary.bits)
    if summary.is_store and summary.bits >= 8:
        loss += costs.strided_store_penalty * max(0.0, min(vector, VECTOR_BITS // summary.bits) / request.width - 1)
    return loss


def _direct_request(extents: Extents, summary: AccessSummary) -> _Request:
    size = summary.bits / 8
    pieces = math.prod(map(extents.in_warp.__getitem__, summary.span.groups))
    if summary.along is None:
        return _Request(1, False, pieces, size, size, False)
    tiling = extents.tilings[summary.along]
    width, is_realigned = _width(extents, summary, summary.along)
    neighbours = min(extents.in_warp[summary.along], max(1.0, summary.run / tiling.lane))
    piece = (neighbours - 1) * tiling.lane * summary.spacing + width
    run = min(summary.run, tiling.tile * tiling.rank) * summary.spacing
    extent = extents.totals[summary.along]
    is_dense = summary.pitch == extent * summary.spacing and tiling.tile >= extent
    rows = extents.tilings[int(summary.along == 0)].tile if is_dense else 1
    return _Request(width, is_realigned, pieces / neighbours, piece * size, run * rows * size, is_dense)


def _copy_request(direct: _Request, summary: AccessSummary) -> _Request:
    width = VECTOR_BITS // summary.bits if direct.is_dense and summary.along == 0 else summary.alignment
    warp_bytes = WARP * width * summary.bits / 8
    piece = min(direct.run_bytes, warp_bytes)
    return _Request(width, False, warp_bytes / piece, piece, direct.run_bytes, direct.is_dense)


def _width(extents: Extents, summary: AccessSummary, group: int) -> tuple[int, bool]:
    """The elements that one instruction is expected to move, and whether they must be shifted into place."""
    tiling = extents.tilings[group]
    vector = tiling.lane if summary.run >= extents.totals[group] else math.gcd(tiling.lane, summary.run)
    vector = min(vector & -vector, VECTOR_BITS // summary.bits)
    alignment = summary.alignment
    if extents.anchor and group > 0 and 0 in summary.span.groups:
        # Each element of its vector is in another row, which is shifted differently.
        return 1, False
    if extents.anchor and group == 0:
        anchor = extents.anchor
        alignment = vector if (summary.span, summary.pitch) == (anchor.span, anchor.pitch) else 1
    if alignment * summary.bits < 32 <= vector * summary.bits // 2 and summary.bits >= 8 and not summary.is_store:
        return vector, True
    return min(vector, alignment), False


def _tile_bytes(extents: Extents, summary: AccessSummary, *, is_dense: bool) -> float:
    """At least the size of an access's tile in shared memory, with its padding."""
    sides = [tile_side(tiling) for tiling in extents.tilings]
    pads = 0
    if summary.along:
        pads = math.prod(sides[1:]) // sides[summary.along] * ceil_div(sides[0], extents.tilings[0].lane)
    copy_width = VECTOR_BITS // summary.bits if is_dense else summary.alignment
    pad_bits = max(32, max(copy_width, extents.tilings[summary.along or 0].lane) * summary.bits)
    return (math.prod(sides) * summary.bits + pads * pad_bits + VECTOR_BITS) / 8
