"""The loops that both teams of a chain run: over a block's tiles of rows, and over each one's steps."""

import math
from collections.abc import Callable, Sequence

from fusetrace.ir.addressed import AddressedChain
from fusetrace.ir.dtypes import BOOL
from fusetrace.ir.index import ZERO, Guard, Index, Var, ceil_div, of, unflatten
from fusetrace.ir.kernel.ops import KernelOp, LoopOp, TileLoopOp
from fusetrace.ir.kernel.routine import Names
from fusetrace.ir.kernel.values import Digit, Level, Ring, Space, Value, flat_layout
from fusetrace.passes.chains.geometry import Geometry
from fusetrace.passes.lower.chain.points import Point


class Walk:
    def __init__(self, addressed: AddressedChain, geometry: Geometry) -> None:
        self.geometry, self.section, self.names = geometry, geometry.section, Names()
        self._outer = math.prod(axis.extent for axis in geometry.outer_axes)
        across = geometry.column_tiles if self.section.span else 1
        self.step = Digit(Var("step", self._outer * across), Level.STEP)
        self._turn = Digit(Var("turn", geometry.turns), Level.STEP)
        self._side = Digit(Var("side", 2), Level.STEP)
        self.shared: dict[int, Value] = {}
        """Where each fetched or staged load is put."""
        for operand, fetched in zip(addressed.operands, geometry.parts.fetched.values(), strict=True):
            name, layout = operand.buffer.name, flat_layout(operand.buffer.size)
            ring = self._ring(fetched.ring)
            self.shared[fetched.load] = Value(
                name, operand.tile.dtype, layout, Space.SHARED, ring=ring, tile=operand.tile
            )
        for load in geometry.parts.staged:
            dtype, layout = self.section.values[load].dtype, flat_layout(geometry.columns)
            self.shared[load] = Value(f"staged{load}", dtype, layout, Space.SHARED, ring=self._ring("vectors"))

    def _ring(self, name: str) -> Ring:
        slots = self.geometry.slots
        assert slots is not None, "the schedule is legal"
        if name == "resident":
            return Ring(name, slots.resident, (self._side if self.geometry.pairs_rows else self._turn).var)
        return Ring(name, slots.stages, self.step.var)

    def in_tiles(self, work: Callable[[Point], Sequence[KernelOp]]) -> KernelOp:
        """`work` is given the first point of a tile of rows, and returns what follows that point's own ops."""
        geometry, section, point = self.geometry, self.section, Point(self.section, self.names)
        row_tile = Var("row_tile", ceil_div(geometry.row_tiles, 2 if geometry.pairs_rows else 1))
        across = section.part if section.span else Var("column_tile", geometry.column_tiles)
        if not section.span:
            point.at[section.columns] = of(across) * geometry.columns
        if geometry.pairs_rows:
            body = self._in_pairs(point, of(row_tile), work)
        else:
            point.at[section.rows] = of(row_tile) * geometry.rows
            rest = work(point)
            body = [*point.body, *rest]
        counted = (var for var in (*geometry.batch_axes, row_tile, across) if var.extent > 1)
        counts = tuple((Digit(var, Level.BLOCK), ZERO + var.extent) for var in counted)
        return TileLoopOp(digit=self._turn, counts=counts, body=tuple(body), slot_trips=1)

    def _in_pairs(self, outer: Point, pair: Index, work: Callable[[Point], Sequence[KernelOp]]) -> list[KernelOp]:
        count, point = self.geometry.row_tiles, outer.inside()
        is_first = point.holds([Guard(of(self._side.var), 0, 1)])
        tile = point.map("select", is_first, point.iota(count - 1 - pair), point.iota(pair), stem="chosen_tile")
        point.at[self.section.rows] = point.variable(tile, count) * self.geometry.rows
        rest, trips = work(point), None
        if count % 2:  # The middle tile is its own mirror image.
            trips = outer.map("select", outer.holds([Guard(pair, 0, count // 2)]), outer.constant(2), outer.constant(1))
        return [*outer.body, LoopOp(digit=self._side, body=(*point.body, *rest), trips=trips, slot_trips=1)]

    def steps(self, tile: Point) -> tuple[Value | None, Point]:
        """The number of a tile's steps, unless it is always the most; and the first point of a step."""
        span, number, extents = self.section.span, of(self.step.var), [each.extent for each in self.geometry.outer_axes]
        trips = None
        if span and (self.section.masks or self.section.parts > 1):
            first, length = tile.value(span.first), tile.value(span.length)
            trips = tile.map("mul", length, tile.constant(self._outer), stem="trips")
            step = tile.inside()
            offset, outer = step.iota(number), ZERO
            if self._outer > 1:
                outer = step.variable(step.map("div", offset, length, stem="outer"), self._outer)
                offset = step.map("rem", offset, length)
            column_tile = step.variable(step.map("add", first, offset, stem="column_tile"), self.geometry.column_tiles)
        else:
            step, across = tile.inside(), self.step.var.extent // self._outer
            outer, column_tile = number // across, number % across
        step.at |= zip(self.geometry.outer_axes, unflatten(outer, extents), strict=True)
        if span:
            step.at[self.section.columns] = column_tile * self.geometry.columns
        return trips, step

    def is_plain(self, step: Point) -> Value:
        """Whether the step's tile is whole, and its masks are all true."""
        span = self.section.span
        assert span is not None
        column_tile = step.iota(step.at[self.section.columns] // self.geometry.columns)
        is_after = step.map("ge", column_tile, step.value(span.plain_first), dtype=BOOL)
        is_before = step.map("lt", column_tile, step.value(span.plain_stop), dtype=BOOL)
        return step.map("and", is_after, is_before, stem="is_plain")
