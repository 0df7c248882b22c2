"""A chain: matrix products, work on their results, and the products and reductions of those, as one kernel.

The first products are its *sources*, and their results its *square*, which exists only a tile at a time. The sums over
the square are its *sinks*. A block keeps some rows of the square, and walks along its columns.
"""

from dataclasses import dataclass
from typing import NamedTuple

from fusetrace.ir.index import Var
from fusetrace.ir.nodes import Call, Shape
from fusetrace.ir.printer import id_list
from fusetrace.ir.section import Section


class Span(NamedTuple):
    """The tiles of columns that a block walks. These are the ids of int32 values that a tile of rows shares."""

    first: int
    length: int
    """At least 1."""
    plain_first: int
    plain_stop: int
    """The tiles between these two are whole, and the masks are true all over them."""


@dataclass(frozen=True, eq=False)
class ChainSection(Section):
    """A maximum that another sink reads is a *running* one. That sink is linear in a `shifted_exp2` of it."""

    square_axes: tuple[Var, ...]
    rows: Var
    """With an extent of 1, it is not among the axes."""
    columns: Var
    summed: tuple[Var, ...]
    """What every sink sums over. Without the columns, each block makes a tile of the square's own shape."""
    tile: tuple[int, int]
    """The rows and the columns of the square that a block has at once."""
    span: Span | None = None
    """If the columns are summed. The others count for nothing."""
    masks: tuple[int, ...] = ()
    parts: int = 1
    """If over 1, the spans and the results vary along the axis `part` too."""

    @property
    def part(self) -> Var:
        return Var("part", self.parts)

    @property
    def sums_columns(self) -> bool:
        return self.columns in self.summed

    def __str__(self) -> str:
        tiles = f"in tiles of {self.tile[0]} along {self.rows} and {self.tile[1]} along {self.columns}"
        if self.span:
            first, length, plain_first, plain_stop = (f"v{each}" for each in self.span)
            tiles += f"; {length} of those from {first} on, without masks from {plain_first} to {plain_stop}"
        return f"{super().__str__()}\n{tiles}"


@dataclass(frozen=True, kw_only=True)
class Chain(Call):
    """One kernel of ours. Its operands are its section's inputs, and its results are the outputs."""

    section: ChainSection
    shapes: tuple[Shape, ...]
    """Those of the results."""
    notes: tuple[str, ...] = ()
    """For `explain()`."""

    def expression(self) -> str:
        return f"chain {id_list(self.operands)}"

    def body_texts(self) -> list[str]:
        return [str(self.section)]
