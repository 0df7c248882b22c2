"""The ops of the kernel IR.

An op works on whole values, and its operands are broadcast along the digits that they lack. An `UnrolledOp` does not
change what the ops inside it mean. It only has a thread run all of them on one element before it starts the next.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Literal, NamedTuple

from fusetrace.ir.index import ZERO, Guard, Index, Var
from fusetrace.ir.kernel.values import Digit, Level, Ring, Value
from fusetrace.ir.nodes import Graph, Source
from fusetrace.ir.tensor_cores import TensorMap


@dataclass(frozen=True, kw_only=True)
class KernelOp:
    results: tuple[Value, ...] = ()
    operands: tuple[Value, ...] = ()
    source: Source | None = field(default=None, compare=False)

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def reads(self) -> tuple[Value, ...]:
        """Every value that it uses."""
        return self.operands


@dataclass(frozen=True, kw_only=True)
class IndexedOp(KernelOp):
    """An op that depends on where an element is."""

    index: Index = ZERO
    guards: tuple[Guard, ...] = ()
    positions: tuple[tuple[Var, Value], ...] = ()
    """The variables of its index and its guards that stand for integers which the kernel has computed."""

    @property
    def reads(self) -> tuple[Value, ...]:
        return (*self.operands, *(value for _, value in self.positions))


# Element by element


@dataclass(frozen=True, kw_only=True)
class ConstantOp(KernelOp):
    """A scalar with this bit pattern. If the result is a reducer's state, it is that reducer's identity."""

    bits: int = 0


@dataclass(frozen=True, kw_only=True)
class UnsetOp(ConstantOp):
    """Sums that their first `DotOp` overwrites, so that nothing need be put in their registers."""


@dataclass(frozen=True, kw_only=True)
class IotaOp(IndexedOp):
    """The value of `index`."""


@dataclass(frozen=True, kw_only=True)
class MaskOp(IndexedOp):
    """Whether all guards hold."""


@dataclass(frozen=True, kw_only=True)
class PositionOp(KernelOp):
    """Its operand, clamped to `[0, limit)`, so that an index may use it."""

    limit: int


@dataclass(frozen=True, kw_only=True)
class MapOp(KernelOp):
    """A row of the op table."""

    op: str
    attrs: tuple[int, ...] = ()
    is_rounded: bool = True
    """If False, a narrow float keeps the bits of a float32, for a `PackOp` to round."""
    overwrites: bool = False
    """The result takes the first operand's registers, as the sums of a `DotOp` in the background must."""


class BitField(NamedTuple):
    """`width` bits of an element of a vector, from bit `shift` on."""

    element: Index
    shift: Index
    width: int
    is_signed: bool


@dataclass(frozen=True, kw_only=True)
class PairOp(MapOp):
    """A map to bfloat16 that takes two neighbours along `digit` in one instruction. No loop runs over that digit."""

    digit: Digit
    least: int | None = None
    """If it casts integers: they are this number plus at most 7 bits, or else signed bytes."""
    bits: BitField | None = None
    """Where those bits are, if the operand is the packed vectors that hold them."""


# Changes of layout within a thread


@dataclass(frozen=True, kw_only=True)
class ExtractOp(IndexedOp):
    """Element `index` of each of the operand's vectors, or of each of its states.

    If the result is packed, it is whole vectors instead: those that start at `index`, which is less than `alignment`.
    """

    alignment: int = 1


@dataclass(frozen=True, kw_only=True)
class InsertOp(KernelOp):
    """Vectors that have each operand at its offset, and zero elsewhere."""

    offsets: tuple[Index, ...]


@dataclass(frozen=True, kw_only=True)
class PackOp(KernelOp):
    """The operand, packed."""

    rounds: bool = False


@dataclass(frozen=True, kw_only=True)
class ExchangeOp(KernelOp):
    """Transposes the four words of each packed vector with `digit`, which has four neighbouring lanes."""

    digit: Digit


@dataclass(frozen=True, kw_only=True)
class OrderOp(KernelOp):
    """Of each two of a thread's elements whose numbers differ in the bit `distance`, puts the lesser first."""

    distance: int


