"""The team that computes a chain: in each step the sources, the work on their square, and then the sinks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from fusetrace.ir.dtypes import F32
from fusetrace.ir.index import ZERO, Guard, Index, Var, of
from fusetrace.ir.kernel.ops import (
    ArmOp,
    AwaitOp,
    BranchOp,
    ConstantOp,
    DotOp,
    KernelOp,
    LoopOp,
    MapOp,
    ReduceOp,
    TeamOp,
    UnsetOp,
    Via,
)
from fusetrace.ir.kernel.values import Digit, Layout, Level, Value
from fusetrace.ir.nodes import Reducer
from fusetrace.ir.section import Literal, MapValue, ReduceValue
from fusetrace.ir.target import WARP
from fusetrace.ir.tensor_cores import WARPGROUP_ROWS
from fusetrace.passes.chains.geometry import WARP_ROWS
from fusetrace.passes.chains.parts import Product
from fusetrace.passes.lower.chain.layouts import ELEMENT, PAIR, Layouts, column_in
from fusetrace.passes.lower.chain.points import Point
from fusetrace.passes.lower.chain.stores import stores
from fusetrace.passes.lower.chain.walk import Walk
from fusetrace.passes.recomputation import instructions

_MOST_REPEATED = 48
"""Work of more instructions for each element gains little without its masks, and is not written out twice."""
_OVERWRITES = Guard(ZERO, 1, 1)

_Phase = Callable[[Point, bool], list[Value]]
"""Computes some values at each point of the square. It is told whether the tile may reach past the last column."""


class Consumer:
    def __init__(self, walk: Walk) -> None:
        self._walk, self._geometry, self._parts, self._section = walk, walk.geometry, walk.geometry.parts, walk.section
        self._layouts = Layouts(self._geometry.warps)
        self._square = self._layouts.sums(self._geometry.columns)
        self._is_plain: Value | None = None
        self._identities: dict[int, Value] = {}

    def team(self) -> TeamOp:
        geometry = self._geometry
        return TeamOp(
            name="consumer", first=0, digit=Digit(Var("thread", geometry.warps * WARP), Level.THREAD),
            digits=self._layouts.threads, registers=geometry.team_registers[0], body=(self._walk.in_tiles(self._tile),),
        )  # fmt: skip

    def _reducer(self, value_id: int) -> Reducer:
        fold = self._section.values[value_id]
        assert isinstance(fold, ReduceValue)
        return fold.reducer

    def _in_rows(self, point: Point) -> Point:
        rows = self._section.rows
        return point.inside({rows: point.at[rows] + self._layouts.row}, self._layouts.rows)

    # A tile of rows

    def _tile(self, tile: Point) -> list[KernelOp]:
        parts, section = self._parts, self._section
        for value_id in section.span or ():
            tile.value(value_id)
        rows = self._in_rows(tile)
        tile.known |= {value_id: rows.value(value_id) for value_id in self._fixed_for_a_row()}

        held = self._layouts.rows if section.span else self._square
        carries = {
            each: tile.new("state", self._reducer(each), held.without([PAIR]) if each in parts.running else held)
            for each in parts.reductions
        }
        self._identities = {each: tile.identity(self._reducer(each)) for each in parts.reductions}
        firsts = list(self._identities.values())
        for sink in parts.sinks:
            carries[sink.value] = tile.new("sums", F32, self._layouts.sums(self._geometry.width(sink)))
            firsts.append(tile.constant(0, F32))
        trips, step = self._walk.steps(tile)
        nexts = self._step(step, dict(carries))
        lasts = {each: tile.new("last", carry.element, carry.layout) for each, carry in carries.items()}
        loop = LoopOp(
            results=tuple(lasts.values()), operands=tuple(firsts), carries=tuple(carries.values()),
            nexts=tuple(nexts.values()), digit=self._walk.step, trips=trips, body=tuple(step.body), slot_trips=1,
        )  # fmt: skip
        return [*rows.ops(), loop, *self._ending(tile.inside(), lasts)]

    def _fixed_for_a_row(self) -> list[int]:
        """What the steps read, and could be computed before them."""
        parts, values = self._parts, self._section.values
        moving = {*parts.folds, *parts.fetched}
        for value_id, value in enumerate(values):
            varies = parts.changes_with_steps(value_id) or self._section.columns in parts.varies[value_id]
            if varies or not moving.isdisjoint(value.operands):
                moving.add(value_id)
        readers = (values[each] for each in parts.each_step if each in moving and isinstance(values[each], MapValue))
        read = {operand for reader in readers for operand in reader.operands}
        return [each for each in sorted(read - moving) if not isinstance(values[each], Literal)]

    def _ending(self, tile: Point, lasts: dict[int, Value]) -> list[KernelOp]:
        sinks = [sink.value for sink in self._parts.sinks]
        if self._geometry.lags:
            lasts = lasts | self._awaited(tile, {each: lasts[each] for each in sinks})
        tile.known |= {each: lasts[each] for each in sinks}
        states = {each: lasts[each] for each in self._parts.reductions}
        if self._section.span:
            rows = self._in_rows(tile)
            for each, state in states.items():
                tile.known[each] = rows.scalar_of(state if each in self._parts.running else _across_lanes(rows, state))
            tile.body += rows.ops()
        else:
            square = tile.inside(layout=self._square)
            tile.known |= {each: square.scalar_of(state) for each, state in states.items()}
            tile.body += square.ops()
        return [*tile.body, *stores(tile, self._geometry, self._layouts)]

    # A step

    def _step(self, step: Point, totals: dict[int, Value]) -> dict[int, Value]:
        """Adds a step's ops to the point, and returns what the totals then are."""
        geometry, parts = self._geometry, self._parts
        self._is_plain = self._walk.is_plain(step) if self._section.span else None
        started = {source.value: self._source(step, source) for source in parts.sources}
        if geometry.is_hopper:
            started = self._awaited(
                step, started | {sink.value: totals[sink.value] for sink in parts.sinks * geometry.lags}
            )
        step.known |= {source.value: started.pop(source.value) for source in parts.sources}
        totals |= started

        factors = self._raise_maxima(step, totals) if parts.running else {}
        others = [each for each in parts.folds if each not in parts.running]
        terms = self._in_versions(step, lambda point, is_ragged: self._terms(point, others, is_ragged))
        sinks = {sink.value: sink for sink in parts.sinks}
        for value_id, term in zip(others, terms, strict=True):
            if value_id in sinks:
                totals[value_id] = self._sink(step, sinks[value_id], totals[value_id], term, factors.get(value_id))
            else:
                totals[value_id] = self._reduction(step, totals[value_id], term, factors.get(value_id))
        if geometry.is_hopper and sinks and not geometry.lags:
            totals |= self._awaited(step, {each: totals[each] for each in sinks})
        return totals

    def _raise_maxima(self, step: Point, totals: dict[int, Value]) -> dict[int, Value]:
        """Takes the step's square into the running maxima. Returns the factor that each total then shrinks by."""
        values, running = self._section.values, self._parts.running
        exponents = [values[each].operands[0] for each in running]

        def phase(point: Point, is_ragged: bool) -> list[Value]:
            kept = [self._padded(point, point.value(each), -math.inf, is_ragged) for each in exponents]
            return [*kept, *map(self._along_groups, [point] * len(kept), running, kept)]

        results = self._in_versions(step, phase)
        step.known |= zip(exponents, results, strict=False)
        before = self._in_rows(step)
        before.known |= {each: before.scalar_of(totals[each]) for each in running}
        old_shifts = {each: before.value(values[each].operands[1]) for each in self._parts.exponentials}
        step.body += before.ops()

        own = [
            self._reduction(step, totals[each], state, None)
            for each, state in zip(running, results[len(running) :], strict=True)
        ]
        after = self._in_rows(step)
        for each, state in zip(running, own, strict=True):
            totals[each] = _across_lanes(after, state)
            after.known[each] = after.scalar_of(totals[each])
        factors = {}
        for each, old in old_shifts.items():
            _, shift, scale = values[each].operands
            step.known[shift] = after.value(shift)
            factors[each] = after.map("shifted_exp2", old, step.known[shift], after.value(scale), stem="shrink")
        step.body += after.ops()
        return {fold: factors[each] for fold, each in self._parts.rescaled.items()}

    def _terms(self, point: Point, folds: Sequence[int], is_ragged: bool) -> list[Value]:
        """Each sink's left operand, and a thread's share of each reduction."""
        results, already_padded = [], self._parts.exponentials
        for value_id in folds:
            operand = self._section.values[value_id].operands[0]
            is_reduction = value_id in self._parts.reductions
            identity = self._reducer(value_id).identities[0].value if is_reduction else 0
            term = self._padded(point, point.value(operand), identity, is_ragged and operand not in already_padded)
            if is_reduction and self._section.span:
                term = self._along_groups(point, value_id, term)
            elif not is_reduction and _is_a_cast(point, term):
                term = point.map("mul", term, point.constant(1, F32))  # A product needs an array of its own.
            results.append(term)
        return results

    def _padded(self, point: Point, value: Value, fill: float, is_ragged: bool) -> Value:
        if not is_ragged:
            return value
        return point.map(
            "select", point.holds(point.exists([self._section.columns])), value, point.constant(fill, value.dtype)
        )

    def _along_groups(self, point: Point, reduction: int, term: Value) -> Value:
        """Neighbouring columns are kept apart, so that four chains of instructions can overlap."""
        source = self._section.values[reduction].source
        return point.folded(self._identities[reduction], term, self._square.in_thread[:2], source)

    def _in_versions(self, step: Point, phase: _Phase) -> list[Value]:
        """The phase, with a quicker version for plain tiles if that leaves anything out."""
        section, geometry = self._section, self._geometry
        is_ragged = bool(section.span) and section.columns.extent % geometry.columns != 0
        general = self._in_square(step)
        results = phase(general, is_ragged)
        plain = replace(self._in_square(step), assumed=section.masks)
        plain_results = phase(plain, False)
        cost = sum(instructions(section.values[each]) for each in plain.known.keys() - step.known.keys())
        is_never_plain = geometry.column_tiles == 1 and is_ragged
        if not self._is_plain or len(plain.body) >= len(general.body) or cost > _MOST_REPEATED or is_never_plain:
            step.body += general.ops()
            return results
        arms = (
            ArmOp(body=tuple(point.ops()), nexts=tuple(own))
            for point, own in ((plain, plain_results), (general, results))
        )
        merged = [step.new(each.name, each.element, each.layout) for each in results]
        step.body.append(BranchOp(results=tuple(merged), operands=(self._is_plain,), body=tuple(arms)))
        return merged

    def _in_square(self, step: Point) -> Point:
        section, shared = self._section, self._walk.shared
        within = {section.rows: self._layouts.row, section.columns: column_in(self._square)}
        copies = {load: (shared[load], within[section.columns]) for load in self._parts.staged}
        for load, fetched in self._parts.fetched.items():
            if (tile := shared[load].tile) and {fetched.inner, fetched.outer} == within.keys():
                copies[load] = shared[load], tile.address(within[fetched.outer], within[fetched.inner])
        point = step.inside({axis: step.at[axis] + index for axis, index in within.items()}, self._square)
        return replace(point, copies=copies)

    def _reduction(self, step: Point, total: Value, own: Value, factor: Value | None) -> Value:
        if factor:
            rows = self._in_rows(step)
            total = rows.folded(step.identity(total.reducer), rows.map("mul", rows.scalar_of(total), factor))
            step.body += rows.ops()
        point = step.inside(layout=own.layout if self._section.span else self._square)
        total = point.folded(total, own, [ELEMENT] if self._section.span else [])
        step.body += point.ops()
        return total

    # Tensor cores

    def _first_row(self) -> Index:
        warp = of(self._layouts.warp.var)
        return warp // 4 * WARPGROUP_ROWS if self._geometry.is_hopper else warp * WARP_ROWS

    def _source(self, step: Point, source: Product) -> Value:
        geometry, fetched, shared = self._geometry, self._parts.fetched, self._walk.shared
        start = (UnsetOp if geometry.is_hopper else ConstantOp)(results=(step.new("start", F32, Layout()),))
        dot = DotOp(
            results=(step.new("square", F32, self._square),),
            operands=(step.add(start), shared[source.left], shared[source.right]),
            row=self._first_row(),
            column=ZERO,
            depth=geometry.terms(source),
            flipped=(fetched[source.left].outer == source.depth, fetched[source.right].outer == source.depth),
            warpgroup_columns=geometry.columns if geometry.is_hopper else 0,
            guards=(_OVERWRITES,) if geometry.is_hopper else (),
            source=self._section.values[source.value].source,
        )
        return step.add(dot)

    def _sink(self, step: Point, sink: Product, sums: Value, left: Value, factor: Value | None) -> Value:
        geometry = self._geometry
        if factor:
            point = step.inside(layout=sums.layout)
            sums = point.add(
                MapOp(results=(point.new("shrunk", F32),), operands=(sums, factor), op="mul", overwrites=True)
            )
            step.body += point.ops()
        dot = DotOp(
            results=(step.new("more", F32, sums.layout),),
            operands=(sums, left, self._walk.shared[sink.right]),
            row=ZERO,
            column=ZERO,
            depth=geometry.columns,
            flipped=(False, self._parts.fetched[sink.right].inner == sink.depth),
            warpgroup_columns=geometry.width(sink) if geometry.is_hopper else 0,
            source=self._section.values[sink.value].source,
        )
        return step.add(dot)

    def _awaited(self, point: Point, sums: dict[int, Value]) -> dict[int, Value]:
        ready = {each: point.new("ready", F32, value.layout) for each, value in sums.items()}
        point.body.append(AwaitOp(results=tuple(ready.values()), operands=tuple(sums.values())))
        return ready


def _is_a_cast(point: Point, value: Value) -> bool:
    """One that widens takes no instruction, and no register."""
    return any(isinstance(op, MapOp) and op.op == "convert" and op.result == value for op in point.body)


def _across_lanes(rows: Point, state: Value) -> Value:
    """Four lanes share each row."""
    result = rows.new("whole", state.element, state.layout.without([PAIR]))
    return rows.add(ReduceOp(results=(result,), operands=(state,), over=(PAIR,), via=Via.SHUFFLES))
