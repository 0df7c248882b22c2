"""What one load or store costs under a schedule: instructions, cache cycles, and bytes at each level."""

import itertools
import math
import operator
from typing import NamedTuple

from fusetrace.ir.target import KIB, WARP
from fusetrace.passes.contiguity import VECTOR_BITS
from fusetrace.passes.schedule.features import Demand, Span, Stream
from fusetrace.ir.schedule import Schedule, tile_side

_SECTOR, _DRAM_ATOM, _LINE = 32, 64, 128
_L2_SAFE, _L2_HOPELESS = 0.27, 0.93
"""Shares of L2. With the first moved since a line was last read, it is still there; with the second, it is gone."""
_RUN_PENALTY_BYTES = 3.1
"""What each separate run of memory costs in DRAM, on top of its own length."""
_NARROW_PENALTY = 0.016
"""The bandwidth lost for each further instruction that a vector's worth of bytes takes."""
_PARTIAL_SECTOR_BYTES = 51.0
_RAGGED_COLUMN_BYTES = 7.3
"""What a stored run, and a transposed load's, costs on top of that when it starts anywhere."""
_RAGGED_SECTORS = 0.71
"""The extra sectors that a run touches, on average, when it starts anywhere."""
_SHORT_PIECE_PENALTY = 0.17
_RAGGED_PIECE_PENALTY = 0.15
_SHIFTED_PIECE_PENALTY = 0.073
_SHORT_COPY_PENALTY = 0.21
_HALF_SECTOR_PENALTY = 0.43
_STRIDED_STORE_PENALTY = 0.24
"""Shares of the bandwidth; see `_fragmentation`."""
_INTERLEAVED_STORE_PENALTY = 0.3
"""For each further vector that a thread writes side by side; measured on an H100."""
_SCATTERED_WASTE = 2.0
_ATOMIC_WASTE = 4.0
_L1_RESIDENT_BYTES = 64 * KIB
_L1_MISS_RATE = 0.16
_REQUEST_INSTRUCTIONS = 1.5
_DIVISION_INSTRUCTIONS = 4.2
_REALIGN_INSTRUCTIONS = 15.0
_COPY_INSTRUCTIONS = 10.0


class Extents:
    """Counts of what a thread visits under one schedule."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.tilings = schedule, schedule.tilings
        self.threads = [tiling.thread for tiling in self.tilings]
        self.block_size, self.blocks = schedule.threads, schedule.blocks
        self.steps = math.prod(tiling.step for tiling in self.tilings)
        self.serial = {number for number, tiling in enumerate(self.tilings) if tiling.step > 1}
        outside = itertools.accumulate(self.threads, operator.mul, initial=1)
        self.in_warp = [
            min(count, max(1.0, WARP / before)) for count, before in zip(self.threads, outside, strict=False)
        ]
        """How many of each group's threads one warp has."""

    def elements(self, span: Span) -> int:
        """In one step."""
        count = 1
        for group in span.groups:
            count *= self.tilings[group].rep
        for group in span.lanes:
            count *= self.tilings[group].lane
        return count

    def trips(self, span: Span) -> int:
        return 1 if self.serial.isdisjoint(span.groups) else self.steps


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


