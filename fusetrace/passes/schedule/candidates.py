"""The schedules worth costing for one grouping of axes.

The *main* group is the outermost that a fold runs along, or else the last. The groups inside it take
a few threads each, the main group takes as many as it needs, and those outside fill the block.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from fusetrace.ir.target import WARP, Target
from fusetrace.passes.contiguity import VECTOR_BITS
from fusetrace.passes.schedule.features import Demand, Groups
from fusetrace.passes.schedule.groups import SHORT_RUN, heavy_walks, natural_lanes
from fusetrace.passes.schedule.legality import row_start
from fusetrace.ir.schedule import Schedule, Tiling

_MOST_ELEMENTS = 160
"""Per thread and step; more would not fit in registers."""
_SHORT_ROW_BYTES = 1024
_MANY_STREAMS = 24
_BYTES_IN_FLIGHT = 80


class _Layout(NamedTuple):
    """How memory is reached."""

    lanes: tuple[int, ...]
    staged: tuple[int, ...] = ()
    align_to: int | None = None


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


@dataclass(frozen=True)
class _Setting:
    """All that the tilings depend on. Most sections of one program have one of a few settings."""

    groups: Groups
    lanes: tuple[int, ...]
    is_staged: bool
    is_shifted: bool
    held: frozenset[int]
    summed: frozenset[int]
    scanned: frozenset[int]
    sides: frozenset[int]
    """The groups along which much data moves."""
    target: Target
    threads: int | None


class Outline(NamedTuple):
    """A tiling that an unawaited reduction runs along comes as one serial loop, for the caller to share out."""

    tilings: tuple[Tiling, ...]
    staged: tuple[int, ...] = ()
    align_to: int | None = None


def candidates(demand: Demand, target: Target, threads: int | None) -> list[list[Outline]]:
    """The kinds of outline, and the outlines within each, from the least awkward."""
    if not demand.groups:
        return [[Outline(())]]
    points = math.prod(demand.extents)
    loaded = sum(stream.footprint * count for stream, count in demand.stream_counts.items() if not stream.is_store)
    # Elements for each thread: enough to hide latency, but not so many that the GPU is left short of threads.
    ideal = min(_BYTES_IN_FLIGHT / max(loaded / points, 1), max(points / (target.sm_count * 512), 1))
    sides = {0, *(stream.along for stream in demand.stream_counts if stream.along and stream.footprint * 4 > loaded)}
    scanned = {group for fold in demand.folds if fold.is_scan for group in fold.folded}
    roles = frozenset(demand.held), frozenset(demand.summed), frozenset(scanned), frozenset(sides)

    ranked = []
    for lanes, staged, align_to in _layouts(demand):
        setting = _Setting(demand.groups, lanes, bool(staged), align_to is not None, *roles, target, threads)
        for tilings, elements, awkwardness, kind in _tilings(setting):
            score = awkwardness + abs(math.log2(elements / ideal))
            ranked.append((score, (staged, align_to, lanes, kind), Outline(tilings, staged, align_to)))
    kinds: dict[object, list[Outline]] = {}
    for _, key, outline in sorted(ranked, key=lambda entry: round(entry[0], 9)):
        kinds.setdefault(key, []).append(outline)
    return list(kinds.values())


def shortlist(kinds: list[list[Outline]], breadth: int) -> list[Outline]:
    """The first few outlines of each kind. Costing them all would take longer than compiling the kernel."""
    return [outline for place, kind in enumerate(kinds) for outline in kind[: -(-breadth // (1 + place))]]


@functools.lru_cache(maxsize=256)
def _tilings(setting: _Setting) -> tuple[tuple[tuple[Tiling, ...], int, float, object], ...]:
    """Each choice of tilings with its elements for a thread, its awkwardness and its kind."""
    found = []
    for tilings in _Tiler(setting).tilings():
        outline, elements = Schedule(tilings), math.prod(tiling.rep * tiling.lane for tiling in tilings)
        fits = elements <= _MOST_ELEMENTS and outline.threads <= setting.target.threads_per_block
        if fits and setting.threads in (None, outline.threads):
            kind = tuple(tiling.step > 1 for tiling in tilings), outline.cluster > 1
            found.append((tilings, elements, _awkwardness(outline, elements, setting.sides), kind))
    return tuple(found)


def _awkwardness(outline: Schedule, elements: int, sides: frozenset[int]) -> float:
    """How far it is, in powers of two, from full warps of coalesced threads."""
    points, threads = math.prod(tiling.extent for tiling in outline.tilings), outline.threads
    in_range = points / math.prod(tiling.covered for tiling in outline.tilings)
    runs = [(outline.tilings[group], outline.tilings[group].rep if group else 1) for group in sides]
    return (
        -4 * math.log2(in_range * threads / (ceil_div(threads, WARP) * WARP))
        + abs(math.log2(threads / min(256, points / elements + 1))) / 2
        + sum(max(0.0, math.log2(min(each.extent, 64) / (rep * each.thread * each.lane))) for each, rep in runs) / 2
        + math.log2(outline.cluster) / 4
    )


def _layouts(demand: Demand) -> Iterator[_Layout]:
    lanes = tuple(natural_lanes(demand))
    heavy = {walk.value: demand.streams[walk.value] for walk in heavy_walks(demand.contiguity)}
    yield _Layout(lanes)

    # Where a store interleaves a short axis, fewer lanes keep what each thread writes within one vector.
    for stream in dict.fromkeys(each for each in heavy.values() if each.is_store and each.along == 0):
        if stream.step > stream.spacing and lanes[0] * stream.step * stream.bits > VECTOR_BITS:
            fitting = max(1, VECTOR_BITS // (stream.step * stream.bits))
            yield _Layout((1 << fitting.bit_length() - 1, *lanes[1:]))
        elif stream.pitch == demand.extents[0] and lanes[1] > 1 and stream.pitch * stream.bits < 2 * VECTOR_BITS:
            yield _Layout((lanes[0], 1, *lanes[2:]))

    aligned = min((stream.alignment for stream in heavy.values() if stream.along == 0), default=lanes[0])
    is_small = math.prod(demand.extents) < 2**20
    is_crowded = len(heavy) > _MANY_STREAMS
    if lanes[0] > 1 and (aligned < lanes[0] or is_small or is_crowded):
        yield _Layout((min(aligned, lanes[0] // 2) if aligned < lanes[0] else 1, *lanes[1:]))
    if aligned < lanes[0] <= demand.extents[0] // 4:
        anchors = [value for value, stream in heavy.items() if stream.along == 0 and stream.alignment < lanes[0]]
        anchor = max(anchors, key=lambda value: heavy[value].is_store)
        access = demand.contiguity.access(next(walk for walk in demand.contiguity.walks if walk.value == anchor))
        if row_start(access, Tiling(demand.groups[0])) is not None:
            yield _Layout(lanes, align_to=anchor)

    across = tuple(value for value, stream in heavy.items() if stream.along and stream.can_stage)
    if across:
        narrow = (min(lanes[0], aligned), *(1 for _ in lanes[1:]))
        yield _Layout(narrow, staged=across)
        if narrow != lanes and all(heavy[value].alignment * heavy[value].bits == VECTOR_BITS for value in across):
            yield _Layout(lanes, staged=across)
    dense = tuple(
        value
        for value, stream in heavy.items()
        if stream.along == 0 and stream.pitch == demand.extents[0] and stream.step == 1 and stream.can_stage
        and stream.alignment < VECTOR_BITS // stream.bits and stream.pitch * stream.bits <= 8 * _SHORT_ROW_BYTES
    )  # fmt: skip
    if dense:
        yield _Layout((min(lanes[0], aligned), *(1 for _ in lanes[1:])), staged=tuple(sorted({*dense, *across})))


class _Tiler:
    def __init__(self, setting: _Setting) -> None:
        self.setting, self.target, self.exact_threads = setting, setting.target, setting.threads
        usual = sorted({min(size, self.target.threads_per_block) for size in (128, 256)})
        self.block_sizes = [setting.threads] if setting.threads else usual
        self.held, self.summed, self.scanned = setting.held, setting.summed, setting.scanned
        self.main = max(self.held or self.summed or {len(setting.groups) - 1})
        extents = [math.prod(axis.extent for axis in group) for group in setting.groups]
        extents[0] += setting.lanes[0] - 1 if setting.is_shifted else 0
        self.vectors = list(map(ceil_div, extents, setting.lanes))

    def tilings(self) -> Iterator[tuple[Tiling, ...]]:
        for inner in itertools.product(*(self._inner(group) for group in range(self.main))):
            used = math.prod(tiling.thread for tiling in inner)
            for main in dict.fromkeys(self._main(used)):
                yield from self._fill((*inner, main))

    def _tiling(self, group: int, thread: int, rep: int, rank: int = 1, *, serial: bool = False) -> Tiling:
        """The rest of the group goes to a serial loop or to the grid."""
        rep = min(rep, ceil_div(self.vectors[group], thread * rank))
        rest = ceil_div(self.vectors[group], thread * rep * rank)
        step, block = (rest, 1) if serial else (1, rest)
        return Tiling(self.setting.groups[group], step, block, rank, rep, thread, self.setting.lanes[group])

    def _inner(self, group: int) -> list[Tiling]:
        vectors, whole = self.vectors[group], _power_of_two(self.vectors[group])
        if group in self.held:
            counts = {max(1, whole >> halvings) for halvings in range(3)} | ({vectors} if vectors <= 64 else set())
            counts = {min(count, 256) for count in counts}
            return [self._tiling(group, count, ceil_div(vectors, count)) for count in sorted(counts)]
        if group > 0 and self.setting.lanes[group] == 1 and not self.setting.is_staged:
            counts = {1} if self.held | self.summed else {1, min(whole, 8), min(whole, 32)}
            if group == 1 and 0 in self.held | self.summed and self.vectors[0] * self.setting.lanes[0] <= SHORT_RUN:
                counts = {min(whole, count) for count in (2, 4, 8)}
            return [self._tiling(group, count, 1) for count in sorted(counts)]
        counts = {min(whole, count, self.target.threads_per_block) for count in (8, 16, 32, 128, 256)}
        if self.held:
            counts |= {min(whole, 2), min(whole, 4)}
        if vectors <= 64:
            counts.add(vectors)
        reps = (1, 2, 4) if self.setting.is_staged or self.setting.lanes[group] == 1 else (1,)
        tilings = [self._tiling(group, count, rep) for count in sorted(counts) for rep in reps]
        if self.setting.is_staged and WARP < vectors <= 8 * WARP:
            # A tile that spans a short side is one run of memory.
            tilings.append(self._tiling(group, WARP, ceil_div(vectors, WARP)))
        return list(dict.fromkeys(tilings))

    def _main(self, used: int) -> Iterator[Tiling]:
        if self.main not in self.held | self.summed:
            yield from self._shares(self.main, used, (1, 2, 4, 8, 16) if self.setting.is_staged else (1, 2, 4, 8))
            return
        vectors, most = self.vectors[self.main], self.target.threads_per_block // used
        # Threads are added in whole warps, once there are more than a warp of them.
        unit = WARP // math.gcd(WARP, used)
        ranks = [1 << power for power in range(self.target.cluster_size.bit_length())]
        has_few_results = math.prod(self.vectors) // vectors < self.target.sm_count
        if self.main in self.scanned or (self.main in self.summed and not has_few_results):
            ranks = ranks[:1]
        for rank in ranks:
            share = ceil_div(vectors, rank)
            if rank > 1 and share * used < 128:
                break
            for rep in (1, 2, 3, 4, 6, 8, 12, 16, 32):
                needed = ceil_div(share, rep)
                for count in {_power_of_two(needed), ceil_div(needed, unit) * unit}:
                    if count <= most and (rep <= 16 or count == 1 or self.setting.lanes[self.main] == 1):
                        yield self._tiling(self.main, count, ceil_div(share, count), rank)
            sizes = self.block_sizes if self.exact_threads else [*self.block_sizes, 512, 1024]
            for count in {max(1, min(size // used, most)) for size in sizes} | {1}:
                if self.exact_threads or count < share:
                    for rep in (1, 2, 4, 8) + ((16,) if self.setting.lanes[0] == 1 else ()):
                        yield self._tiling(self.main, count, rep, rank, serial=True)

    def _shares(self, group: int, used: int, reps: tuple[int, ...]) -> Iterator[Tiling]:
        """The group takes the threads that the block still lacks."""
        for size in self.block_sizes:
            count = max(1, size // used)
            if not self.exact_threads:
                count = min(count, _power_of_two(self.vectors[group]))
            unit = WARP // math.gcd(WARP, used)
            for thread in {count, count // unit * unit or count}:
                for rep in reps:
                    yield self._tiling(group, thread, rep, serial=group in self.summed)

    def _fill(self, chosen: tuple[Tiling, ...]) -> Iterator[tuple[Tiling, ...]]:
        group = len(chosen)
        if group == len(self.setting.groups):
            yield chosen
            return
        used = math.prod(tiling.thread for tiling in chosen)
        elements = math.prod(tiling.rep * tiling.lane for tiling in chosen)
        reps: tuple[int, ...] = (1, 2, 4) if elements <= 16 and group == self.main + 1 else (1,)
        if len(reps) > 1 and elements <= 8 and group + 1 < len(self.setting.groups):
            reps += (8,)  # These rows share what varies only along the groups outside them.
        for tiling in dict.fromkeys(self._shares(group, used, reps)):
            yield from self._fill((*chosen, tiling))


def shared_out(schedule: Schedule, group: int, blocks: int) -> Schedule:
    """The serial loop of one tiling, shared among this many blocks."""
    tiling = schedule.tilings[group]
    steps = ceil_div(tiling.step * tiling.block, blocks)
    shared = Tiling(tiling.axes, steps, blocks, tiling.rank, tiling.rep, tiling.thread, tiling.lane)
    return replace(schedule, tilings=(*schedule.tilings[:group], shared, *schedule.tilings[group + 1 :]))
