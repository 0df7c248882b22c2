"""The values of the kernel IR. Each is a small array, with an element type, a layout and a memory space."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum

from fusetrace.ir.caching import computed_once
from fusetrace.ir.dtypes import DType
from fusetrace.ir.index import Index, Var, ceil_div, flatten, of
from fusetrace.ir.nodes import Reducer
from fusetrace.ir.tensor_cores import OperandTile


class Level(Enum):
    """What tells apart the elements that differ in one digit."""

    STEP = "step"
    """The trip of a serial loop."""
    BLOCK = "block"
    RANK = "rank"
    """The block within a cluster."""
    THREAD = "thread"
    REGISTER = "register"
    """Which of a thread's vectors."""
    VECTOR = "vector"
    """The element within a vector."""
    ADDRESS = "address"
    """The place in an array in memory, which any thread may reach."""


@dataclass(frozen=True)
class Digit:
    """One coordinate of a value's elements. A section's axes are cut into digits, as a number is."""

    var: Var
    level: Level
    stride: int = 1
    """What one step of the digit adds to the number of the block or the thread, or to the address."""

    @property
    def is_in_thread(self) -> bool:
        return self.level is Level.REGISTER or self.level is Level.VECTOR

    def __str__(self) -> str:
        return f"{self.var}<{self.var.extent}"


@dataclass(frozen=True)
class Layout:
    """Where each element of a value is. The value is the same all along a digit that its layout lacks."""

    digits: tuple[Digit, ...] = ()
    """From the outermost. A thread's own elements are in row-major order."""

    @computed_once
    def in_thread(self) -> tuple[Digit, ...]:
        return tuple(digit for digit in self.digits if digit.is_in_thread)

    def at(self, level: Level) -> tuple[Digit, ...]:
        return tuple(digit for digit in self.digits if digit.level is level)

    def without(self, digits: Iterable[Digit]) -> "Layout":
        dropped = set(digits)
        return Layout(tuple(digit for digit in self.digits if digit not in dropped))

    def with_vector(self, width: int) -> "Layout":
        """With a last digit for this many elements that lie side by side in memory."""
        return Layout((*self.digits, Digit(Var("element", width), Level.VECTOR)))

    def __str__(self) -> str:
        return ", ".join(map(str, self.digits))


def flat_layout(size: int) -> Layout:
    return Layout((Digit(Var("address", size), Level.ADDRESS),))


def volume(digits: Iterable[Digit]) -> int:
    return math.prod(digit.var.extent for digit in digits)


def point_number(digits: Sequence[Digit]) -> Index:
    """The row-major number of a point of these digits."""
    return flatten([of(digit.var) for digit in digits], [digit.var.extent for digit in digits])


class Space(Enum):
    REGISTERS = "registers"
    SHARED = "shared"
    CLUSTER = "cluster"
    """Shared memory that the other blocks of the cluster write to."""
    GLOBAL = "global"


@dataclass(frozen=True)
class Ring:
    """Copies of some shared arrays, which some teams fill in turn and another drains in the same order."""

    name: str
    slots: int
    loop: Var | None = None
    """That whose trips each take a slot. By default it is the innermost that has `slot_trips`."""


@dataclass(frozen=True)
class Value:
    """One op defines a value in registers, and it never changes. A value in memory is written by stores."""

    name: str
    """No other value of its routine has it."""
    element: DType | Reducer
    """A scalar, or a reducer's state: one scalar for each of the reducer's results."""
    layout: Layout
    space: Space = Space.REGISTERS
    is_packed: bool = False
    """In registers, its elements lie as they do in memory, so that two bfloat16s share a word."""
    ring: Ring | None = None
    """In shared memory, it has a copy in each slot of this. An op means the one that its team last acquired."""
    tile: OperandTile | None = None
    """In shared memory, it is an operand of tensor cores, and its addresses are swizzled."""
    is_phased: bool = False
    """In memory, each `PhaseOp` says how it is used until the next."""

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def dtype(self) -> DType:
        assert isinstance(self.element, DType), f"{self.name} holds a reducer's states"
        return self.element

    @property
    def reducer(self) -> Reducer:
        assert isinstance(self.element, Reducer), f"{self.name} holds scalars"
        return self.element

    @property
    def is_in_shared_memory(self) -> bool:
        return self.space is Space.SHARED or self.space is Space.CLUSTER

    @property
    def is_per_thread(self) -> bool:
        """Whether each element belongs to one thread, so that threads need no barrier to use it."""
        return not self.layout.at(Level.ADDRESS)

    @property
    def nbytes(self) -> int:
        """What one copy of it takes in a block's memory. A thread's own elements take whole words."""
        bits = self.element.bits if isinstance(self.element, DType) else 32 * self.element.words
        if not self.is_per_thread:
            return ceil_div(volume(self.layout.digits) * bits, 8)
        words = ceil_div(volume(self.layout.in_thread) * bits, 32)
        return 4 * words * volume(self.layout.without(self.layout.in_thread).digits)

    def __str__(self) -> str:
        return f"%{self.name}"
