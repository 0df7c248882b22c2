"""A scheduled section with every address, guard and vector width derived."""

from dataclasses import dataclass
from textwrap import indent

from fusetrace.ir.caching import HashedOnce
from fusetrace.ir.index import Guard, Index, Var
from fusetrace.ir.loops import Loops
from fusetrace.ir.schedule import Scheduled
from fusetrace.ir.section import Buffer, Section
from fusetrace.ir.tensor_cores import OperandTile, TensorMap


@dataclass(frozen=True)
class VectorAccess:
    """A short stretch of memory that one thread reads or writes whole. Its elements are at `base + offset`."""

    buffer: Buffer
    base: Index
    elements: tuple[Var, ...]
    """The loop variables that move within the vector."""
    members: tuple[tuple[int, Index], ...]
    """Each access's value id, with its offset."""
    chunks: tuple[tuple[int, int], ...]
    """(offset, elements) of each instruction."""
    guards: tuple[Guard, ...]
    """They are the same for all its elements. Where one fails, no element is needed."""
    is_exact: bool = True
    """Where the guards hold, so do the members' own, and each chunk is within the buffer."""
    realign: int = 0
    """If not 0, `base` may be anywhere: the vector is cut out of aligned chunks of this many elements."""

    @property
    def span(self) -> int:
        return max(offset + width for offset, width in self.chunks)

    @property
    def width(self) -> int:
        return max(width for _, width in self.chunks)

    def __str__(self) -> str:
        members = ", ".join(f"v{value_id} at +{offset}" for value_id, offset in self.members)
        condition = f" if {' and '.join(map(str, self.guards))}" if self.guards else ""
        size = f"{len(self.chunks)} x {self.width * self.buffer.dtype.bits / 8:g} bytes"
        return f"{self.buffer.name}[{self.base}]{condition}: {size}{', realigned' if self.realign else ''}; {members}"


@dataclass(frozen=True)
class StagedCopy:
    """The block copies between global memory (`outside`) and a tile in shared memory (`inside`).

    Both accesses have the same vectors and chunks.
    """

    is_store: bool
    loops: tuple[Var, ...]
    outside: VectorAccess
    inside: VectorAccess
    guards: tuple[Guard, ...]
    """Which elements of `outside` exist."""

    def __str__(self) -> str:
        return f"{self.outside}\n  {'from' if self.is_store else 'to'} {self.inside}"


@dataclass(frozen=True, eq=False)
class Addressed(HashedOnce):
    scheduled: Scheduled
    loops: Loops
    section: Section
    """The scheduled section, with its indices and guards in terms of loop variables."""
    levels: tuple[tuple[Var, ...], ...]
    """For each value, the serial and unrolled variables that it varies over, in nesting order."""
    vectors: tuple[VectorAccess, ...]
    copies: tuple[StagedCopy, ...]
    is_wide: bool
    """Some index needs 64 bits."""

    def __str__(self) -> str:
        axes = (f"{axis} = {index}" for axis, index in self.loops.axis_values().items())
        return "\n".join([*self.loops.legend(), *axes, *map(str, self.copies), *map(str, self.vectors)])


@dataclass(frozen=True)
class BoxCopy:
    """The copy engine fetches a box of a tensor map, and puts it at `address` in an operand's tile."""

    value: int
    """The load that it stands for."""
    tensor_map: TensorMap
    coordinates: tuple[Index, ...]
    address: Index

    def __str__(self) -> str:
        box = " x ".join(map(str, self.tensor_map.box))
        return f"{box} of in{self.tensor_map.buffer} at ({', '.join(map(str, self.coordinates))}); v{self.value}"


@dataclass(frozen=True)
class Operand:
    """How one side's tile gets into shared memory: in boxes, or computed by threads."""

    buffer: Buffer
    tile: OperandTile
    boxes: tuple[BoxCopy, ...] = ()
    loader: Addressed | None = None

    def __str__(self) -> str:
        return "\n".join([f"{self.buffer.name}:", indent(str(self.loader or "\n".join(map(str, self.boxes))), "  ")])


@dataclass(frozen=True, eq=False)
class AddressedMatmul(HashedOnce):
    """A section with matrix products. Its prologues and its epilogue are sections that store and load tiles."""

    scheduled: Scheduled
    operands: tuple[Operand, Operand]
    """That of the tile's rows, and that of its columns."""
    results: Buffer
    """The tile of the finished products. Its rows are padded."""
    epilogue: Addressed

    @property
    def section(self) -> Section:
        return self.scheduled.section

    @property
    def teams(self) -> tuple[Addressed, ...]:
        return (*(operand.loader for operand in self.operands if operand.loader), self.epilogue)

    def __str__(self) -> str:
        return "\n".join([*map(str, self.operands), "epilogue:", indent(str(self.epilogue), "  ")])


@dataclass(frozen=True, eq=False)
class AddressedChain(HashedOnce):
    """A chain's section, with the tiles that its loads are fetched into. Tensor cores fix all other addresses."""

    scheduled: Scheduled
    operands: tuple[Operand, ...]

    @property
    def section(self) -> Section:
        return self.scheduled.section

    def __str__(self) -> str:
        return "\n".join(map(str, self.operands))
