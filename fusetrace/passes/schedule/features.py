"""A section summarised for one grouping of its axes, so that many schedules can be costed quickly."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from fusetrace.ir.analyses import AccessPattern, Contiguity
from fusetrace.ir.index import Var
from fusetrace.ir.section import Buffer, Coordinate, FoldValue, Indexed, Inside, Load, ScanValue, ScatterStore, Store
from fusetrace.passes.recomputation import instructions
from fusetrace.passes.schedule.keep import Keep, combine_cost
from fusetrace.passes.schedule.legality import can_stage

Groups = tuple[tuple[Var, ...], ...]
"""The axes of each tiling."""

LARGE_TABLE_BYTES = 1 << 20
"""A smaller array that is read again and again stays in L2, whatever else streams through."""


class GroupSet(NamedTuple):
    """The groups over which something varies, and those of them within whose vectors it does."""

    groups: tuple[int, ...]
    elements: tuple[int, ...]


class AccessSummary(NamedTuple):
    """An access, as a grouping sees it."""

    span: GroupSet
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


class FoldFeatures(NamedTuple):
    span: GroupSet
    """Of its operands."""
    results: GroupSet
    folded: tuple[int, ...]
    words: int
    combine: float
    is_scan: bool
    is_terminal: bool
    depth: int


class KeepFeatures(NamedTuple):
    """One choice of the values that wait on chip."""

    repeated: dict[GroupSet, float]
    """The instructions for each element that are run again, or that pack a kept value."""
    bits: dict[GroupSet, float]
    """For each element, those that wait."""
    is_unpacked_twice: bool


def is_all_pairs(contiguity: Contiguity) -> bool:
    """Whether no array has all the axes, as in a sum over the distances between two sets of points."""
    return all(
        len(contiguity.broadcast.varies[pattern.value]) < len(contiguity.section.axes)
        for pattern in contiguity.patterns
    )


class CostFeatures:
    def __init__(self, contiguity: Contiguity, groups: Groups) -> None:
        self.contiguity = contiguity
        self.groups = groups
        self.extents = [math.prod(axis.extent for axis in group) for group in groups]
        section = contiguity.section
        self._spans: dict[tuple[Var, ...], GroupSet] = {}
        self.spans = [self._span(axes) for axes in contiguity.broadcast.varies]
        touched: Counter[Buffer] = Counter()
        for pattern in contiguity.patterns:
            touched[contiguity.access(pattern).buffer] += pattern.footprint
        self._offsets = Counter(
            (access.buffer, access.index.terms) for access in map(contiguity.access, contiguity.patterns)
        )
        self.summaries = {pattern.value: self._summary(pattern, touched) for pattern in contiguity.patterns}
        self.summary_counts = Counter(self.summaries.values())
        self.footprint = sum(summary.footprint for summary in self.summaries.values())
        self.folds = Counter(self._folds())
        self.work = self.work_of(range(len(section.values)))
        self.hoisted = Counter(
            self.spans[operand]
            for operand in {
                operand
                for value, span in zip(section.values, self.spans, strict=True)
                for operand in value.operands
                if self.spans[operand].groups
                and self.spans[operand] != span
                and not isinstance(value, FoldValue | Store)
            }
        )
        """Values that wait in registers while wider ones are computed from them."""
        self.persistent = {group for fold in self.folds if not fold.is_terminal for group in fold.folded}
        """The groups that must stay within one cluster."""
        self.terminal = {group for fold in self.folds for group in fold.folded} - self.persistent
        """The groups that only terminal reductions run along."""
        self.has_ragged_rows = any(
            guard.index.variables > set(section.axes[-1:]) for _, load in section.of_kind(Load) for guard in load.guards
        )
        """Whether rows differ in how much of them is loaded, as under a causal mask."""
        self.is_all_pairs = is_all_pairs(contiguity)
        self.loaded_bytes = sum(
            each.footprint * count for each, count in self.summary_counts.items() if not each.is_store
        )
        self._keeps: dict[Keep, KeepFeatures] = {}
        self.has_large_tables = any(summary.ignored for summary in self.summary_counts)

    def work_of(self, value_ids: Iterable[int]) -> dict[GroupSet, float]:
        """Instructions for each element, by span."""
        work: dict[GroupSet, float] = {}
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

    def keeping(self, keep: Keep) -> KeepFeatures:
        if keep not in self._keeps:
            values = self.contiguity.section.values
            bits: dict[GroupSet, float] = {}
            for value_id in keep.busiest:
                bits[self.spans[value_id]] = bits.get(self.spans[value_id], 0.0) + values[value_id].dtype.bits
            is_narrow = any(values[value_id].dtype.bits < 32 for value_id in keep.busiest)
            has_two_folds = any(fold.depth and not fold.is_terminal for fold in self.folds)
            self._keeps[keep] = KeepFeatures(
                self.work_of((*keep.repeated, *keep.kept)), bits, is_narrow and has_two_folds
            )
        return self._keeps[keep]

    def _span(self, axes: tuple[Var, ...]) -> GroupSet:
        if axes not in self._spans:
            groups = tuple(number for number, group in enumerate(self.groups) if not set(group).isdisjoint(axes))
            self._spans[axes] = GroupSet(groups, tuple(number for number in groups if self.groups[number][-1] in axes))
        return self._spans[axes]

    def _summary(self, pattern: AccessPattern, touched: Counter[Buffer]) -> AccessSummary:
        section, access = self.contiguity.section, self.contiguity.access(pattern)
        strides = dict(zip(section.axes, pattern.strides, strict=True))
        along = next((number for number, group in enumerate(self.groups) if group[-1] == pattern.fastest), None)
        run, alignment, pitch = pattern.run, pattern.alignment, None
        if along is not None:
            group = self.groups[along]
            run = min(run, _run_within(group, strides))
            outside = [stride for axis, stride in strides.items() if axis not in group and stride]
            alignment = math.gcd(alignment, *outside, run if run < self.extents[along] else 0)
            pitch = strides[self.groups[int(along == 0)][-1]] if len(self.groups) > 1 else None
        breaks = sum(_breaks(group, strides) for group in self.groups)
        spacing = 1 if self._offsets[access.buffer, access.index.terms] >= pattern.step else pattern.step
        pitch = pitch and pitch * spacing // pattern.step
        novelty = min(1.0, access.buffer.size * access.dtype.bits / 8 / touched[access.buffer])
        return AccessSummary(
            span=self.spans[pattern.value],
            bits=access.dtype.bits,
            is_store=isinstance(access, Store),
            is_atomic=isinstance(access, ScatterStore) and not access.unique,
            footprint=math.ceil(pattern.footprint * novelty),
            novelty=novelty,
            along=along,
            step=pattern.step,
            spacing=spacing,
            run=run,
            alignment=alignment,
            pitch=pitch,
            divisions=breaks + _division_count(access),
            can_stage=can_stage(section, access),
            ignored=self._ignored(pattern)
            if isinstance(access, Load) and pattern.footprint > LARGE_TABLE_BYTES
            else (),
        )

    def _ignored(self, pattern: AccessPattern) -> tuple[tuple[int, int, int], ...]:
        return tuple(
            (number, math.prod(inner.extent for inner in group[place + 1 :]), axis.extent)
            for number, group in enumerate(self.groups)
            for place, axis in reversed(list(enumerate(group)))
            if axis not in self.contiguity.broadcast.varies[pattern.value]
        )

    def _folds(self) -> list[FoldFeatures]:
        section = self.contiguity.section
        terminal, depths = section.terminal_reductions, self.contiguity.broadcast.section.fold_depths()
        families = {fold.family: (value_id, fold) for value_id, fold in section.of_kind(FoldValue)}
        varies = self.contiguity.broadcast.varies
        return [
            FoldFeatures(
                span=self._span((*varies[value_id], *fold.axes)),
                results=self._span(tuple(axis for axis in varies[value_id] if axis not in fold.axes)),
                folded=self._span(fold.axes).groups,
                words=fold.reducer.words,
                combine=combine_cost(fold),
                is_scan=isinstance(fold, ScanValue),
                is_terminal=value_id in terminal,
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
