"""Takes a section with matrix products apart: two *sides* that feed tensor cores, and an epilogue that reads them.

Each part is an ordinary section, so the passes that index and lower sections serve it too. Its values keep their ids.
"""

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from fusetrace.ir.analyses import VECTOR_BITS, AccessPattern, Contiguity
from fusetrace.ir.caching import computed_once
from fusetrace.ir.dtypes import BF16, F16, F32, DType
from fusetrace.ir.index import Index, Var, flatten, of, variables_of
from fusetrace.ir.program import Rejected
from fusetrace.ir.section import (
    Access,
    Buffer,
    DotValue,
    FoldValue,
    Literal,
    Load,
    MapValue,
    Section,
    Store,
    StoreParts,
    Value,
)
from fusetrace.ir.target import Target, has_wgmma
from fusetrace.ir.tensor_cores import HARDWARE_FP8, MOST_DIMENSIONS
from fusetrace.passes.broadcast import analyse_broadcast
from fusetrace.passes.contiguity import analyse_contiguity
from fusetrace.passes.domain.merge import reach_of, steps_together
from fusetrace.passes.schedule.leading import can_lead

Group = tuple[Var, ...]
"""Axes that are tiled as one, from the outermost."""

RESULTS = "results"
"""The name of the buffer from which the epilogue loads the products."""
_MOST_PRODUCTS = 4


@dataclass(frozen=True)
class Side:
    """The operands that lie along a tile's rows, or along its columns. Several lie side by side."""

    values: tuple[int, ...]
    dtype: DType
    """In which tensor cores take them."""
    groups: tuple[Group, ...]
    """The axes that only this side has, from the innermost group."""
    needed: tuple[int, ...]
    """The values and all that they are computed from."""
    main: AccessPattern | None
    """Its largest load."""
    is_along_lines: bool
    """That load is contiguous along the side's own axes, and not along the sum."""
    is_plain: bool
    """Each value is a load of aligned, contiguous rows, which can be copied as they are."""

    @property
    def is_transposed(self) -> bool:
        return self.is_along_lines and self.dtype.bits == 16


@dataclass(frozen=True)
class Parts:
    contiguity: Contiguity
    sides: tuple[Side, Side]
    """The first has one value, which every product takes."""
    batch: tuple[Group, ...]
    depth: Group
    """The summed axes."""
    part: Var | None
    """The batch axis that says which part of the sum is wanted."""
    results: tuple[int, ...]
    """For each value of the second side, its product as it leaves the tensor cores."""
    sums: DType

    @property
    def section(self) -> Section:
        return self.contiguity.section

    @property
    def groups(self) -> tuple[Group, ...]:
        """Those of the epilogue."""
        return (*self.sides[1].groups, *self.sides[0].groups, *self.batch)

    @property
    def result_dtype(self) -> DType:
        return self.section.values[self.results[0]].dtype

    @computed_once
    def leading(self) -> Group | None:
        """The group whose extent is given at the launch, so that the kernel serves other numbers of rows."""
        outermost = (*self.batch, self.sides[0].groups[-1], self.sides[1].groups[-1], self.depth)
        return next((group for group in outermost if group[0] != self.part and can_lead(self.section, group[0])), None)

    @computed_once
    def epilogue(self) -> Contiguity:
        section, varies = self.section, self.contiguity.broadcast.varies
        axes = tuple(axis for axis in section.axes if axis not in self.depth)
        size = math.prod(axis.extent for axis in axes)
        buffer = Buffer(RESULTS, self.result_dtype, size * len(self.results), is_tile=True)
        loads = {
            value_id: Load(dtype=buffer.dtype, buffer=buffer, index=position_in(varies[value_id]) + number * size)
            for number, value_id in enumerate(self.results)
        }
        needed = section.upstream((value_id for value_id, _ in section.of_kind(Store)), loads.__contains__)
        values = [loads.get(value_id, value) for value_id, value in enumerate(only(section, needed))]
        return analysed(replace(section, axes=axes, values=tuple(values)))


def analysed(section: Section) -> Contiguity:
    return analyse_contiguity(analyse_broadcast(section))


def only(section: Section, value_ids: Iterable[int]) -> list[Value]:
    """The section's values, with all but these replaced by a literal that nothing uses."""
    kept = set(value_ids)
    return [value if each in kept else Literal(dtype=value.dtype, bits=0) for each, value in enumerate(section.values)]


def position_in(axes: Sequence[Var]) -> Index:
    return flatten([of(axis) for axis in axes], [axis.extent for axis in axes])


def extent_of(group: Iterable[Var]) -> int:
    return math.prod(axis.extent for axis in group)


def stride_along(index: Index, group: Group) -> int | None:
    """What one step of the group's position adds, if that is always the same."""
    stride, position = index.stride(group[-1]), position_in(group)
    is_even = stride is not None and all(index.stride(axis) == (position * stride).stride(axis) for axis in group)
    return stride if is_even else None