def traffic(demand: Demand, extents: Extents, stream: Stream, *, is_staged: bool) -> Traffic:
    size = stream.bits / 8
    elements, trips = extents.elements(stream.span), extents.trips(stream.span)
    request = _direct_request(demand, extents, stream)
    instructions = cache_cycles = shared_bytes = 0.0
    if is_staged:
        instructions = _REQUEST_INSTRUCTIONS * elements / request.width + _COPY_INSTRUCTIONS
        cache_cycles = elements / request.width + elements * size * WARP / _LINE
        shared_bytes = _tile_bytes(extents, stream, is_dense=request.is_dense)
        request = _copy_request(request, stream)

    per_step = elements / request.width * (1 + request.is_realigned)
    requests = trips * per_step
    is_aligned = stream.alignment * stream.bits == VECTOR_BITS or (is_staged and request.is_dense)
    ragged = 0.0 if is_aligned or request.piece_bytes <= size else _RAGGED_SECTORS
    lines = request.pieces * (math.ceil(request.piece_bytes / _LINE) + ragged * min(1.0, request.piece_bytes / _LINE))
    if request.is_dense and not is_staged and stream.pitch:
        lines = min(lines, 1 + request.pieces * stream.pitch * size / _LINE)
    divides_each = bool(extents.tilings) and stream.run % extents.tilings[0].lane > 0
    instructions += requests * (_REQUEST_INSTRUCTIONS + _REALIGN_INSTRUCTIONS * request.is_realigned)
    instructions += (requests if divides_each else trips) * stream.divisions * _DIVISION_INSTRUCTIONS

    sharing = math.prod(map(extents.threads.__getitem__, stream.span.groups))
    if stream.is_store:
        # Stores go straight to L2, a whole sector at a time.
        blocks = math.prod(extents.tilings[group].block * extents.tilings[group].rank for group in stream.span.groups)
        warps = blocks * sharing / math.prod(map(extents.in_warp.__getitem__, stream.span.groups))
        l2_bytes = warps * requests * request.pieces * (math.ceil(request.piece_bytes / _SECTOR) + ragged) * _SECTOR
        l2_bytes *= _ATOMIC_WASTE if stream.is_atomic or request.width * stream.bits < 8 else 1
    else:
        waste = max(1.0, (1 + ragged) * _SECTOR / request.run_bytes)
        misses = _L1_MISS_RATE if stream.footprint < _L1_RESIDENT_BYTES else stream.novelty**0.5
        l2_bytes = extents.blocks * sharing * trips * elements * size * waste * misses
    skipped = min(stream.spacing, _SECTOR / size) ** 0.5
    overhead = _SCATTERED_WASTE if stream.along is None else 1 + _RUN_PENALTY_BYTES / request.run_bytes
    if stream.is_store and ragged and not request.is_dense:
        # A sector that two blocks each write a part of may have to be read first.
        overhead += _PARTIAL_SECTOR_BYTES / request.run_bytes
    elif stream.is_store and not ragged and stream.along is not None and request.run_bytes % _DRAM_ATOM:
        overhead += _PARTIAL_SECTOR_BYTES / request.run_bytes / (1 if request.run_bytes % _SECTOR else 2)
    elif ragged and stream.along and not request.is_dense:
        # The rest of its sectors is read by a much later block.
        overhead += _RAGGED_COLUMN_BYTES / request.run_bytes
    if is_staged and stream.along and not request.is_dense:
        overhead += _SHORT_COPY_PENALTY * _shortness(request)
    elif not is_staged and stream.along is not None:
        overhead += _fragmentation(request, stream, extents.schedule, is_ragged=bool(ragged))
    if stream.is_store and not is_staged:
        overhead += _INTERLEAVED_STORE_PENALTY * max(
            0.0, _interleaved_bits(demand, extents.schedule, stream) / VECTOR_BITS - 1
        )
    if stream.is_store or not (request.is_dense and is_staged):
        overhead += _NARROW_PENALTY * (VECTOR_BITS / max(request.width * stream.bits, 8) - 1)
    words = 0.0 if stream.is_store else per_step * max(1.0, request.width * size / 4)
    return Traffic(
        instructions,
        cache_cycles + requests * lines,
        0.0 if stream.is_store else per_step,
        words,
        shared_bytes,
        l2_bytes,
        stream.footprint * skipped * overhead,
    )


def evicted_bytes(demand: Demand, schedule: Schedule, l2_bytes: int) -> float:
    """What large tables add to the traffic, where blocks that read the same part of one are far apart in the grid."""
    evicted, tiles = 0.0, [tiling.rank * tiling.tile for tiling in schedule.tilings]
    for stream, count in demand.stream_counts.items():
        read = float(count * stream.footprint)
        for group, stride, extent in stream.ignored:
            repeats = max(1.0, min(extent, stride * extent / tiles[group]))
            between = math.prod([*demand.extents[:group], max(stride, tiles[group]), *tiles[group + 1 :]])
            moved = demand.footprint * min(1.0, between / math.prod(demand.extents))
            moved += min(moved, stream.footprint)
            missed = min(1.0, max(0.0, (moved / l2_bytes - _L2_SAFE) / (_L2_HOPELESS - _L2_SAFE)))
            evicted += read * (repeats - 1) * missed
            read *= 1 + (repeats - 1) * missed
    return evicted


def _interleaved_bits(demand: Demand, schedule: Schedule, stream: Stream) -> int:
    """How much one thread writes side by side, where it interleaves a short axis. Otherwise 0.

    Beyond one vector, each instruction of a warp fills only parts of sectors.
    """
    if stream.along is None:
        return 0
    if stream.step > stream.spacing:
        return schedule.tilings[stream.along].lane * stream.step * stream.bits
    row_bits = demand.extents[0] * stream.bits
    has_short_rows = stream.along == 0 and stream.pitch == demand.extents[0] and row_bits < 8 * _SECTOR
    return schedule.tilings[1].lane * row_bits if has_short_rows else 0