# Memory


class Chunk(NamedTuple):
    """The part of a vector that one instruction moves."""

    offset: int
    width: int
    may_overrun: bool = False
    """It may lie partly or wholly outside the array, and then only what is inside is loaded."""


@dataclass(frozen=True, kw_only=True)
class LoadOp(IndexedOp):
    """The vectors that start at `index` in `operands[0]`. Where a guard fails, they are `operands[1]`, or else zero.

    Without chunks it loads scalars.
    """

    chunks: tuple[Chunk, ...] = ()
    size: Index = ZERO
    """The array's number of elements."""


class PartialVector(NamedTuple):
    """How a store treats a vector of which only some elements exist: it stores those one by one."""

    is_whole: tuple[Guard, ...]
    digits: tuple[Digit, ...]
    offsets: tuple[Index, ...]
    """In terms of the digits, as are the guards."""
    exists: tuple[Guard, ...]


@dataclass(frozen=True, kw_only=True)
class StoreOp(IndexedOp):
    """Writes the vectors, scalars or states `operands[1]` at `index` in `operands[0]`.

    It does so where the guards hold, and where `operands[2]` is true if there is one.
    """

    chunks: tuple[Chunk, ...] = ()
    partial: PartialVector | None = None
    combiner: Graph | None = None
    """Makes each new element from the old one and the stored one."""
    is_atomic: bool = False
    """Other threads may combine into the same elements."""
    rank: Index = ZERO
    """For an array in `Space.CLUSTER`: the block whose copy is written."""


@dataclass(frozen=True, kw_only=True)
class CopyOp(KernelOp):
    """Moves a thread's own elements between registers and shared memory.

    With one operand, the result is a copy of it. With two, the second is copied into the first.
    """


@dataclass(frozen=True, kw_only=True)
class AsyncCopyOp(IndexedOp):
    """Starts to copy 16 bytes from `index` in `operands[1]` to `address` in the tile `operands[0]`.

    Where a guard fails, they are zeros. The team that acquires the tile next waits for them.
    """

    address: Index


@dataclass(frozen=True, kw_only=True)
class BoxCopyOp(IndexedOp):
    """Where the guards hold, has the copy engine put a box of `operands[1]` at `index` in the tile `operands[0]`."""

    tensor_map: TensorMap
    coordinates: tuple[Index, ...]


# Matrix products


@dataclass(frozen=True, kw_only=True)
class DotOp(IndexedOp):
    """Adds the product of the tiles `operands[1]` and `operands[2]` to the sums `operands[0]`.

    Where a guard fails, it overwrites the sums. A thread's four digits in their layout count its strips of rows and
    their groups of 8 columns, then two rows that are 8 apart, and two neighbouring columns.

    The left operand may instead be float32s in such a layout, which are rounded to the type of the right one. For
    tf32, the right one's terms must then be in the order of `interleaved`.
    """

    row: Index
    column: Index
    """Where in the tiles the lines of this thread's warp, or warpgroup, start."""
    depth: int
    """How many of the tiles' terms it takes."""
    strips: int = 1
    flipped: tuple[bool, bool] = (False, False)
    """For each tile: the sum runs along its lines."""
    warpgroup_columns: int = 0
    """If not 0, it runs in the background, as `wgmma`s of this width. Otherwise each warp runs `mma.sync`s."""


@dataclass(frozen=True, kw_only=True)
class AwaitOp(KernelOp):
    """Waits until all but the last `pending` of the `DotOp`s in the background are done, and gives its operands."""

    pending: int = 0


# Reductions and scans


@dataclass(frozen=True, kw_only=True)
class FoldOp(IndexedOp):
    over: tuple[Digit, ...] = ()


@dataclass(frozen=True, kw_only=True)
class AccumulateOp(FoldOp):
    """Folds elements into the state `operands[0]`, in order along digits of one thread, where the guards hold.

    The other operands are the element: one state, or its scalars. A second result has the state after each element.
    """

    is_dot: bool = False
    """The element is the product of the two other operands, and is added without being rounded."""
    is_ascending: bool = False
    """The elements' last scalars rise, so the reducer's `ascending` body may be used."""


