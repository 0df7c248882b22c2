"""What the `broadcast` and `contiguity` passes find out about a section."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from fusetrace.ir.caching import HashedOnce, computed_once
from fusetrace.ir.index import Var, ceil_div
from fusetrace.ir.section import Access, Buffer, Section, StoreParts, format_value

VECTOR_BITS = 128
"""The widest access that one instruction makes."""


@dataclass(frozen=True, eq=False)
class Broadcast(HashedOnce):
    section: Section
    varies: tuple[tuple[Var, ...], ...]
    """By value id, in the order of the section's axes."""

    def __str__(self) -> str:
        rows = zip(self.section.values, self.varies, strict=True)
        return "\n".join(
            f"{' '.join(str(axis) if axis in axes else '.' * len(str(axis)) for axis in self.section.axes)}"
            f" | {format_value(value_id, value)}"
            for value_id, (value, axes) in enumerate(rows)
        )


@dataclass(frozen=True)
class AccessPattern:
    """How one load or store moves through its buffer."""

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


@dataclass(frozen=True, eq=False)
class Contiguity(HashedOnce):
    broadcast: Broadcast
    patterns: tuple[AccessPattern, ...]

    @property
    def section(self) -> Section:
        return self.broadcast.section

    def access(self, pattern: AccessPattern) -> Access:
        value = self.section.values[pattern.value]
        assert isinstance(value, Access)
        return value

    def footprint(self, kind: type[Access]) -> int:
        """The bytes that the accesses of this kind touch, together."""
        if kind not in self._footprints:
            self._footprints[kind] = self._footprint(kind)
        return self._footprints[kind]

    @computed_once
    def _footprints(self) -> dict[type[Access], int]:
        return {}

    def _footprint(self, kind: type[Access]) -> int:
        touched: dict[Buffer, list[ByteRange]] = defaultdict(list)
        for pattern in self.patterns:
            if isinstance(access := self.access(pattern), kind):
                touched[access.buffer].append(byte_range(access, pattern))
        return sum(map(joint_footprint, touched.values()))

    def __str__(self) -> str:
        lines = []
        for pattern in self.patterns:
            pairs = zip(self.section.axes, pattern.strides, strict=True)
            strides = ", ".join(f"{axis}: {'varies' if stride is None else stride}" for axis, stride in pairs)
            shape = (
                f"runs of {pattern.run} along {pattern.fastest}, aligned to {pattern.alignment}"
                if pattern.fastest
                else "no runs"
            )
            lines.append(f"{self.access(pattern).buffer.name} (v{pattern.value}): strides {{{strides}}}; {shape}")
        return "\n".join(lines)


class ByteRange(NamedTuple):
    """The bytes of a buffer between which an access stays, and how many of them it touches."""

    start: int
    stop: int
    footprint: int
    operands: tuple[int, ...] = ()
    """They tell apart two gathers."""


def byte_range(access: Access, pattern: AccessPattern) -> ByteRange:
    parts = (access.parts or 1) if isinstance(access, StoreParts) else 1
    first, size = max(access.index.low, 0), access.buffer.size
    end = size if parts > 1 else min(access.index.high + 1, size)
    bits = access.dtype.bits
    return ByteRange(first * bits // 8, ceil_div(end * bits, 8), pattern.footprint * parts, access.operands)


def joint_footprint(ranges: Iterable[ByteRange]) -> int:
    """Of some accesses of one buffer. Two that differ count as touching different bytes, as far as they can."""
    joined: list[ByteRange] = []
    for each in sorted(set(ranges)):
        if joined and each.start < joined[-1].stop:
            last = joined.pop()
            each = ByteRange(last.start, max(last.stop, each.stop), last.footprint + each.footprint)
        joined.append(each)
    return sum(min(each.footprint, max(each.stop - each.start, 0)) for each in joined)
