"""How each access moves through memory along each axis. There are no flags: only the real strides."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from fusetrace.ir.index import Index, Remainder, Var
from fusetrace.ir.section import Access, Buffer, Section, StoreParts
from fusetrace.passes.broadcast import Broadcast

VECTOR_BITS = 128
"""The widest access that one instruction makes."""


@dataclass(frozen=True)
class Walk:
    """How one load or store walks its buffer."""

    value: int
    strides: tuple[int | None, ...]
    """In elements, for each axis of the section; None where the step is not constant."""
    fastest: Var | None
    """The axis with the smallest step, if neighbours along it share a 32-byte sector."""
    step: int
    """That smallest step."""
    run: int
    """How many points along the fastest axis, and the axes that continue it, keep that step."""
    alignment: int
    """The largest power of two, up to a full vector, that divides the distance between the starts of runs."""
    footprint: int
    """The bytes that it touches."""


@dataclass(frozen=True)
class Contiguity:
    broadcast: Broadcast
    walks: tuple[Walk, ...]

    @property
    def section(self) -> Section:
        return self.broadcast.section

    def access(self, walk: Walk) -> Access:
        value = self.section.values[walk.value]
        assert isinstance(value, Access)
        return value

    def footprint(self, kind: type[Access]) -> int:
        """The bytes that the accesses of this kind touch, together."""
        touched: dict[Buffer, list[Reach]] = defaultdict(list)
        for walk in self.walks:
            if isinstance(access := self.access(walk), kind):
                touched[access.buffer].append(reach(access, walk))
        return sum(map(joint_footprint, touched.values()))

    def __str__(self) -> str:
        lines = []
        for walk in self.walks:
            pairs = zip(self.section.axes, walk.strides, strict=True)
            strides = ", ".join(f"{axis}: {'varies' if stride is None else stride}" for axis, stride in pairs)
            shape = (
                f"runs of {walk.run} along {walk.fastest}, aligned to {walk.alignment}" if walk.fastest else "no runs"
            )
            lines.append(f"{self.access(walk).buffer.name} (v{walk.value}): strides {{{strides}}}; {shape}")
        return "\n".join(lines)


class Reach(NamedTuple):
    """The bytes of a buffer between which an access stays, and how many of them it touches."""

    start: int
    stop: int
    footprint: int
    operands: tuple[int, ...] = ()
    """They tell apart two gathers."""


def reach(access: Access, walk: Walk) -> Reach:
    parts = (access.parts or 1) if isinstance(access, StoreParts) else 1
    first, size = max(access.index.low, 0), access.buffer.size
    end = size if parts > 1 else min(access.index.high + 1, size)
    bits = access.dtype.bits
    return Reach(first * bits // 8, -(-end * bits // 8), walk.footprint * parts, access.operands)


def joint_footprint(reaches: Iterable[Reach]) -> int:
    """Of some accesses of one buffer. Unequal ones are taken to touch different bytes, as far as there is room."""
    joined: list[Reach] = []
    for each in sorted(set(reaches)):
        if joined and each.start < joined[-1].stop:
            last = joined.pop()
            each = Reach(last.start, max(last.stop, each.stop), last.footprint + each.footprint)
        joined.append(each)
    return sum(min(each.footprint, max(each.stop - each.start, 0)) for each in joined)


def analyse_contiguity(broadcast: Broadcast) -> Contiguity:
    accesses = broadcast.section.of_kind(Access)
    return Contiguity(broadcast, tuple(_walk(broadcast, value_id, access) for value_id, access in accesses))


def _walk(broadcast: Broadcast, value_id: int, access: Access) -> Walk:
    axes, bits = broadcast.section.axes, access.dtype.bits
    through_positions = {
        axis for operand in _positions(broadcast.section, access) for axis in broadcast.varies[operand]
    }
    strides = {axis: None if axis in through_positions else access.index.stride(axis) for axis in axes}
    points = math.prod(axis.extent for axis in broadcast.varies[value_id])
    footprint = -(-min(points, access.buffer.size) * bits // 8)

    runs = {axis: _local_run(access.index, axis) for axis in axes if axis not in through_positions}
    near = [axis for axis, (step, _) in runs.items() if 0 < step * bits < 256]
    if not near:
        return Walk(value_id, tuple(strides.values()), None, 0, 1, 1, footprint)
    fastest = min(near, key=lambda axis: runs[axis][0])
    step, run = runs[fastest]
    within = {fastest}
    while strides[fastest] and (more := [axis for axis in axes if strides[axis] == (strides[fastest] or 0) * run]):
        within.add(more[0])
        run *= more[0].extent
    jumps = [factor for atom, factor in access.index.terms if atom not in within and abs(factor) != step]
    alignment = math.gcd(VECTOR_BITS // bits, *jumps, *([] if strides[fastest] else [run]))
    return Walk(value_id, tuple(strides.values()), fastest, step, run, alignment, footprint)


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
