"""Gives everything that needs shared memory its place there.

That is the tiles and the kept rows, which lowering has put in that space, and the states of the folds whose threads
are not all in one warp. Each of those folds becomes shuffles, stores to an array of *slots*, and a fold of the slots.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

from fusetrace.ir.index import ZERO, Guard, Index, Var, ceil_div, flatten, of, open_guards
from fusetrace.ir.kernel.ops import (
    AccumulateOp,
    FoldOp,
    KernelOp,
    ReduceOp,
    ScanOp,
    StoreOp,
    TeamOp,
    Via,
    unrolled,
    walk,
    with_bodies,
)
from fusetrace.ir.kernel.routine import Grid, Names, Routine, allocated_bytes, barriers_of
from fusetrace.ir.kernel.values import Digit, Layout, Level, Space, Value, flat_layout, point_number, volume
from fusetrace.ir.spread import folds_by_warp, shares_final_fold, spread, thread_runs
from fusetrace.ir.target import WARP, Target

Stages = list[list[KernelOp]]
"""Each stage reads what the one before has stored, so a barrier will come between them."""


def allocate_shared_memory(routine: Routine, target: Target) -> Routine:
    """Afterwards no op needs another warp's registers, and each value in shared memory has an offset of its own."""
    names = Names(routine.body)

    def change(grid: Grid, body: Sequence[KernelOp]) -> list[KernelOp]:
        changed: list[KernelOp] = []
        for crosses, neighbours in itertools.groupby(body, _crosses_threads):
            if not crosses:
                changed += neighbours
                continue
            # Neighbours go through their stages together, and so share their barriers.
            exchanges = [_Exchange(op, grid, names).stages() for op in neighbours if isinstance(op, FoldOp)]
            changed += [
                op for stages in itertools.zip_longest(*exchanges, fillvalue=()) for each in stages for op in each
            ]
        return changed

    def in_team(op: KernelOp) -> KernelOp:
        if not isinstance(op, TeamOp):
            return op
        grid = replace(routine.grid, threads=op.digit.var.extent)
        return replace(op, body=with_bodies(op.body, functools.partial(change, grid)))

    body = with_bodies(map(in_team, routine.body), functools.partial(change, routine.grid))
    used = dict.fromkeys(value for op in walk(body) for value in op.operands if value.is_in_shared_memory)
    # The swizzle is of addresses, so operands' tiles must start at multiples of its period. Their sizes are such.
    shared = sorted(
        used | dict.fromkeys(barriers_of(each.ring) for each in used if each.ring), key=lambda each: not each.tile
    )
    offsets = itertools.accumulate(map(allocated_bytes, shared), initial=0)
    return replace(routine, body=body, allocations=tuple(zip(shared, offsets, strict=False)))


def _crosses_threads(op: KernelOp) -> bool:
    return isinstance(op, ReduceOp | ScanOp) and op.via is None


