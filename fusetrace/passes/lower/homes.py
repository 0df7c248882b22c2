"""Where a loop's or a sort's kernel keeps an array."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fusetrace.ir.index import ZERO, Guard, Index, Var, constant, row_major_strides, weighted_sum
from fusetrace.ir.kernel.ops import Use
from fusetrace.ir.kernel.values import Space, Value, flat_layout
from fusetrace.ir.nodes import Node, Shape
from fusetrace.passes.domain.axes import Coordinates
from fusetrace.passes.lower.emitter import Emitter


@dataclass(frozen=True)
class InRegisters:
    """Each thread has every element along `axes`. The other coordinates do not vary within it."""

    axes: tuple[int, ...]
    shape: Shape
    values: tuple[Value, ...]
    """In row-major order."""

    def read(self, emitter: Emitter, at: Coordinates) -> Value:
        """Registers have no addresses, so a coordinate that is not constant selects among them."""
        extents = [self.shape[axis] for axis in self.axes]
        chosen = None
        for value, point in zip(self.values, itertools.product(*map(range, extents)), strict=True):
            if all(at[axis].low <= each <= at[axis].high for axis, each in zip(self.axes, point, strict=True)):
                guards = [Guard(at[axis], each, each + 1) for axis, each in zip(self.axes, point, strict=True)]
                chosen = value if chosen is None else emitter.where(guards, value, chosen)
        return chosen or self.values[0]


@dataclass(frozen=True)
class InMemory:
    array: Value
    shape: Shape
    strides: tuple[int, ...]
    start: Index = ZERO
    writer: tuple[Guard, ...] = ()
    """Where several workers compute the same values, these hold for the one that writes them."""
    copies: tuple[int, ...] = (0,)
    loop: Var | None = None
    """As for a `Use`. It is one of these copies."""

    def _place(self, at: Coordinates) -> tuple[Index, list[Guard]]:
        bounds = [Guard(index, 0, extent) for index, extent in zip(at, self.shape, strict=True)]
        return weighted_sum([(self.start, 1), *zip(at, self.strides, strict=True)]), bounds

    def read(self, emitter: Emitter, at: Coordinates, owner: Hashable = None) -> Value:
        if self.array.is_phased:
            emitter.uses += (Use(self.array, False, owner, copy, self.loop) for copy in self.copies)
        return emitter.load(self.array, *self._place(at))

    def write(
        self, emitter: Emitter, at: Coordinates, value: Value, guards: Sequence[Guard], owner: Hashable = None,
        masks: Sequence[Value] = (), **traits: Any,
    ) -> None:  # fmt: skip
        if self.array.is_phased:
            emitter.uses += (Use(self.array, True, owner, copy, self.loop) for copy in self.copies)
        address, bounds = self._place(at)
        emitter.store(self.array, address, value, [*guards, *bounds, *self.writer], *masks, **traits)


Home = InRegisters | InMemory


def parameter(name: str, node: Node, *, is_phased: bool = False) -> InMemory:
    """A row-major array that the launch is given."""
    array = Value(name, node.dtype, flat_layout(node.size), Space.GLOBAL, is_phased=is_phased)
    return InMemory(array, node.shape, row_major_strides(node.shape))


def points(shape: Shape, given: Mapping[int, Index]) -> Iterator[Coordinates]:
    """In row-major order, each point that has the given coordinates."""
    choices = ([given[axis]] if axis in given else map(constant, range(extent)) for axis, extent in enumerate(shape))
    return itertools.product(*choices)
