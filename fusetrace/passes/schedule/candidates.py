"""The schedules worth costing for one grouping of axes.

The *main* group is the outermost that a fold runs along, or else the last. The groups inside it take
a few threads each, the main group takes as many as it needs, and those outside fill the block.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from fusetrace.ir.analyses import VECTOR_BITS
from fusetrace.ir.index import Var, ceil_div
from fusetrace.ir.schedule import Tiling
from fusetrace.ir.target import WARP, Target
from fusetrace.passes.schedule.features import CostFeatures
from fusetrace.passes.schedule.groups import SHORT_RUN, heavy_patterns, natural_vector_widths
from fusetrace.passes.schedule.legality import row_start

_MOST_ELEMENTS = 160
"""Per thread and step; more would not fit in registers."""
_SHORT_ROW_BYTES = 1024
_MANY_ACCESSES = 24
_BYTES_IN_FLIGHT = 80


class _AccessPlan(NamedTuple):
    """How memory is reached: the width of each group's vectors, and what is staged or shifted."""

    widths: tuple[int, ...]
    staged: tuple[int, ...] = ()
    align_to: int | None = None


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


class _Setting(NamedTuple):
    """All that the tilings depend on. Most sections of one program have one of a few settings."""

    extents: tuple[int, ...]
    widths: tuple[int, ...]
    is_staged: bool
    is_shifted: bool
    persistent: frozenset[int]
    terminal: frozenset[int]
    scanned: frozenset[int]
    sides: frozenset[int]
    """The groups along which much data moves."""
    target: Target
    threads: int | None


class Outline(NamedTuple):
    """A tiling that a terminal reduction runs along comes as one serial loop, for the caller to share out."""

    tilings: tuple[Tiling, ...]
    staged: tuple[int, ...] = ()
    align_to: int | None = None


class _Pieces(NamedTuple):
    """A `Tiling` without its axes. Thousands are listed for each that is costed, and these are quicker to make."""

    step: int
    block: int
    rank: int
    rep: int
    thread: int
    lane: int


class _Option(NamedTuple):
    awkwardness: float
    number: int
    """Its place among all that were listed, which settles ties."""
    tilings: tuple[_Pieces, ...]


_Options = dict[object, dict[int, list[_Option]]]
"""By kind, then by the elements that a thread holds, and then from the least awkward."""


class Candidates:
    """The outlines for one grouping, in kinds: the cost model errs less within a kind than between two."""

    def __init__(self, features: CostFeatures, target: Target, threads: int | None) -> None:
        points, loaded = math.prod(features.extents), features.loaded_bytes
        self._ideal = min(_BYTES_IN_FLIGHT / max(loaded / points, 1), max(points / (target.sm_count * 512), 1))
        """Elements for each thread: enough to hide latency, but not so many that the GPU is left short of threads."""
        self._groups = features.groups
        self._kinds: list[tuple[_AccessPlan, dict[int, list[_Option]]]] = []
        if not features.groups:
            self._kinds.append((_AccessPlan(()), {1: [_Option(0.0, 0, ())]}))
            return
        sides = {0, *(each.along for each in features.summary_counts if each.along and each.footprint * 4 > loaded)}
        scanned = {group for fold in features.folds if fold.is_scan for group in fold.folded}
        roles = frozenset(features.persistent), frozenset(features.terminal), frozenset(scanned), frozenset(sides)
        for plan in dict.fromkeys(_access_plans(features)):
            setting = _Setting(
                tuple(features.extents),
                plan.widths,
                bool(plan.staged),
                plan.align_to is not None,
                *roles,
                target,
                threads,
            )
            self._kinds += [(plan, options) for options in _options(setting).values()]
        self._kinds.sort(key=lambda kind: self._best(kind[1], 1)[0][0])

    def _best(self, options: dict[int, list[_Option]], count: int) -> list[tuple[float, int, tuple[_Pieces, ...]]]:
        scored = []
        for elements, alike in options.items():
            distance = abs(math.log2(elements / self._ideal))
            for awkwardness, number, tilings in alike[:count]:
                scored.append((round(awkwardness + distance, 9), number, tilings))
        return sorted(scored)[:count]

    def shortlist(self, breadth: int) -> list[Outline]:
        """The first few outlines of each kind. Costing them all would take longer than compiling the kernel."""
        return [
            Outline(tuple(map(_along, self._groups, tilings)), plan.staged, plan.align_to)
            for place, (plan, options) in enumerate(self._kinds, start=1)
            for _, _, tilings in self._best(options, ceil_div(breadth, place))
        ]


