"""How each access moves through memory along each axis. There are no flags: only the real strides."""

import math

from fusetrace.ir.analyses import VECTOR_BITS, AccessPattern, Broadcast, Contiguity
from fusetrace.ir.index import Index, Remainder, Var, ceil_div
from fusetrace.ir.section import Access, Section


def analyse_contiguity(broadcast: Broadcast) -> Contiguity:
    accesses = broadcast.section.of_kind(Access)
    return Contiguity(broadcast, tuple(_pattern(broadcast, value_id, access) for value_id, access in accesses))


def _pattern(broadcast: Broadcast, value_id: int, access: Access) -> AccessPattern:
    axes, bits = broadcast.section.axes, access.dtype.bits
    through_positions = {
        axis for operand in _positions(broadcast.section, access) for axis in broadcast.varies[operand]
    }
    strides = {axis: None if axis in through_positions else access.index.stride(axis) for axis in axes}
    points = math.prod(axis.extent for axis in broadcast.varies[value_id])
    footprint = ceil_div(min(points, access.buffer.size) * bits, 8)

    runs = {axis: _local_run(access.index, axis) for axis in axes if axis not in through_positions}
    near = [axis for axis, (step, _) in runs.items() if 0 < step * bits < 256]
    if not near:
        return AccessPattern(value_id, tuple(strides.values()), None, 0, 1, 1, footprint)
    fastest = min(near, key=lambda axis: runs[axis][0])
    step, run = runs[fastest]
    within = {fastest}
    while strides[fastest] and (more := [axis for axis in axes if strides[axis] == (strides[fastest] or 0) * run]):
        within.add(more[0])
        run *= more[0].extent
    jumps = [factor for atom, factor in access.index.terms if atom not in within and abs(factor) != step]
    alignment = math.gcd(VECTOR_BITS // bits, *jumps, *([] if strides[fastest] else [run]))
    return AccessPattern(value_id, tuple(strides.values()), fastest, step, run, alignment, footprint)


def _positions(section: Section, access: Access) -> list[int]:
    count = len(access.variables - set(section.axes))
    return list(access.operands[len(access.operands) - count :])


def _local_run(index: Index, axis: Var) -> tuple[int, int]:
    """The step along an axis, and for how many points it holds before a remainder wraps."""
    stride = index.stride(axis)
    if stride is not None:
        return abs(stride), axis.extent
    for atom, factor in reversed(index.terms):
        if isinstance(atom, Remainder) and atom.operand.stride(axis) in (1, -1):
            return abs(factor), min(atom.divisor, axis.extent)
    return 0, 1
