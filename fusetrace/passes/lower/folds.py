"""Reductions and scans: each thread folds its own elements, and then the threads fold their states."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import NamedTuple

from fusetrace.ir.index import Guard, constant
from fusetrace.ir.kernel.ops import AbsorbOp, AccumulateOp, ConstantOp, ExtractOp, KernelOp, ReduceOp, ScanOp, unrolled
from fusetrace.ir.kernel.values import Layout, Value, volume
from fusetrace.ir.loops import count_of, number_of
from fusetrace.ir.schedule import folded_by
from fusetrace.ir.section import Coordinate, FoldValue, MapValue, ScanValue
from fusetrace.ir.spread import spread
from fusetrace.passes.lower.context import Context, Place

_TERMS_PER_STEP = 4
"""A step with at least this many terms sums them by themselves first, which keeps long sums accurate."""
_LONGEST_PLAIN_LOOP, _STEPS_PER_RUN = 128, 64
"""A longer serial loop sums each run of steps by itself too."""
_LONGEST_PLAIN_CARRY = 32
"""A cumulative sum that adds more terms to its carry compensates for their rounding errors."""


class Finish(NamedTuple):
    """What is left to do once a fold has taken in its elements."""

    before: list[KernelOp]
    across_threads: KernelOp
    after: list[KernelOp]


def finished(folds: Sequence["FoldLowering"]) -> list[KernelOp]:
    """The ops that cross threads are neighbours, so that they can share their barriers."""
    parts = [fold.finish() for fold in folds]
    return [
        *(op for part in parts for op in part.before),
        *(part.across_threads for part in parts),
        *(op for part in parts for op in part.after),
    ]


def lower_fold(context: Context, value_ids: Sequence[int]) -> "FoldLowering":
    """`value_ids` are siblings: the results of one reducer on the same operands."""
    kind = _ScanLowering if isinstance(context.section.values[value_ids[0]], ScanValue) else _ReduceLowering
    return kind(context, value_ids)


class FoldLowering(ABC):
    """Call `start`, then `take` and `end_step` inside any serial loop, and then `finish`."""

    def __init__(self, context: Context, value_ids: Sequence[int]) -> None:
        fold, loops = context.section.values[value_ids[0]], context.loops
        assert isinstance(fold, FoldValue)
        self.context, self.value_ids, self.fold = context, value_ids, fold
        self.operands = fold.operands
        """The section's values that it takes in."""
        self.is_scan = isinstance(fold, ScanValue)
        self.name = f"{'scan' if self.is_scan else 'total'}{value_ids[0]}"
        self.tilings = folded_by(context.schedule, fold)
        self.steps = loops.of_piece("step", self.tilings)
        self.folded = loops.of_piece("rep", self.tilings) + loops.of_piece("lane", self.tilings)
        """The variables along which one thread folds."""
        self.in_thread = context.in_nesting_order([*context.in_thread(value_ids[0]), *self.folded])
        self.guards = [guard for number in self.tilings for guard in loops.inside(number)]
        """Which elements exist."""
        self.threads = context.digits_of(loops.of_piece("rank", self.tilings) + loops.of_piece("thread", self.tilings))
        self.layout = context.layout([*self.in_thread, *(digit.var for digit in context.grid.digits)])
        """That of its elements."""
        self.identity = context.value(f"{self.name}_identity", fold.reducer, Layout())
        self.carried: dict[str, Value] = {}
        """By their names, the present states that last from step to step."""
        self.carried_layout = self.layout.without(context.digits_of(self.folded))

    def start(self) -> list[KernelOp]:
        return [ConstantOp(results=(self.identity,))]

    @abstractmethod
    def take(self, operands: Sequence[Value], tested: Collection[Guard]) -> KernelOp:
        """Takes in the elements, inside the loops over `in_thread`, where the `tested` guards are known to hold."""

    def end_step(self) -> list[KernelOp]:
        return []

    @abstractmethod
    def finish(self) -> Finish:
        """Afterwards every thread has its results."""

    def state(self, stem: str, layout: Layout | None = None) -> Value:
        return self.context.value(stem, self.fold.reducer, layout or self.carried_layout)

    def _combined(self, result: Value, left: Value, right: Value) -> list[KernelOp]:
        return unrolled(result.layout.in_thread, [AccumulateOp(results=(result,), operands=(left, right))])

    def _results_from(self, states: Value) -> list[KernelOp]:
        extractions: list[KernelOp] = []
        for value_id in self.value_ids:
            fold = self.context.section.values[value_id]
            assert isinstance(fold, FoldValue)
            value = self.context.value(f"v{value_id}", fold.dtype, states.layout)
            self.context.places[value_id] = Place(value)
            extractions.append(ExtractOp(results=(value,), operands=(states,), index=constant(fold.result)))
        return extractions