@functools.lru_cache(maxsize=4096)
def _along(axes: tuple[Var, ...], pieces: _Pieces) -> Tiling:
    return Tiling(axes, *pieces)


@functools.lru_cache(maxsize=512)
def _options(setting: _Setting) -> _Options:
    found: _Options = {}
    points, most_threads = math.prod(setting.extents), setting.target.threads_per_block
    sides = [(group, min(setting.extents[group], 64)) for group in setting.sides]
    for number, tilings in enumerate(_Tiler(setting).tilings()):
        elements = threads = cluster = covered = 1
        for step, block, rank, rep, thread, lane in tilings:
            elements *= rep * lane
            threads *= thread
            cluster *= rank
            covered *= step * block
        if elements > _MOST_ELEMENTS or threads > most_threads or setting.threads not in (None, threads):
            continue
        # How far it is, in powers of two, from full warps of threads that are in range and read whole lines.
        awkwardness = -4 * math.log2(points / (covered * cluster * elements * ceil_div(threads, WARP) * WARP))
        awkwardness += abs(math.log2(threads / min(256, points / elements + 1))) / 2 + math.log2(cluster) / 4
        for group, wanted in sides:
            run = (tilings[group].rep if group else 1) * tilings[group].thread * tilings[group].lane
            awkwardness += math.log2(wanted / run) / 2 if wanted > run else 0
        kind = tuple([tiling.step > 1 for tiling in tilings]), cluster > 1
        alike = found.setdefault(kind, {}).setdefault(elements, [])
        alike.append(_Option(round(awkwardness, 12), number, tilings))
    for options in found.values():
        for alike in options.values():
            alike.sort()
    return found