@dataclass(frozen=True, kw_only=True)
class AbsorbOp(IndexedOp):
    """Where the guards hold, moves the state `operands[1]` into `operands[0]`, and gives what both then are.

    What is left of a sum is its rounding error, as in Kahan's summation. Of any other state, the identity is left.
    """


class Via(Enum):
    """How the threads of a fold get at each other's states."""

    REGISTERS = "registers"
    """One thread has them all."""
    SHUFFLES = "shuffles"
    SLOTS = "slots"
    """The operand is an array in shared memory, and each thread reads the states from `index` on."""
    SLOTS_BY_WARP = "slots, by warp"
    """Likewise, but each lane of a warp reads only some of them, and the warp then shuffles."""


@dataclass(frozen=True, kw_only=True)
class ReduceOp(FoldOp):
    """Folds the operand's states along digits of threads and of ranks. Every one of those threads gets the result."""

    via: Via | None = None
    """The `shared_memory` pass settles this, by cutting the op into several."""


@dataclass(frozen=True, kw_only=True)
class ScanOp(FoldOp):
    """The fold of all that precedes each state of `operands[0]`, along digits of registers and then of threads.

    It starts from `operands[1]`, or from the identity, and the second result is the fold of everything. A compensated
    sum has its rounding error as a third operand and result.
    """

    via: Via | None = None
    """As for a reduction."""
    own: Index = ZERO
    """Which of the slots is this thread's."""


# Control


@dataclass(frozen=True, kw_only=True)
class RegionOp(KernelOp):
    digit: Digit
    body: tuple[KernelOp, ...]
    guards: tuple[Guard, ...] = ()
    """It ends as soon as one of these fails."""


@dataclass(frozen=True, kw_only=True)
class UnrolledOp(RegionOp):
    """Runs its body for each value of one of a thread's own digits. What the body defines can be used after it."""


@dataclass(frozen=True, kw_only=True)
class LoopOp(RegionOp):
    """A serial loop. The carries start as the operands, become `nexts` after each trip, and end as the results."""

    carries: tuple[Value, ...] = ()
    nexts: tuple[Value, ...] = ()
    depth: int = 1
    """How many trips' loads may be under way at once. The `prefetch` pass arranges that, and leaves it at 1."""
    slot_trips: int = 0
    """Each run of this many trips uses the next slot of its rings. With 0, all trips use the same one."""
    trips: Value | None = None
    """Their number, if the kernel computes it. It is at least 1, and at most the digit's extent."""
    unroll: int = 1
    """How many trips NVIDIA's compiler is to write out together, so that their loads overlap."""

    @property
    def reads(self) -> tuple[Value, ...]:
        return (*self.operands, self.trips) if self.trips else self.operands


@dataclass(frozen=True, kw_only=True)
class WhileOp(LoopOp):
    """It runs for as long as its first carry is true. Its digit only names it."""


@dataclass(frozen=True, kw_only=True)
class ExitOp(KernelOp):
    """Ends the thread if the operand is true, which must be the same for all threads that wait for each other."""


_ONCE = Digit(Var("once", 1), Level.STEP)


@dataclass(frozen=True, kw_only=True)
class ArmOp(RegionOp):
    """One way through a `BranchOp`, whose results are then `nexts`."""

    digit: Digit = _ONCE
    nexts: tuple[Value, ...]


@dataclass(frozen=True, kw_only=True)
class BranchOp(RegionOp):
    """Its body is two `ArmOp`s. The first runs if the operand is true, which must be the same for a whole team."""

    digit: Digit = _ONCE


@dataclass(frozen=True, kw_only=True)
class TileLoopOp(LoopOp):
    """A persistent block's loop: the grid's blocks take the points of `counts` in turns."""

    counts: tuple[tuple[Digit, Index], ...]
    """From the outermost, each digit with its extent, which may depend on the launch's size."""
    band: int = 1
    """If over 1, the last digit but one runs fastest, within runs of this length."""


