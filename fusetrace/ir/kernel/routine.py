"""One section as kernel IR, with all that a launch must know of it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from fusetrace.ir.caching import HashedOnce, computed_once
from fusetrace.ir.dtypes import U64, DType
from fusetrace.ir.index import Index, Var, round_up
from fusetrace.ir.kernel.ops import BoxCopyOp, KernelOp, LoopOp, walk
from fusetrace.ir.kernel.printer import format_ops, typed
from fusetrace.ir.kernel.values import Digit, Level, Ring, Space, Value, flat_layout
from fusetrace.ir.tensor_cores import TensorMap


@dataclass(frozen=True)
class Grid:
    """The threads that run a routine."""

    blocks: int
    threads: int
    cluster: int
    digits: tuple[Digit, ...]
    """Those of the block's number and of the thread's."""
    size: tuple[Var, int] | None = None
    """A variable that is given at the launch, with its value in this one."""
    grows: bool = False
    """A greater size takes more blocks."""
    minima: tuple[tuple[Var, Index, Index], ...] = ()
    """Variables that are the lesser of two indices."""
    barrier: Value | None = None
    """If the grid is resident: the output, at first zero, in which its blocks count their arrivals at barriers."""

    @property
    def thread(self) -> Digit:
        """The thread's whole number, as one digit."""
        return Digit(Var("thread", self.threads), Level.THREAD)


@dataclass(frozen=True, eq=False)
class Routine(HashedOnce):
    """One section as a device function. Each block of a kernel runs exactly one routine."""

    grid: Grid
    inputs: tuple[tuple[int, Value], ...]
    """The arrays that it only reads, each with its position among the segment's inputs."""
    outputs: tuple[Value, ...]
    index_type: DType
    body: tuple[KernelOp, ...]
    summary: tuple[str, ...]
    """Its schedule, for a reader."""
    registers: int
    """The cost model's estimate for one thread."""
    bytes_read: int
    bytes_written: int
    kind: Literal["", "matmul", "chain", "loop", "sort"] = ""
    """For its kernel's name."""
    typical_share: float = 1.0
    """The middle of the range of sizes that share its text, over its own size. No other may decide that text."""
    allocations: tuple[tuple[Value, int], ...] = ()
    """Each value in shared memory with its offset in bytes, from the `shared_memory` pass on."""
    has_barriers: bool = False
    """The `barriers` pass has run."""

    @computed_once
    def _hash(self) -> int:
        """Its names nearly always tell it from other routines, and are much quicker to hash than its ops."""
        return hash((self.grid, self.outputs, tuple(op.results for op in self.body)))

    @property
    def shared_bytes(self) -> int:
        return max((offset + allocated_bytes(value) for value, offset in self.allocations), default=0)

    @computed_once
    def tensor_maps(self) -> tuple[TensorMap, ...]:
        return tuple(dict.fromkeys(op.tensor_map for op in walk(self.body) if isinstance(op, BoxCopyOp)))

    @property
    def rereads_outputs(self) -> bool:
        """Whether its threads hand values to each other through global memory."""
        return any(output.is_phased for output in self.outputs)

    def header(self) -> Iterator[str]:
        arrays = (*(value for _, value in self.inputs), *self.outputs)
        yield f"routine({', '.join(map(typed, arrays))})"
        yield f"on {self.grid.blocks} blocks of {self.grid.threads} threads"
        yield from (f"{var} = min({first}, {second})" for var, first, second in self.grid.minima)
        yield from (f"{typed(value)} at byte {offset}" for value, offset in self.allocations)

    def __str__(self) -> str:
        return "\n".join([*self.header(), *(line for line, _ in format_ops(self.body))])


def aligned(nbytes: int) -> int:
    """Rounded up to a whole number of the widest accesses."""
    return round_up(nbytes, 16)


def allocated_bytes(value: Value) -> int:
    return aligned(value.nbytes) * (value.ring.slots if value.ring else 1)


def barriers_of(ring: Ring) -> Value:
    """Each slot has two: one says that it is full, and one that it is empty."""
    return Value(f"{ring.name}_barriers", U64, flat_layout(2 * ring.slots), Space.SHARED)


class Names:
    """Hands out names that no value of a routine has yet."""

    def __init__(self, body: Iterable[KernelOp] = ()) -> None:
        self._taken = {
            value.name
            for op in walk(body)
            for value in (*op.results, *op.reads, *(op.carries if isinstance(op, LoopOp) else ()))
        }
        self._counts: Counter[str] = Counter()

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem] + 1}"
        self._taken.add(name)
        return name