class _Exchange:
    """How the threads of one fold combine their states."""

    def __init__(self, op: FoldOp, grid: Grid, names: Names) -> None:
        self._op, self._grid, self._names = op, grid, names
        self._states, self._thread = op.operands[0], of(grid.thread.var)
        layout = self._states.layout
        self._folded = [digit for digit in op.over if digit.level is Level.THREAD]
        ranks = [digit for digit in op.over if digit.level is Level.RANK]
        self._rank, self._ranks = point_number(ranks), volume(ranks)

        threads = layout.at(Level.THREAD)[::-1]
        counts, folded = [digit.var.extent for digit in threads], [threads.index(digit) for digit in self._folded]
        self._spread = spread(counts, folded)
        shuffled = dict(self._spread.shuffled)
        runs = [(stride, count, shuffled.get(stride, 1)) for stride, count in reversed(thread_runs(counts, folded))]
        self._lane = flatten(
            [self._thread // stride % lanes for stride, _, lanes in runs], [lanes for *_, lanes in runs]
        )
        """The thread's number among those that fold by shuffles."""
        self._part = flatten(
            [self._thread // (stride * lanes) % (count // lanes) for stride, count, lanes in runs],
            [count // lanes for _, count, lanes in runs],
        )
        """Which of the states that are left after the shuffles is this thread's."""
        self._own = layout.in_thread
        apart = [*self._own, *(digit for digit in layout.at(Level.THREAD) if digit not in self._folded)]
        self._line, self._lines = point_number(apart), volume(apart)
        """Each of a block's separate folds is a *line* of slots."""

    def stages(self) -> Stages:
        return self._scan() if isinstance(self._op, ScanOp) else self._reduction()

    def _value(self, suffix: str, layout: Layout) -> Value:
        return Value(self._names.fresh(f"{self._op.result.name}_{suffix}"), self._states.element, layout)

    def _slots(self, suffix: str, count: int, ranks: int) -> Value:
        return replace(self._value(suffix, flat_layout(count)), space=Space.CLUSTER if ranks > 1 else Space.SHARED)

    def _lanes(self) -> tuple[Digit, ...]:
        pairs = self._spread.shuffled
        return tuple(Digit(Var(f"lane{stride}", count), Level.THREAD, stride) for stride, count in pairs)

    def _publish(
        self, slots: Value, slot: Index, states: Value, lane: Index, lanes: int, guards: Sequence[Guard] = ()
    ) -> list[KernelOp]:
        """Stores a state of which `lanes` threads each hold a copy.

        Every block of a cluster needs it, so there those threads divide the blocks among them.
        """
        ranks = self._ranks if slots.space is Space.CLUSTER else 1
        rounds = Digit(Var("peers", ceil_div(ranks, lanes)), Level.REGISTER)
        rank = of(rounds.var) * lanes + lane
        store = StoreOp(
            operands=(slots, states), index=slot, rank=rank, guards=open_guards([*guards, Guard(rank, 0, ranks)])
        )
        return unrolled([rounds] * (rounds.var.extent > 1), [store])

    def _reduction(self) -> Stages:
        total, lanes, lines = self._op.result, self._spread.lanes, self._lines
        parts = self._spread.parts * self._ranks
        states = total if parts == 1 else self._value("warp", self._states.layout)
        shuffles = ReduceOp(results=(states,), operands=(self._states,), over=self._lanes(), via=Via.SHUFFLES)
        first = unrolled(self._own, [shuffles])
        if parts == 1:
            return [first]
        if self._spread.parts > 1 and shares_final_fold(parts, volume(self._own) * states.reducer.words, lanes):
            storing, *others = self._once_per_block(states)
            return [first + storing, *others]
        slots, part = self._slots("parts", lines * parts, self._ranks), self._rank * self._spread.parts + self._part
        # The threads of a warp read either the same slots or neighbouring ones.
        line_stride, part_stride = (parts, 1) if lanes == WARP else (1, lines)
        start = self._line * line_stride
        storing = unrolled(self._own, self._publish(slots, start + part * part_stride, states, self._lane, lanes))
        folding = _fold_slots(total, slots, start, parts, part_stride, by_warp=folds_by_warp(parts, lanes))
        return [first + storing, unrolled(self._own, [folding])]

    def _once_per_block(self, states: Value) -> Stages:
        """The block's threads share out the lines, and then each reads the results that it needs."""
        parts, lines, threads = self._spread.parts, self._lines, self._grid.threads
        slots, totals = self._slots("parts", lines * parts, 1), self._slots("totals", lines * self._ranks, self._ranks)
        # Where there are warps enough, each takes a line. Otherwise each thread does.
        by_warp = threads % WARP == 0 and lines * WARP <= threads and folds_by_warp(parts, WARP)
        line_stride, part_stride = (parts, 1) if by_warp else (1, lines)
        own = self._line * line_stride + self._part * part_stride
        storing = unrolled(self._own, self._publish(slots, own, states, self._lane, self._spread.lanes))

        rounds = [Digit(Var("round", ceil_div(lines, threads)), Level.REGISTER)] * (lines > threads)
        if by_warp:
            taken, lane, lanes = self._thread // WARP, self._thread % WARP, WARP
        else:
            taken, lane, lanes = point_number(rounds) * threads + self._thread, ZERO, 1
        exists = open_guards([Guard(taken, 0, lines)])
        line = self._value("line", Layout((self._grid.thread, *rounds)))
        folding = replace(
            _fold_slots(line, slots, taken * line_stride, parts, part_stride, by_warp=by_warp), guards=exists
        )
        sharing = unrolled(
            rounds, [folding, *self._publish(totals, self._rank * lines + taken, line, lane, lanes, exists)]
        )
        reading = _fold_slots(self._op.result, totals, self._line, self._ranks, lines, by_warp=False)
        return [storing, sharing, unrolled(self._own, [reading])]

    def _scan(self) -> Stages:
        (starts, *ends), (states, *carries) = self._op.results, self._op.operands
        parts, vectors = self._spread.parts, tuple(digit for digit in self._op.over if digit.is_in_thread)
        first: list[KernelOp] = []
        last: list[KernelOp] = []
        if self._spread.shuffled:
            in_warp, totals, before_warp = (
                self._value(suffix, states.layout) for suffix in ("in_warp", "total", "warp")
            )
            first.append(ScanOp(results=(in_warp, totals), operands=(states,), over=self._lanes(), via=Via.SHUFFLES))
            last.append(AccumulateOp(results=(starts,), operands=(before_warp, in_warp)))
            starts, states = before_warp, totals
        carrying = ScanOp(results=(starts, *ends), operands=(states, *carries), over=vectors, via=Via.REGISTERS)
        if parts == 1:
            return [unrolled(self._own, first) * bool(first) + unrolled(self._own, [carrying, *last])]
        slots, start = self._slots("parts", self._lines * parts, 1), self._line * parts
        first += self._publish(slots, start + self._part, states, self._lane, self._spread.lanes)
        over = (*vectors, Digit(Var("part", parts), Level.ADDRESS))
        carrying = replace(carrying, operands=(slots, *carries), over=over, index=start, own=self._part, via=Via.SLOTS)
        return [unrolled(self._own, first), unrolled(self._own, [carrying, *last])]


def _fold_slots(result: Value, slots: Value, start: Index, count: int, stride: int, *, by_warp: bool) -> ReduceOp:
    over, via = (Digit(Var("part", count), Level.ADDRESS, stride),), Via.SLOTS_BY_WARP if by_warp else Via.SLOTS
    return ReduceOp(results=(result,), operands=(slots,), index=start, over=over, via=via)