def alignment_along(access: Access, group: Group) -> int:
    """The widest vector, in elements, to which every row of the access along the group is aligned."""
    others = (
        factor
        for atom, factor in access.index.terms
        if variables_of(atom).isdisjoint(group) or not isinstance(atom, Var)
    )
    inner = next(
        (index for index in range(len(group), 0, -1) if stride_along(access.index, group[index - 1 :]) != 1), 0
    )
    breaks = [extent_of(group[inner:]), *(access.index.stride(axis) or 0 for axis in group[:inner])] if inner else []
    return math.gcd(VECTOR_BITS // access.dtype.bits, access.index.constant, *others, *breaks)


def take_apart(contiguity: Contiguity, target: Target) -> Parts | Rejected:
    section, varies = contiguity.section, contiguity.broadcast.varies
    dots = dict(section.of_kind(DotValue))
    first = next(iter(dots.values()))
    shared = next((side for side in (0, 1) if len({dot.operands[side] for dot in dots.values()}) == 1), None)
    if shared is None or len({(dot.axes, dot.formats, dot.index, varies[each]) for each, dot in dots.items()}) > 1:
        return Rejected("its products do not share an operand and their axes")
    if len(dots) > _MOST_PRODUCTS:
        return Rejected(f"a tile would hold more than {_MOST_PRODUCTS} products")
    operands = [first.operands[shared]], [dot.operands[1 - shared] for dot in dots.values()]
    behind = section.upstream([*operands[0], *operands[1]])
    if any(isinstance(section.values[each], FoldValue | DotValue) for each in behind):
        return Rejected("a product's operand needs a reduction or another product")
    stores = [value_id for value_id, _ in section.of_kind(Store)]
    if any(set(first.axes) & set(varies[each]) for each in section.upstream(stores, dots.__contains__)):
        return Rejected("some of its work runs along the axis that its product sums")

    spans = [{axis for each in values for axis in varies[each]} - set(first.axes) for values in operands]
    own = spans[0] - spans[1], spans[1] - spans[0]
    part = next(iter(first.index.variables), None)
    if not (own[0] and own[1]) or (part and first.index != of(part)):
        return Rejected("its product has one row or one column")
    batch = tuple((axis,) for axis in section.axes if axis not in (*own[0], *own[1], *first.axes))
    formats = [first.formats[shared], first.formats[1 - shared]]
    if formats[0] in HARDWARE_FP8 and not has_wgmma(target):
        formats = [BF16, BF16]
    elif formats[0] == F32 and (narrow := _widened_from(section, [*operands[0], *operands[1]])):
        formats = [narrow, narrow]
        for values in operands:
            values[:] = (section.values[each].operands[0] for each in values)
    left, right = (_side(contiguity, *each, first.axes, batch) for each in zip(operands, formats, own, strict=True))
    return Parts(contiguity, (left, right), batch, first.axes, part, _results(section, dots), first.dtype)


def _widened_from(section: Section, value_ids: Iterable[int]) -> DType | None:
    """The 16-bit type of which all these values are casts. Its products are the same, and twice as fast."""
    values = [section.values[each] for each in value_ids]
    if not all(isinstance(value, MapValue) and value.op == "convert" for value in values):
        return None
    sources = {section.values[value.operands[0]].dtype for value in values}
    return next((dtype for dtype in (BF16, F16) if sources == {dtype}), None)


def _results(section: Section, dots: Collection[int]) -> tuple[int, ...]:
    """Sums that are only rounded to 16 bits are rounded first, and then take half the room."""
    casts = []
    for dot in dots:
        (user, value), *others = ((each, value) for each, value in enumerate(section.values) if dot in value.operands)
        if not others and isinstance(value, MapValue) and value.op == "convert" and value.dtype in (BF16, F16):
            casts.append(user)
    is_alike = len(casts) == len(dots) and len({section.values[each].dtype for each in casts}) == 1
    return tuple(casts if is_alike and section.values[next(iter(dots))].dtype == F32 else dots)


def _side(
    contiguity: Contiguity, values: list[int], dtype: DType, axes: set[Var], depth: Group, batch: tuple[Group, ...]
) -> Side:
    section = contiguity.section
    needed = section.upstream(values)
    patterns = (pattern for pattern in contiguity.patterns if pattern.value in needed)
    main = max(patterns, key=lambda pattern: pattern.footprint, default=None)
    loads = [load for each in values if isinstance(load := section.values[each], Load) and load.dtype == dtype]
    groups = _grouped(section, axes, loads, contiguity.access(main) if main else None)
    is_along_lines = main is not None and main.fastest in axes
    contiguous = groups[0] if is_along_lines else depth
    is_plain = len(loads) == len(values) and all(_has_rows(load, contiguous, (depth, *groups), batch) for load in loads)
    is_plain &= not is_along_lines or dtype.bits == 16
    return Side(tuple(values), dtype, groups, tuple(needed), main, is_along_lines, is_plain)


def _grouped(section: Section, axes: set[Var], loads: Sequence[Load], main: Access | None) -> tuple[Group, ...]:
    """The axes in memory order, cut wherever a fold or a copy tells two neighbours apart."""
    accesses = [*([main] if main else []), *(access for _, access in section.of_kind(Access))]
    guide = next((access for access in accesses if axes <= access.index.variables), None)
    ordered = [axis for axis in section.axes if axis in axes]
    ordered.sort(key=lambda axis: -reach_of(guide.index, axis) if guide else 0)
    loops = [value.axes for value in section.values if isinstance(value, FoldValue | StoreParts)]
    groups = [[ordered[0]]]
    for outer, inner in itertools.pairwise(ordered):
        is_one = all((outer in each) == (inner in each) for each in loops)
        if is_one and all(steps_together(load.index, outer, inner) for load in loads):
            groups[-1].append(inner)
        else:
            groups.append([inner])
    return tuple(map(tuple, reversed(groups)))


def _has_rows(load: Load, contiguous: Group, spanned: Sequence[Group], batch: Sequence[Group]) -> bool:
    """Whether the copy engine can follow the load."""
    vector = VECTOR_BITS // load.dtype.bits
    others = [group for group in (*spanned, *batch) if group != contiguous]
    strides = [stride_along(load.index, group) for group in others if group in spanned or group[0] in load.variables]
    if load.guards or load.operands or stride_along(load.index, contiguous) != 1 or len(strides) >= MOST_DIMENSIONS:
        return False
    return load.index.constant % vector == 0 and all(
        stride and stride > 0 and stride % vector == 0 for stride in strides
    )
