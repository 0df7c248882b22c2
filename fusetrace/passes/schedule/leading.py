"""The leading axis, such as a batch, whose extent may change from call to call without changing the kernel.

A section is scheduled at a *nominal* extent, which a whole range of real ones share, and the schedule is then
stretched to fit. The index pass leaves the real extent out of the code.
"""

import math
from dataclasses import replace

from fusetrace.ir.index import Var, ceil_div, of
from fusetrace.ir.schedule import Schedule, greatest_shift
from fusetrace.ir.section import Access, Buffer, FoldValue, Indexed, Section, Store, StoreParts, Value, substituted
from fusetrace.ir.target import MIB

_SHORTEST_ROUNDED = 1024
"""Below this, how the axis divides among the SMs matters too much to ignore."""
_RANGE = 4
"""Extents from one power of this to the next share a schedule."""
_SATURATING_BYTES = 256 * MIB
"""So do all at which the largest array exceeds this."""


def leading_axis(section: Section) -> Var | None:
    """The outermost axis, if it can lead."""
    return section.axes[0] if section.axes and can_lead(section, section.axes[0]) else None


def can_lead(section: Section, axis: Var) -> bool:
    """Whether no stride, guard or persistent fold depends on the axis's extent."""
    for _, value in section.of_kind(Indexed):
        if any(axis in guard.index.variables for guard in value.guards):
            return False
        if isinstance(value, Access) and axis in value.index.variables:
            (slowest, stride), *_ = value.index.terms
            if slowest != axis or stride < 0:
                return False
    return axis not in section.persistent_axes


def growing_buffers(section: Section, axis: Var) -> tuple[Buffer, ...]:
    return tuple(
        dict.fromkeys(access.buffer for _, access in section.of_kind(Access) if axis in access.index.variables)
    )


def nominal_extent(section: Section, axis: Var) -> int:
    """It is the least extent of its range, since too much parallelism does less harm than too little."""
    growing = growing_buffers(section, axis)
    unit_bits = max((buffer.size * buffer.dtype.bits // axis.extent for buffer in growing), default=0)
    extent = _SHORTEST_ROUNDED
    while extent * _RANGE <= axis.extent and extent * unit_bits < 8 * _SATURATING_BYTES:
        extent *= _RANGE
    return extent


def typical_share(section: Section) -> float:
    """The middle of the leading extent's range, over that extent."""
    axis = leading_axis(section)
    if axis is None or axis.extent < _SHORTEST_ROUNDED:
        return 1.0
    return math.sqrt(_RANGE) * nominal_extent(section, axis) / axis.extent


def at_nominal_extent(section: Section) -> Section | None:
    """The section as it is scheduled, or None if that is as it stands."""
    axis = leading_axis(section)
    if axis is None or axis.extent < _SHORTEST_ROUNDED:
        return None
    growing = growing_buffers(section, axis)
    extent = nominal_extent(section, axis)
    nominal = Var(axis.name, extent)

    def resized(buffer: Buffer) -> Buffer:
        return replace(buffer, size=buffer.size * nominal.extent // axis.extent) if buffer in growing else buffer

    def moved(value: Value) -> Value:
        if isinstance(value, Indexed):
            value = substituted(value, {axis: of(nominal)})
        if isinstance(value, Access):
            value = replace(value, buffer=resized(value.buffer))
        if isinstance(value, StoreParts) and value.parts == axis.extent:
            buffer = replace(value.buffer, size=value.buffer.size // axis.extent * extent)
            value = replace(value, parts=extent, buffer=buffer)
        if isinstance(value, Store | FoldValue):
            value = replace(value, axes=_with_axis(value.axes, nominal))
        return value

    inputs, outputs = (tuple(map(resized, buffers)) for buffers in (section.inputs, section.outputs))
    return Section(_with_axis(section.axes, nominal), inputs, outputs, tuple(map(moved, section.values)))


def stretched(schedule: Schedule, section: Section, fewest_steps: int) -> Schedule:
    """A schedule for the nominal extent, with as many blocks as the real one needs.

    Along a reduction it gets steps instead, so that the number of partial results stays the same, unless each
    position of the axis has a part of its own.
    """
    axis = section.axes[0]
    is_folded = any(axis in fold.axes for _, fold in section.of_kind(FoldValue))
    tilings = []
    for number, tiling in enumerate(schedule.tilings):
        nominal_extent = tiling.axes[0].extent
        tiling = replace(tiling, axes=_with_axis(tiling.axes, axis))
        needed = tiling.extent + greatest_shift(schedule, number)
        if axis in tiling.axes and is_folded and tiling.block != nominal_extent:
            tiling = replace(tiling, step=max(fewest_steps, ceil_div(needed * tiling.step, tiling.covered)))
        elif axis in tiling.axes:
            tiling = replace(tiling, block=ceil_div(needed * tiling.block, tiling.covered))
        tilings.append(tiling)
    return replace(schedule, tilings=tuple(tilings))


def _with_axis(axes: tuple[Var, ...], new: Var) -> tuple[Var, ...]:
    return tuple(new if axis.name == new.name else axis for axis in axes)