def _shortness(request: _Request) -> float:
    """How often a line must be halved to be as short as the pieces."""
    return max(0.0, math.log2(_LINE / request.piece_bytes))


def _fragmentation(request: _Request, stream: Stream, schedule: Schedule, *, is_ragged: bool) -> float:
    """The bandwidth lost where several instructions, or several warps, share the sectors of one line."""
    loss, lanes = 0.0, schedule.tilings[stream.along or 0].lane
    if is_ragged and request.is_dense and request.pieces > 1 and schedule.align_to is not None:
        loss += _SHIFTED_PIECE_PENALTY * max(0.0, math.log2(4 * _LINE / request.piece_bytes)) ** 2 * stream.is_store
    elif is_ragged and request.pieces > 2 and not request.is_dense:
        loss += _RAGGED_PIECE_PENALTY * _shortness(request)
    elif not is_ragged and request.pieces > 2 and stream.along:
        loss += _SHORT_PIECE_PENALTY * _shortness(request)
    elif not is_ragged and request.pieces > 2 and stream.is_store and request.piece_bytes < _SECTOR:
        loss += _HALF_SECTOR_PENALTY * (stream.pitch != request.piece_bytes * 8 / stream.bits)
    if stream.is_store and stream.bits >= 8:
        loss += _STRIDED_STORE_PENALTY * max(0.0, min(lanes, VECTOR_BITS // stream.bits) / request.width - 1)
    return loss


def _direct_request(demand: Demand, extents: Extents, stream: Stream) -> _Request:
    size = stream.bits / 8
    pieces = math.prod(map(extents.in_warp.__getitem__, stream.span.groups))
    if stream.along is None:
        return _Request(1, False, pieces, size, size, False)
    tiling = extents.tilings[stream.along]
    width, is_realigned = _width(demand, extents.schedule, stream, stream.along)
    neighbours = min(extents.in_warp[stream.along], max(1.0, stream.run / tiling.lane))
    piece = (neighbours - 1) * tiling.lane * stream.spacing + width
    run = min(stream.run, tiling.tile * tiling.rank) * stream.spacing
    extent = demand.extents[stream.along]
    is_dense = stream.pitch == extent * stream.spacing and tiling.tile >= extent
    rows = extents.tilings[int(stream.along == 0)].tile if is_dense else 1
    return _Request(width, is_realigned, pieces / neighbours, piece * size, run * rows * size, is_dense)


def _copy_request(direct: _Request, stream: Stream) -> _Request:
    width = VECTOR_BITS // stream.bits if direct.is_dense and stream.along == 0 else stream.alignment
    warp_bytes = WARP * width * stream.bits / 8
    piece = min(direct.run_bytes, warp_bytes)
    return _Request(width, False, warp_bytes / piece, piece, direct.run_bytes, direct.is_dense)


def _width(demand: Demand, schedule: Schedule, stream: Stream, group: int) -> tuple[int, bool]:
    """The elements that one instruction is expected to move, and whether they must be shifted into place."""
    tiling = schedule.tilings[group]
    lanes = tiling.lane if stream.run >= demand.extents[group] else math.gcd(tiling.lane, stream.run)
    lanes = min(lanes & -lanes, VECTOR_BITS // stream.bits)
    alignment = stream.alignment
    if schedule.align_to is not None and group > 0 and 0 in stream.span.groups:
        # Each of its lanes is in another row, which is shifted differently.
        return 1, False
    if schedule.align_to is not None and group == 0:
        anchor = demand.streams[schedule.align_to]
        alignment = lanes if (stream.span, stream.pitch) == (anchor.span, anchor.pitch) else 1
    if alignment * stream.bits < 32 <= lanes * stream.bits // 2 and stream.bits >= 8 and not stream.is_store:
        return lanes, True
    return min(lanes, alignment), False


def _tile_bytes(extents: Extents, stream: Stream, *, is_dense: bool) -> float:
    """At least the size of an access's tile in shared memory, with its padding."""
    sides = [tile_side(tiling) for tiling in extents.tilings]
    pads = 0
    if stream.along:
        pads = math.prod(sides[1:]) // sides[stream.along] * -(-sides[0] // extents.tilings[0].lane)
    copy_width = VECTOR_BITS // stream.bits if is_dense else stream.alignment
    pad_bits = max(32, max(copy_width, extents.tilings[stream.along or 0].lane) * stream.bits)
    return (math.prod(sides) * stream.bits + pads * pad_bits + VECTOR_BITS) / 8