@dataclass(frozen=True, kw_only=True)
class TeamOp(RegionOp):
    """The warps from thread `first` on run its body, while other teams run theirs. This is warp specialisation.

    Its digit is the thread's number in the team.
    """

    name: str
    first: int
    digits: tuple[Digit, ...]
    """Those that this number is cut into."""
    registers: int = 0
    """For each thread, if not as many as the launch gives."""


@dataclass(frozen=True, kw_only=True)
class RingOp(IndexedOp):
    """Where the guards hold."""

    ring: Ring
    fills: bool
    """The team writes the ring's arrays. Otherwise it reads them."""


@dataclass(frozen=True, kw_only=True)
class AcquireOp(RingOp):
    """Waits for the next slot, until the other side has released it."""

    fences: bool = False
    """Then makes the other side's stores visible to `DotOp`s in the background.

    The side that stores could do that too, but its fence would wait for the loads that it has started ahead.
    """


@dataclass(frozen=True, kw_only=True)
class ReleaseOp(RingOp):
    """Hands the oldest slot that the team holds to the other side."""

    by: Literal["warp", "thread", "copies"] = "warp"
    """Who says so: one lane for its warp, each thread, or each thread's `AsyncCopyOp`s once they are done."""


@dataclass(frozen=True, kw_only=True)
class OpenRingOp(KernelOp):
    """Sets up a ring's barriers, which are its operand, for so many releases from each side."""

    ring: Ring
    fillers: int
    drainers: int


class Scope(Enum):
    BLOCK = "block"
    """Inside a `TeamOp`, it is only the team."""
    CLUSTER = "cluster"
    CLUSTER_ARRIVE = "cluster arrive"
    CLUSTER_WAIT = "cluster wait"
    """With the arrival, a barrier in two halves that orders no memory. After it, the other blocks have started."""
    GRID = "grid"
    """Only in a resident grid."""


@dataclass(frozen=True, kw_only=True)
class BarrierOp(KernelOp):
    """Waits for the other threads. Afterwards each sees what the others wrote before."""

    scope: Scope


class Use(NamedTuple):
    """How a phase touches an array."""

    array: Value
    writes: bool
    owner: Hashable = None
    """Uses with the same owner, unless that is None, touch each element from the same thread."""
    copy: int = 0
    loop: Var | None = None
    """The array has two copies, 0 and 1, which swap their numbers after each trip of this loop."""


@dataclass(frozen=True, kw_only=True)
class PhaseOp(KernelOp):
    """Starts a phase: work in which no thread needs what another does. It is only a note for the `barriers` pass."""

    uses: tuple[Use, ...]
    scope: Scope
    """The threads that share the arrays."""


@dataclass(frozen=True, kw_only=True)
class FenceOp(KernelOp):
    """Changes no value, and only restrains NVIDIA's compiler.

    Packed operands stay packed up to here. With no operands, all earlier loads are issued before any later work.
    """


def written_array(op: KernelOp) -> Value | None:
    return op.operands[0] if isinstance(op, StoreOp | AsyncCopyOp | BoxCopyOp) else None


def unrolled(digits: Sequence[Digit], body: Iterable[KernelOp]) -> list[KernelOp]:
    """The body for each point of these digits, the first outermost."""
    ops = list(body)
    for digit in reversed(digits):
        ops = [UnrolledOp(digit=digit, body=tuple(ops))]
    return ops


def walk(ops: Iterable[KernelOp]) -> Iterator[KernelOp]:
    """Each op, followed by those inside it."""
    for op in ops:
        yield op
        if isinstance(op, RegionOp):
            yield from walk(op.body)


def with_bodies(
    ops: Iterable[KernelOp], change: Callable[[Sequence[KernelOp]], Iterable[KernelOp]]
) -> tuple[KernelOp, ...]:
    """The ops with `change` applied to them, and before that to the body of each loop, branch and team among them."""
    inner = [
        replace(op, body=with_bodies(op.body, change)) if isinstance(op, LoopOp | BranchOp | ArmOp | TeamOp) else op
        for op in ops
    ]
    return tuple(change(inner))
