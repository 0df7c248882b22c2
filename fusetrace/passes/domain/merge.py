"""Put a section's axes in memory order, and merge those that every access steps through as one."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from fusetrace.ir.index import ZERO, Index, Var, of
from fusetrace.ir.section import (
    Access,
    DotValue,
    FoldValue,
    Indexed,
    ReduceValue,
    ScanValue,
    Section,
    Store,
    Value,
    substituted,
)


def merge_axes(section: Section) -> Section:
    """Afterwards the axes are named a0, a1, ... from the outermost, and no two neighbours can be merged."""
    indices = {index for _, value in section.of_kind(Indexed) for index in _indices(value)}
    loops = {value.axes for value in section.values if isinstance(value, Store | FoldValue | DotValue)}
    ordered = {value.axes for value in section.values if isinstance(value, ScanValue | DotValue)}
    runs: list[list[Var]] = []
    for axis in _memory_order(section):
        if runs and _can_merge(runs[-1][-1], axis, indices, loops, ordered):
            runs[-1].append(axis)
        else:
            runs.append([axis])

    merged = {run[-1]: Var(f"a{number}", math.prod(axis.extent for axis in run)) for number, run in enumerate(runs)}
    # A run's innermost axis has the stride of the whole run, so it alone stands for it.
    values = {axis: of(merged[axis]) if axis in merged else ZERO for axis in section.axes}

    def renamed(value: Value) -> Value:
        if isinstance(value, Indexed):
            value = substituted(value, values)
        if isinstance(value, Store | FoldValue | DotValue):
            axes = [merged[axis] for axis in value.axes if axis in merged]
            if isinstance(value, Store | ReduceValue):
                axes.sort(key=list(merged.values()).index)
            value = replace(value, axes=tuple(axes))
        return value

    return replace(section, axes=tuple(merged.values()), values=tuple(map(renamed, section.values)))


def _indices(value: Indexed) -> list[Index]:
    return [value.index, *(guard.index for guard in value.guards)]


def _memory_order(section: Section) -> list[Var]:
    """By their strides in the largest access; stores win ties, since scattered writes cost more."""

    def rank(access: Access) -> tuple[int, bool, int]:
        span = math.prod(axis.extent for axis in section.axes if axis in access.index.variables)
        return span, isinstance(access, Store), access.dtype.bits

    largest = max((access for _, access in section.of_kind(Access)), key=rank)
    return sorted(section.axes, key=lambda axis: -(reach_of(largest.index, axis) or math.inf))


def reach_of(index: Index, axis: Var) -> float:
    """Roughly how far one step of the axis moves the index; 0 if it does not."""
    reaches: list[float] = []
    for atom, factor in index.terms:
        if isinstance(atom, Var):
            reaches.append(abs(factor) * (atom == axis))
        else:
            inner = reach_of(atom.operand, axis)
            reaches.append(abs(factor) * inner if inner < atom.divisor else abs(factor) * inner / atom.divisor)
    return min(filter(None, reaches), default=0)


def _can_merge(
    outer: Var, inner: Var, indices: Iterable[Index], loops: Iterable[Sequence[Var]], ordered: Iterable[Sequence[Var]]
) -> bool:
    return (
        all((outer in axes) == (inner in axes) for axes in loops)
        and all(axes.index(outer) + 1 == axes.index(inner) for axes in ordered if outer in axes)
        and all(steps_together(index, outer, inner) for index in indices)
    )


def steps_together(index: Index, outer: Var, inner: Var) -> bool:
    factors = dict(index.terms)
    return factors.get(outer, 0) == factors.get(inner, 0) * inner.extent and all(
        steps_together(atom.operand, outer, inner) for atom in factors if not isinstance(atom, Var)
    )
