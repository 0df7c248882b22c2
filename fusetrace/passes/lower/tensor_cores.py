"""The work of the team that multiplies: the loop over the sum, and the store of the sums for the epilogue."""

from collections.abc import Sequence
from dataclasses import replace

from fusetrace.ir.index import Guard, Index, Var, of
from fusetrace.ir.kernel.ops import (
    AwaitOp,
    Chunk,
    ConstantOp,
    DotOp,
    InsertOp,
    KernelOp,
    LoopOp,
    MapOp,
    PackOp,
    StoreOp,
    UnsetOp,
    unrolled,
)
from fusetrace.ir.kernel.routine import Names
from fusetrace.ir.kernel.values import Digit, Layout, Level, Value
from fusetrace.ir.target import WARP
from fusetrace.ir.tensor_cores import WARPGROUP_ROWS
from fusetrace.passes.matmul.geometry import WARP_ROWS, Geometry


class Multiplier:
    def __init__(self, geometry: Geometry, names: Names) -> None:
        self._geometry, self._names = geometry, names
        down, across = geometry.tiles.warps
        self._down = Digit(Var("warp_row", down), Level.THREAD, WARP)
        self._across = Digit(Var("warp_column", across), Level.THREAD, WARP * down)
        self._row, self._pair = Digit(Var("row", 8), Level.THREAD, 4), Digit(Var("pair", 4), Level.THREAD)
        self.threads = tuple(each for each in (self._across, self._down, self._row, self._pair) if each.var.extent > 1)
        counts = {"strip": geometry.strips, "group": geometry.warp_columns // 8, "half": 2}
        own = [Digit(Var(name, count), Level.REGISTER) for name, count in counts.items()]
        self._layout = Layout((*self.threads, *own, Digit(Var("element", 2), Level.VECTOR)))
        """That of the sums, which the hardware fixes."""

    def _sums(self, stem: str, layout: Layout | None = None) -> Value:
        return Value(self._names.fresh(stem), self._geometry.parts.sums, self._layout if layout is None else layout)

    def tile(self, operands: Sequence[Value], results: Value, step: Digit, guards: tuple[Guard, ...]) -> list[KernelOp]:
        """All that it does for one tile. `step` counts the steps of the sum, for as long as the guards hold."""
        geometry, carry, last = self._geometry, self._sums("sums"), self._sums("summed")
        is_later = Guard(of(step.var), 1, step.var.extent + 1)
        first: KernelOp = ConstantOp(results=(self._sums("zero", Layout()),))
        after: list[KernelOp] = []
        if geometry.promotes:
            unset, partial, following = self._sums("unset", Layout()), self._sums("step_sums"), self._sums("more")
            dot = self._dot(unset, operands, replace(is_later, stop=1))
            adding = MapOp(results=(following,), operands=(carry, partial), op="add")
            body = [UnsetOp(results=(unset,)), dot, AwaitOp(results=(partial,), operands=dot.results)]
            body += unrolled(self._layout.in_thread, [adding])
        elif geometry.is_hopper:
            first, dot = UnsetOp(results=first.results), self._dot(carry, operands, is_later)
            body, following = [dot, AwaitOp(pending=int(geometry.overlaps_steps))], dot.result
            after.append(AwaitOp(results=(self._sums("finished"),), operands=(last,)))
        else:
            body = [self._dot(carry, operands)]
            following = body[0].result
        loop = LoopOp(
            results=(last,), operands=first.results, carries=(carry,), nexts=(following,), digit=step, guards=guards,
            body=tuple(body), slot_trips=1,
        )  # fmt: skip
        return [first, loop, *after, *self._hand_over(after[0].result if after else last, results)]

    def _first_row(self) -> Index:
        """Of the warpgroup, or before Hopper of the warp."""
        warp, strips = of(self._down.var), self._geometry.strips
        return warp // 4 * (WARPGROUP_ROWS * strips) if self._geometry.is_hopper else warp * (WARP_ROWS * strips)

    def _dot(self, sums: Value, operands: Sequence[Value], *accumulates: Guard) -> DotOp:
        geometry = self._geometry
        return DotOp(
            results=(self._sums("more"),),
            operands=(sums, *operands),
            row=self._first_row(),
            column=of(self._across.var) * geometry.warp_columns,
            depth=geometry.used_depth,
            strips=geometry.strips,
            warpgroup_columns=geometry.wgmma_columns if geometry.is_hopper else 0,
            guards=accumulates,
            source=geometry.parts.section.values[geometry.parts.results[0]].source,
        )

    def _hand_over(self, sums: Value, results: Value) -> list[KernelOp]:
        geometry, (*outer, element) = self._geometry, self._layout.in_thread
        strip, group, half = (of(digit.var) for digit in outer)
        in_strip = (
            strip * WARPGROUP_ROWS + of(self._down.var) % 4 * WARP_ROWS if geometry.is_hopper else strip * WARP_ROWS
        )
        row = self._first_row() + in_strip + half * 8 + of(self._row.var)
        column = of(self._across.var) * geometry.warp_columns + group * 8 + of(self._pair.var) * 2

        # Where a thread's two columns are not neighbours in memory, each is a vector by itself.
        is_paired, rounds = not geometry.are_results_transposed, results.dtype != sums.dtype
        layout = self._layout if is_paired else Layout((*self._layout.digits, Digit(Var("only", 1), Level.VECTOR)))
        narrow = Value(self._names.fresh("narrow"), results.dtype, self._layout)
        vectors, pack = (Value(self._names.fresh(stem), results.dtype, layout) for stem in ("vectors", "bits"))
        pack, within = replace(pack, is_packed=True), of(element.var) * is_paired
        each: list[KernelOp] = [MapOp(results=(narrow,), operands=(sums,), op="convert", is_rounded=False)] * rounds
        each.append(InsertOp(results=(vectors,), operands=(narrow if rounds else sums,), offsets=(within,)))
        address = geometry.result_address(row, column + of(element.var) - within)
        storing = [
            PackOp(results=(pack,), operands=(vectors,), rounds=rounds),
            StoreOp(operands=(results, pack), index=address, chunks=(Chunk(0, 1 + is_paired),)),
        ]
        return unrolled(
            outer, [*unrolled([element], each), *storing] if is_paired else unrolled([element], each + storing)
        )