def _access_plans(features: CostFeatures) -> Iterator[_AccessPlan]:
    widths = tuple(natural_vector_widths(features))
    heavy = {pattern.value: features.summaries[pattern.value] for pattern in heavy_patterns(features.contiguity)}
    yield _AccessPlan(widths)

    # Where a store interleaves a short axis, narrower vectors keep what each thread writes within one vector.
    for summary in dict.fromkeys(each for each in heavy.values() if each.is_store and each.along == 0):
        if summary.step > summary.spacing and widths[0] * summary.step * summary.bits > VECTOR_BITS:
            fitting = max(1, VECTOR_BITS // (summary.step * summary.bits))
            yield _AccessPlan((1 << fitting.bit_length() - 1, *widths[1:]))
        elif summary.pitch == features.extents[0] and widths[1] > 1 and summary.pitch * summary.bits < 2 * VECTOR_BITS:
            yield _AccessPlan((widths[0], 1, *widths[2:]))

    aligned = min((summary.alignment for summary in heavy.values() if summary.along == 0), default=widths[0])
    is_small = math.prod(features.extents) < 2**20
    is_crowded = len(heavy) > _MANY_ACCESSES
    if widths[0] > 1 and (aligned < widths[0] or is_small or is_crowded):
        yield _AccessPlan((min(aligned, widths[0] // 2) if aligned < widths[0] else 1, *widths[1:]))
    if aligned < widths[0] <= features.extents[0] // 4:
        anchors = [value for value, summary in heavy.items() if summary.along == 0 and summary.alignment < widths[0]]
        anchor = max(anchors, key=lambda value: heavy[value].is_store)
        access = features.contiguity.access(
            next(pattern for pattern in features.contiguity.patterns if pattern.value == anchor)
        )
        if row_start(access, Tiling(features.groups[0])) is not None:
            yield _AccessPlan(widths, align_to=anchor)

    across = tuple(value for value, summary in heavy.items() if summary.along and summary.can_stage)
    if across:
        narrow = (min(widths[0], aligned), *(1 for _ in widths[1:]))
        yield _AccessPlan(narrow, staged=across)
        if narrow != widths and all(heavy[value].alignment * heavy[value].bits == VECTOR_BITS for value in across):
            yield _AccessPlan(widths, staged=across)
    dense = tuple(
        value
        for value, summary in heavy.items()
        if summary.along == 0 and summary.pitch == features.extents[0] and summary.step == 1 and summary.can_stage
        and summary.alignment < VECTOR_BITS // summary.bits and summary.pitch * summary.bits <= 8 * _SHORT_ROW_BYTES
    )  # fmt: skip
    if dense:
        yield _AccessPlan((min(widths[0], aligned), *(1 for _ in widths[1:])), staged=tuple(sorted({*dense, *across})))


class _Tiler:
    def __init__(self, setting: _Setting) -> None:
        self.setting, self.target, self.exact_threads = setting, setting.target, setting.threads
        usual = sorted({min(size, self.target.threads_per_block) for size in (128, 256)})
        self.block_sizes = [setting.threads] if setting.threads else usual
        self.persistent, self.terminal, self.scanned = setting.persistent, setting.terminal, setting.scanned
        self.main = max(self.persistent or self.terminal or {len(setting.extents) - 1})
        extents = list(setting.extents)
        extents[0] += setting.widths[0] - 1 if setting.is_shifted else 0
        self.vectors = list(map(ceil_div, extents, setting.widths))
        self._fills: dict[tuple[int, int, int], list[tuple[_Pieces, ...]]] = {}

    def tilings(self) -> Iterator[tuple[_Pieces, ...]]:
        mains = functools.cache(lambda used: list(dict.fromkeys(self._main(used))))
        for inner in itertools.product(*(self._inner(group) for group in range(self.main))):
            used = math.prod(tiling.thread for tiling in inner)
            elements = math.prod(tiling.rep * tiling.lane for tiling in inner)
            for main in mains(used):
                for outer in self._fill(self.main + 1, used * main.thread, elements * main.rep * main.lane):
                    yield (*inner, main, *outer)

    def _tiling(self, group: int, thread: int, rep: int, rank: int = 1, *, serial: bool = False) -> _Pieces:
        """The rest of the group goes to a serial loop or to the grid."""
        rep = min(rep, ceil_div(self.vectors[group], thread * rank))
        rest = ceil_div(self.vectors[group], thread * rep * rank)
        step, block = (rest, 1) if serial else (1, rest)
        return _Pieces(step, block, rank, rep, thread, self.setting.widths[group])

    def _inner(self, group: int) -> list[_Pieces]:
        vectors, whole = self.vectors[group], _power_of_two(self.vectors[group])
        if group in self.persistent:
            counts = {max(1, whole >> halvings) for halvings in range(3)} | ({vectors} if vectors <= 64 else set())
            counts = {min(count, 256) for count in counts}
            return [self._tiling(group, count, ceil_div(vectors, count)) for count in sorted(counts)]
        if group > 0 and self.setting.widths[group] == 1 and not self.setting.is_staged:
            counts = {1} if self.persistent | self.terminal else {1, min(whole, 8), min(whole, 32)}
            if (
                group == 1
                and 0 in self.persistent | self.terminal
                and self.vectors[0] * self.setting.widths[0] <= SHORT_RUN
            ):
                counts = {min(whole, count) for count in (2, 4, 8)}
            return [self._tiling(group, count, 1) for count in sorted(counts)]
        counts = {min(whole, count, self.target.threads_per_block) for count in (8, 16, 32, 128, 256)}
        if self.persistent:
            counts |= {min(whole, 2), min(whole, 4)}
        if vectors <= 64:
            counts.add(vectors)
        reps = (1, 2, 4) if self.setting.is_staged or self.setting.widths[group] == 1 else (1,)
        tilings = [self._tiling(group, count, rep) for count in sorted(counts) for rep in reps]
        if self.setting.is_staged and WARP < vectors <= 8 * WARP:
            # A tile that spans a short side is one run of memory.
            tilings.append(self._tiling(group, WARP, ceil_div(vectors, WARP)))
        return list(dict.fromkeys(tilings))

    def _main(self, used: int) -> Iterator[_Pieces]:
        if self.main not in self.persistent | self.terminal:
            yield from self._shares(self.main, used, (1, 2, 4, 8, 16) if self.setting.is_staged else (1, 2, 4, 8))
            return
        vectors, most = self.vectors[self.main], self.target.threads_per_block // used
        # Threads are added in whole warps, once there are more than a warp of them.
        unit = WARP // math.gcd(WARP, used)
        ranks = [1 << power for power in range(self.target.cluster_size.bit_length())]
        has_few_results = math.prod(self.vectors) // vectors < self.target.sm_count
        if self.main in self.scanned or (self.main in self.terminal and not has_few_results):
            ranks = ranks[:1]
        for rank in ranks:
            share = ceil_div(vectors, rank)
            if rank > 1 and share * used < 128:
                break
            for rep in (1, 2, 3, 4, 6, 8, 12, 16, 32):
                needed = ceil_div(share, rep)
                for count in {_power_of_two(needed), ceil_div(needed, unit) * unit}:
                    if count <= most and (rep <= 16 or count == 1 or self.setting.widths[self.main] == 1):
                        yield self._tiling(self.main, count, ceil_div(share, count), rank)
            sizes = self.block_sizes if self.exact_threads else [*self.block_sizes, 512, 1024]
            for count in {max(1, min(size // used, most)) for size in sizes} | {1}:
                if self.exact_threads or count < share:
                    for rep in (1, 2, 4, 8) + ((16,) if self.setting.widths[0] == 1 else ()):
                        yield self._tiling(self.main, count, rep, rank, serial=True)

    def _shares(self, group: int, used: int, reps: tuple[int, ...]) -> Iterator[_Pieces]:
        """The group takes the threads that the block still lacks."""
        for size in self.block_sizes:
            count = max(1, size // used)
            if not self.exact_threads:
                count = min(count, _power_of_two(self.vectors[group]))
            unit = WARP // math.gcd(WARP, used)
            for thread in {count, count // unit * unit or count}:
                for rep in reps:
                    yield self._tiling(group, thread, rep, serial=group in self.terminal)

    def _fill(self, group: int, used: int, elements: int) -> list[tuple[_Pieces, ...]]:
        """Each way for this group and those outside it to fill a block, after the inner ones' threads and elements."""
        if elements > _MOST_ELEMENTS:
            return []
        if group == len(self.vectors):
            return [()]
        if (key := (group, used, elements)) not in self._fills:
            reps: tuple[int, ...] = (1, 2, 4) if elements <= 16 and group == self.main + 1 else (1,)
            if len(reps) > 1 and elements <= 8 and group + 1 < len(self.vectors):
                reps += (8,)  # These rows share what varies only along the groups outside them.
            self._fills[key] = [
                (tiling, *outer)
                for tiling in dict.fromkeys(self._shares(group, used, reps))
                for outer in self._fill(group + 1, used * tiling.thread, elements * tiling.rep * tiling.lane)
            ]
        return self._fills[key]


def shared_out(tilings: tuple[Tiling, ...], group: int, blocks: int) -> tuple[Tiling, ...]:
    """The serial loop of one tiling, shared among this many blocks."""
    tiling = tilings[group]
    steps = ceil_div(tiling.step * tiling.block, blocks)
    shared = Tiling(tiling.axes, steps, blocks, tiling.rank, tiling.rep, tiling.thread, tiling.lane)
    return (*tilings[:group], shared, *tilings[group + 1 :])