class _ReduceLowering(FoldLowering):
    def __init__(self, context: Context, value_ids: Sequence[int]) -> None:
        super().__init__(context, value_ids)
        fold, term = self.fold, context.section.values[self.fold.operands[0]]
        self._is_dot = (
            isinstance(term, MapValue) and term.op == "product" and term.dtype.is_float and fold.reducer.is_sum
        )
        self.operands = term.operands if self._is_dot else fold.operands
        is_long_sum = bool(self.steps) and fold.reducer.accumulates
        self._sums_each_step = is_long_sum and count_of(self.folded) >= _TERMS_PER_STEP
        self._step_total = self.identity
        self._runs = f"{self.name}_runs"
        self.carried[self.name] = self.identity
        if is_long_sum and fold.dtype.is_float and count_of(self.steps) > _LONGEST_PLAIN_LOOP:
            self.carried[self._runs] = self.identity

    def take(self, operands: Sequence[Value], tested: Collection[Guard]) -> KernelOp:
        if self._sums_each_step:
            before = self.identity
            after = self._step_total = self.state(f"{self.name}_step")
        else:
            before = self.carried[self.name]
            after = self.carried[self.name] = self.state(self.name)
        return AccumulateOp(
            results=(after,),
            operands=(before, *operands),
            over=self.context.digits_of(self.folded),
            guards=tuple(guard for guard in self.guards if guard not in tested),
            is_dot=self._is_dot,
            is_ascending=self._is_ascending(),
            source=self.fold.source,
        )

    def _is_ascending(self) -> bool:
        """Whether the reducer has a body for rising operands, and a thread meets its last operand in rising order."""
        last = self.context.section.values[self.fold.operands[-1]]
        if self.fold.reducer.ascending is None or not isinstance(last, Coordinate):
            return False
        reach = 0
        for var in reversed([*self.steps, *self.folded]):
            stride = last.index.stride(var)
            if stride is None or stride <= reach:
                return False
            reach += stride * var.high
        return True

    def end_step(self) -> list[KernelOp]:
        body, total = [], self.carried[self.name]
        if self._sums_each_step:
            before, total = total, self.state(self.name)
            body += self._combined(total, before, self._step_total)
        if self._runs in self.carried:
            is_last_of_run = Guard(number_of(self.steps) % _STEPS_PER_RUN, _STEPS_PER_RUN - 1, _STEPS_PER_RUN)
            runs, rest = self.state(self._runs), self.state(self.name)
            absorb = AbsorbOp(
                results=(runs, rest), operands=(self.carried[self._runs], total), guards=(is_last_of_run,)
            )
            body += unrolled(runs.layout.in_thread, [absorb])
            self.carried[self._runs], total = runs, rest
        self.carried[self.name] = total
        return body

    def finish(self) -> Finish:
        before, own = [], self.carried[self.name]
        if self._runs in self.carried:
            own = self.state(self.name)
            before = self._combined(own, self.carried[self._runs], self.carried[self.name])
        total = self.state(f"{self.name}_all", self.carried_layout.without(self.threads))
        return Finish(before, ReduceOp(results=(total,), operands=(own,), over=self.threads), self._results_from(total))


class _ScanLowering(FoldLowering):
    """Each vector is scanned by itself, and then given the fold of all that precedes it."""

    def __init__(self, context: Context, value_ids: Sequence[int]) -> None:
        super().__init__(context, value_ids)
        self._vectors = context.digits_of(context.loops.of_piece("rep", self.tilings))
        self._elements = context.digits_of(context.loops.of_piece("lane", self.tilings))
        self._prefixes = self.state(self.name, self.layout)
        self._totals = self.state(f"{self.name}_total", self.layout.without(self._elements))
        self.carried_layout = self.carried_layout.without(self.threads)
        self.carried[f"{self.name}_carry"] = self.identity
        parts = spread([tiling.thread for tiling in context.schedule.tilings], self.tilings).parts
        terms = count_of(self.steps) * volume(self._vectors) * parts
        if self.fold.reducer.is_sum and self.fold.dtype.is_float and terms > _LONGEST_PLAIN_CARRY:
            self.carried[f"{self.name}_error"] = self.identity

    def take(self, operands: Sequence[Value], tested: Collection[Guard]) -> KernelOp:
        return AccumulateOp(
            results=(self._totals, self._prefixes),
            operands=(self.identity, *operands),
            over=self._elements,
            guards=tuple(self.guards),
            source=self.fold.source,
        )

    def finish(self) -> Finish:
        starts, before = self.state(f"{self.name}_start", self._totals.layout), tuple(self.carried.values())
        self.carried = {name: self.state(name) for name in self.carried}
        scan = ScanOp(
            results=(starts, *self.carried.values()),
            operands=(self._totals, *before),
            over=self._vectors + self.threads,
        )
        whole = self.state(f"{self.name}_all", self.layout)
        return Finish([], scan, [*self._combined(whole, starts, self._prefixes), *self._results_from(whole)])
