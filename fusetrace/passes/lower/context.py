"""What the parts of lowering share: the schedule's digits, fresh names, and where each of a section's values is."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusetrace.ir.addressed import Addressed
from fusetrace.ir.dtypes import DType
from fusetrace.ir.index import Index, Var, row_major_strides
from fusetrace.ir.kernel.ops import ExtractOp
from fusetrace.ir.kernel.routine import Grid, Names
from fusetrace.ir.kernel.values import Digit, Layout, Level, Space, Value, flat_layout
from fusetrace.ir.loops import Loops
from fusetrace.ir.nodes import Reducer
from fusetrace.ir.schedule import PIECES, Piece
from fusetrace.ir.section import Buffer

_LEVELS: dict[Piece, Level] = {
    "step": Level.STEP,
    "block": Level.BLOCK,
    "rank": Level.RANK,
    "thread": Level.THREAD,
    "rep": Level.REGISTER,
    "lane": Level.VECTOR,
}


class Place(NamedTuple):
    """The value of the kernel IR that holds one of the section's."""

    value: Value
    pack: Value | None = None
    """The packed value that it is, or that it is extracted from."""
    offset: Index | None = None
    """Where it is in that one's vectors, if it is extracted."""


class Context:
    def __init__(self, addressed: Addressed, names: Names, tiles: Mapping[Buffer, Value]) -> None:
        """`tiles` has the shared arrays that other teams use too."""
        self.addressed, self.names, self._tiles = addressed, names, tiles
        self.section, self.loops, self.schedule = addressed.section, addressed.loops, addressed.loops.schedule
        self.serial = frozenset(self.loops.serial)
        self.places: dict[int, Place] = {}
        self.digits = {digit.var: digit for digit in _digits(self.loops)}
        """From the outermost."""
        self.grid = self._grid()
        self.digits[self.grid.thread.var] = self.grid.thread
        self._layouts: dict[frozenset[Var], Layout] = {}

    def _grid(self) -> Grid:
        schedule, size = self.schedule, self.loops.size
        overlap = size.overlap if size else None
        return Grid(
            schedule.blocks,
            schedule.threads,
            schedule.cluster,
            digits=tuple(
                each for each in self.digits.values() if each.level in (Level.BLOCK, Level.RANK, Level.THREAD)
            ),
            size=(size.var, size.value) if size else None,
            grows=size is not None and schedule.tilings[size.tiling].step == 1,
            minima=((overlap.var, overlap.regular, overlap.last),) if overlap else (),
        )

    def array(self, buffer: Buffer) -> Value:
        return self._tiles.get(buffer) or array(buffer)

    def digits_of(self, variables: Iterable[Var]) -> tuple[Digit, ...]:
        return tuple(map(self.digits.__getitem__, variables))

    def layout(self, variables: Iterable[Var], operands: Iterable[Value] = ()) -> Layout:
        """That of a value which varies over these variables, and over whatever the operands do."""
        varying = frozenset(variables).union(digit.var for each in operands for digit in each.layout.digits)
        if varying not in self._layouts:
            made_from = (regular.variables for var, regular, _ in self.grid.minima if var in varying)
            used = varying.union(*made_from) - self.serial
            in_grid = (digit for digit in self.digits.values() if digit.var in used and not digit.is_in_thread)
            self._layouts[varying] = Layout((*in_grid, *self.digits_of(self.in_nesting_order(used))))
        return self._layouts[varying]

    def value(self, stem: str, element: DType | Reducer, layout: Layout, *, is_packed: bool = False) -> Value:
        return Value(self.names.fresh(stem), element, layout, is_packed=is_packed)

    def like(self, value: Value, stem: str | None = None) -> Value:
        """A new value of the same type."""
        return replace(value, name=self.names.fresh(stem or value.name))

    def in_thread(self, value_id: int) -> tuple[Var, ...]:
        """Those of a thread's own digits that one of the section's values varies over."""
        return tuple(var for var in self.addressed.levels[value_id] if var not in self.serial)

    def in_nesting_order(self, variables: Iterable[Var]) -> tuple[Var, ...]:
        chosen = set(variables)
        return tuple(var for var in self.loops.unrolled if var in chosen)

    def is_serial(self, value_id: int) -> bool:
        """Whether the value differs from one trip of the serial loop to the next."""
        return not self.serial.isdisjoint(self.addressed.levels[value_id])

    def extract(self, value_id: int, pack: Value, offset: Index) -> ExtractOp:
        """Finds a loaded value in its vectors from now on."""
        layout = self.layout([*self.in_thread(value_id), *offset.variables], [pack])
        value = self.value(f"v{value_id}", pack.element, layout)
        self.places[value_id] = Place(value, pack, offset)
        return ExtractOp(results=(value,), operands=(pack,), index=offset)


def array(buffer: Buffer) -> Value:
    return Value(buffer.name, buffer.dtype, flat_layout(buffer.size), Space.SHARED if buffer.is_tile else Space.GLOBAL)


def _digits(loops: Loops) -> list[Digit]:
    def numbered(pieces: Sequence[Piece]) -> list[Digit]:
        levels = {var: _LEVELS[piece] for piece in pieces for var in loops.of_piece(piece)}
        strides = row_major_strides([var.extent for var in levels])
        return [Digit(var, level, stride) for (var, level), stride in zip(levels.items(), strides, strict=True)]

    in_thread = [
        Digit(var, _LEVELS[piece]) for piece in PIECES if piece in ("rep", "lane") for var in loops.of_piece(piece)
    ]
    return [*numbered(["step"]), *numbered(["block", "rank"]), *numbered(["thread"]), *in_thread]
