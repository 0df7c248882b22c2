"""A section summarised for one grouping of its axes, so that many schedules can be costed quickly."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from fusetrace.ir.index import Var
from fusetrace.ir.section import Buffer, Coordinate, Folded, Indexed, Inside, Load, Prefix, Store, Update
from fusetrace.passes.contiguity import Contiguity, Walk
from fusetrace.passes.schedule.keep import Keep, combine_cost, fold_depths, instructions
from fusetrace.passes.schedule.legality import can_stage
from fusetrace.ir.schedule import open_totals

Groups = tuple[tuple[Var, ...], ...]
"""The axes of each tiling."""

LARGE_TABLE_BYTES = 1 << 20
"""A smaller array that is read again and again stays in L2, whatever else streams through."""


@dataclass(frozen=True)
class Span:
    """The groups over which something varies, and those of them over whose lanes it does."""

    groups: tuple[int, ...]
    lanes: tuple[int, ...]


@dataclass(frozen=True)
class Stream:
    """An access, as a grouping sees it."""

    span: Span
    bits: int
    is_store: bool
    is_atomic: bool
    footprint: int
    novelty: float
    """The share of its bytes that no other access has brought into the cache, as they do in a stencil."""
    along: int | None
    """The group whose neighbouring positions are neighbours in memory."""
    step: int
    spacing: int
    """The step, or 1 if other accesses fill its gaps, as in an interleave."""
    run: int
    alignment: int
    pitch: int | None
    """The stride of its rows: of the second group if it runs along the first, and otherwise of the first."""
    divisions: int
    """How many `//` and `%` its address needs."""
    can_stage: bool
    ignored: tuple[tuple[int, int, int], ...]
    """For a large load, each axis along which it is read again: its group, its stride there, and its extent."""


@dataclass(frozen=True)
class FoldDemand:
    span: Span
    """Of its operands."""
    results: Span
    folded: tuple[int, ...]
    words: int
    combine: float
    is_scan: bool
    is_open: bool
    depth: int


def is_all_pairs(contiguity: Contiguity) -> bool:
    """Whether no array has all the axes, as in a sum over the distances between two sets of points."""
    return all(len(contiguity.broadcast.varies[walk.value]) < len(contiguity.section.axes) for walk in contiguity.walks)


class Demand:
    def __init__(self, contiguity: Contiguity, groups: Groups) -> None:
        self.contiguity = contiguity
        self.groups = groups
        self.extents = [math.prod(axis.extent for axis in group) for group in groups]
        section = contiguity.section
        self.spans = [self._span(axes) for axes in contiguity.broadcast.varies]
        touched: Counter[Buffer] = Counter()
        for walk in contiguity.walks:
            touched[contiguity.access(walk).buffer] += walk.footprint
        self._offsets = Counter(
            (access.buffer, access.index.terms) for access in map(contiguity.access, contiguity.walks)
        )
        self.streams = {walk.value: self._stream(walk, touched) for walk in contiguity.walks}
        self.stream_counts = Counter(self.streams.values())
        self.footprint = sum(stream.footprint for stream in self.streams.values())
        self.folds = Counter(self._folds())
        self.work = self.work_of(range(len(section.values)))
        self.hoisted = Counter(
            self.spans[operand]
            for operand in {
                operand
                for value, span in zip(section.values, self.spans, strict=True)
                for operand in value.operands
                if self.spans[operand].groups and self.spans[operand] != span and not isinstance(value, Folded | Store)
            }
        )
        """Values that wait in registers while wider ones are computed from them."""
        self.held = {group for fold in self.folds if not fold.is_open for group in fold.folded}
        """The groups that must stay within one cluster."""
        self.summed = {group for fold in self.folds for group in fold.folded} - self.held
        """The groups that only unawaited reductions run along."""
        self.has_ragged_rows = any(
            guard.index.variables > set(section.axes[-1:]) for _, load in section.of_kind(Load) for guard in load.guards
        )
        """Whether rows differ in how much of them is loaded, as under a causal mask."""
        self.is_all_pairs = is_all_pairs(contiguity)
        self._keeps: dict[Keep, tuple[dict[Span, float], dict[Span, float]]] = {}

    def work_of(self, value_ids: Iterable[int]) -> dict[Span, float]:
        """Instructions for each element, by span."""
        work: dict[Span, float] = {}
        for value_id in value_ids:
            value = self.contiguity.section.values[value_id]
            cost = instructions(value)
            if isinstance(value, Load):
                cost = float(value.dtype.bits < 32)
            elif isinstance(value, Store):
                cost = 0.5 * (value.dtype.bits < 32)
            elif isinstance(value, Coordinate | Inside):
                cost = 1.0 + len(value.guards)
            work[self.spans[value_id]] = work.get(self.spans[value_id], 0.0) + cost
        return work

    def keeping(self, keep: Keep) -> tuple[dict[Span, float], dict[Span, float]]:
        """By span: the repeated instructions, and the bits that wait on chip."""
        if keep not in self._keeps:
            bits: dict[Span, float] = {}
            for value_id in keep.busiest:
                span = self.spans[value_id]
                bits[span] = bits.get(span, 0.0) + self.contiguity.section.values[value_id].dtype.bits
            self._keeps[keep] = self.work_of((*keep.repeated, *keep.kept)), bits
        return self._keeps[keep]

    def _span(self, axes: Sequence[Var]) -> Span:
        groups = tuple(number for number, group in enumerate(self.groups) if any(axis in axes for axis in group))
        return Span(groups, tuple(number for number in groups if self.groups[number][-1] in axes))

    def _stream(self, walk: Walk, touched: Counter[Buffer]) -> Stream:
        section, access = self.contiguity.section, self.contiguity.access(walk)
        strides = dict(zip(section.axes, walk.strides, strict=True))
        along = next((number for number, group in enumerate(self.groups) if group[-1] == walk.fastest), None)
        run, alignment, pitch = walk.run, walk.alignment, None
        if along is not None:
            group = self.groups[along]
            run = min(run, _run_within(group, strides))
            outside = [stride for axis, stride in strides.items() if axis not in group and stride]
            alignment = math.gcd(alignment, *outside, run if run < self.extents[along] else 0)
            pitch = strides[self.groups[int(along == 0)][-1]] if len(self.groups) > 1 else None
        breaks = sum(_breaks(group, strides) for group in self.groups)
        spacing = 1 if self._offsets[access.buffer, access.index.terms] >= walk.step else walk.step
        pitch = pitch and pitch * spacing // walk.step
        novelty = min(1.0, access.buffer.size * access.dtype.bits / 8 / touched[access.buffer])
        return Stream(
            span=self.spans[walk.value],
            bits=access.dtype.bits,
            is_store=isinstance(access, Store),
            is_atomic=isinstance(access, Update) and not access.unique,
            footprint=math.ceil(walk.footprint * novelty),
            novelty=novelty,
            along=along,
            step=walk.step,
            spacing=spacing,
            run=run,
            alignment=alignment,
            pitch=pitch,
            divisions=breaks + _division_count(access),
            can_stage=can_stage(section, access),
            ignored=self._ignored(walk) if isinstance(access, Load) and walk.footprint > LARGE_TABLE_BYTES else (),
        )

    def _ignored(self, walk: Walk) -> tuple[tuple[int, int, int], ...]:
        return tuple(
            (number, math.prod(inner.extent for inner in group[place + 1 :]), axis.extent)
            for number, group in enumerate(self.groups)
            for place, axis in reversed(list(enumerate(group)))
            if axis not in self.contiguity.broadcast.varies[walk.value]
        )

    def _folds(self) -> list[FoldDemand]:
        section = self.contiguity.section
        unawaited, depths = open_totals(section), fold_depths(self.contiguity.broadcast)
        families = {fold.family: (value_id, fold) for value_id, fold in section.of_kind(Folded)}
        varies = self.contiguity.broadcast.varies
        return [
            FoldDemand(
                span=self._span((*varies[value_id], *fold.axes)),
                results=self._span([axis for axis in varies[value_id] if axis not in fold.axes]),
                folded=self._span(fold.axes).groups,
                words=fold.reducer.words,
                combine=combine_cost(fold),
                is_scan=isinstance(fold, Prefix),
                is_open=value_id in unawaited,
                depth=depths[value_id],
            )
            for value_id, fold in families.values()
        ]


def _run_within(group: Sequence[Var], strides: dict[Var, int | None]) -> int:
    run = group[-1].extent
    for axis in reversed(group[:-1]):
        if strides[axis] != (strides[group[-1]] or 0) * run:
            break
        run *= axis.extent
    return run


def _breaks(group: Sequence[Var], strides: dict[Var, int | None]) -> int:
    """The places where the flattened group must be taken apart again to make the address."""
    return sum(strides[outer] != (strides[inner] or 0) * inner.extent for outer, inner in pairwise(group))


def _division_count(value: Indexed) -> int:
    return sum(not isinstance(atom, Var) for atom, _ in value.index.terms)
