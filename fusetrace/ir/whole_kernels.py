"""Work that is one kernel of ours, and is no section: a loop with what is around it, or a pass of a sort.

The pass that makes such a node also chooses its schedule. It then stays a step of its own until `lower`.
"""

from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from fusetrace.ir.nodes import Call, Graph, Node
from fusetrace.ir.printer import id_list


@dataclass(frozen=True, kw_only=True)
class WholeKernel(Call):
    """Its first operands are the inputs of `work`, and its first results are the outputs."""

    work: Graph = field(hash=False)
    extras: tuple[Node, ...] = ()
    """The types of its further results, which are memory for its own use."""
    aliases: tuple[tuple[int, int], ...] = ()
    """(result, operand): that result starts as that operand."""
    microseconds: float = field(default=0.0, compare=False)
    """The cost model's estimate."""

    @property
    def result_types(self) -> tuple[Node, ...]:
        return (*map(self.work.__getitem__, self.work.outputs), *self.extras)

    def expression(self) -> str:
        return f"{self.primitive} kernel {id_list(self.operands)}"

    def body_texts(self) -> list[str]:
        return [str(self.work)]


class Worker(Enum):
    """What runs all the trips of one member of a loop's batch."""

    THREAD = "thread"
    BLOCK = "block"
    GRID = "grid"
    """The batch is not divided. All blocks are on the GPU at once, and wait for each other."""


@dataclass(frozen=True, kw_only=True)
class LoopKernel(WholeKernel):
    worker: Worker
    may_exit: bool = False
    """Its last result is 1 if it met an `Exit` that was taken, and otherwise 0. The others then mean nothing."""

    def expression(self) -> str:
        return f"{super().expression()}, by {self.worker.value}s"


@dataclass(frozen=True, kw_only=True)
class Exit(Call):
    """In a `LoopKernel`, where a branch would make a callback: the kernel gives up if the operand is true."""


@dataclass(frozen=True, kw_only=True)
class Sort(Call):
    """Its result is the `count` least of its operand's unsigned integers along the last axis, in ascending order."""

    count: int


class Stage(NamedTuple):
    """Of a bitonic sort: it orders the pairs whose places differ in this `bit`, to make sorted runs of `2 ** level`."""

    level: int
    bit: int


@dataclass(frozen=True, kw_only=True)
class SortKernel(WholeKernel):
    """Some stages of the `Sort` in its work. Until the last, rows are padded to a power of two and not yet in order."""

    stages: tuple[Stage, ...]
    tile_bits: tuple[int, ...]
    """The places of a block's elements differ in these bits. A row's number follows the bits of its columns."""
    register_bits: int
    """In so many of them, those of one thread differ."""
