"""Reductions and scans: in the thread, then by shuffles, then through the block's or the cluster's shared memory."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from fusetrace.ir.dtypes import F32
from fusetrace.ir.index import ZERO, Guard, Index, Var, flatten, of, open_guards, variable
from fusetrace.ir.section import Apply, Coordinate, Folded, Prefix, Total
from fusetrace.ir.target import WARP
from fusetrace.kernels.lower.context import Context, Place, c_condition, c_index, dimensions, subscripts
from fusetrace.kernels.statements import Barrier, Declare, Do, Statement, nest, when
from fusetrace.passes.index.loops import count_of, number_of
from fusetrace.passes.index.staging import THREAD
from fusetrace.ir.schedule import folded_by, spread, thread_runs
from fusetrace.passes.schedule.slots import folds_by_warp, shares_final_fold

_ROUNDING_REDUCERS = ("add", "moments", "max_and_sum_exp")
_SUMS_PER_STEP = 4
"""A step with at least this many terms sums them by themselves first, which keeps long sums accurate."""
_LONGEST_RUN, _RUN = 128, 64
"""A longer serial loop sums each run of steps by itself too."""
_LONGEST_PLAIN_CARRY = 32
"""A cumulative sum that adds more terms to its carry compensates for their rounding errors."""


@dataclass
class Exchange:
    """Statements with barriers between them. The folds of one phase share their barriers."""

    stages: list[list[Statement]] = field(default_factory=lambda: [[]])
    crosses_blocks: list[bool] = field(default_factory=list)

    def add(self, statements: Sequence[Statement]) -> None:
        self.stages[-1] += statements

    def barrier(self, *, cluster: bool) -> None:
        self.stages.append([])
        self.crosses_blocks.append(cluster)


def interleave(exchanges: Sequence[Exchange]) -> list[Statement]:
    statements: list[Statement] = []
    for number in range(max((len(each.stages) for each in exchanges), default=0)):
        active = [each for each in exchanges if number < len(each.stages)]
        if number:
            statements.append(
                Barrier("cluster" if any(each.crosses_blocks[number - 1] for each in active) else "block")
            )
        statements += [statement for each in active for statement in each.stages[number]]
    return statements


class FoldCode:
    """The code for one family of sibling folds."""

    def __init__(self, context: Context, value_ids: Sequence[int]) -> None:
        fold = context.section.values[value_ids[0]]
        assert isinstance(fold, Folded)
        self.context, self.value_ids, self.fold = context, value_ids, fold
        term = context.section.values[fold.operands[0]]
        is_fused = isinstance(term, Apply) and term.op == "product" and term.dtype.is_float and isinstance(fold, Total)
        self.operands = term.operands if is_fused and fold.reducer.name == "add" else fold.operands
        """The values that it takes in. A contraction takes each term's two factors, for a fused multiply-add."""
        self.reducer = context.reducer(fold.reducer)
        loops, schedule = context.loops, context.schedule
        self.folded = folded_by(schedule, fold)
        self.own = loops.of_piece("rep", self.folded) + loops.of_piece("lane", self.folded)
        self.results = tuple(var for var in context.level(value_ids[0]) if var not in self.own)
        self.level = context.in_nesting_order([*self.results, *self.own])
        self.crosses_steps = bool(loops.of_piece("step", self.folded))
        self.is_scan = isinstance(fold, Prefix)
        self.name = context.name(f"{'scan' if self.is_scan else 'total'}{value_ids[0]}")
        self.state = self.name + subscripts(self.level if self.is_scan else self.results)
        rounds = self.crosses_steps and not self.is_scan and fold.reducer.name in _ROUNDING_REDUCERS
        self.sums_by_step = rounds and count_of(self.own) >= _SUMS_PER_STEP
        steps = count_of(loops.of_piece("step", self.folded))
        self.sums_by_run = rounds and fold.dtype.is_float and steps > _LONGEST_RUN

        threads = [tiling.thread for tiling in schedule.tilings]
        self.spread = spread(threads, self.folded)
        thread, shuffled = variable(THREAD, schedule.threads), dict(self.spread.shuffled)
        runs = [
            (stride, count, shuffled.get(stride, 1)) for stride, count in reversed(thread_runs(threads, self.folded))
        ]
        self.lane = flatten([thread // stride % lanes for stride, _, lanes in runs], [lanes for _, _, lanes in runs])
        self.part = flatten(
            [thread // (stride * lanes) % (count // lanes) for stride, count, lanes in runs],
            [count // lanes for _, count, lanes in runs],
        )
        self.lines = loops.of_piece("thread", [number for number in range(len(threads)) if number not in self.folded])
        carried = steps * count_of(loops.of_piece("rep", self.folded)) * self.spread.parts
        is_running_sum = self.is_scan and fold.reducer.name == "add" and fold.dtype.is_float
        self.compensates = is_running_sum and carried > _LONGEST_PLAIN_CARRY

    def places(self) -> dict[int, Place]:
        siblings = ((value_id, self.context.section.values[value_id]) for value_id in self.value_ids)
        return {
            value_id: Place(f"{self.state}.v{fold.result}") for value_id, fold in siblings if isinstance(fold, Folded)
        }

    def _identities(self, name: str) -> list[Statement]:
        declaration = Declare(f"{self.reducer}::State", name + dimensions(self.results))
        return [
            declaration,
            *nest(self.results, [Do(f"{name}{subscripts(self.results)} = {self.reducer}::identity()")]),
        ]

    def _combine(self, target: str, left: str, right: str) -> Do:
        return Do(f"{target} = {self.reducer}::combine({left}, {right})")

    def start(self) -> list[Statement]:
        """Goes before the serial loop, if the fold crosses it."""
        earlier = self._identities(f"{self.name}_runs") if self.sums_by_run else []
        rest = self._identities(f"{self.name}_rest") if self.compensates else []
        return earlier + rest + self._identities(f"{self.name}_carry" if self.is_scan else self.name)

    def start_step(self) -> list[Statement]:
        if self.is_scan:
            return [Declare(f"{self.reducer}::State", self.name + dimensions(self.level))]
        return self._identities(f"{self.name}_step") if self.sums_by_step else []

    @property
    def guards(self) -> list[Guard]:
        """Which elements exist."""
        return [guard for number in self.folded for guard in self.context.loops.inside(number)]

    def take(self, operands: Sequence[str], tested: Collection[Guard]) -> list[Statement]:
        """Takes in one element, given as the atoms of `self.operands`.

        This is inside the loops of `level`, where the `tested` guards are known to hold.
        """
        element = f"{{{', '.join(operands)}}}"
        condition = c_condition(guard for guard in self.guards if guard not in tested)
        masked = f"{condition} ? {self.reducer}::State{element} : {self.reducer}::identity()" if condition else element
        if self.is_scan:
            return [Do(f"{self.state} = {masked}")]
        target = f"{self.name}_step{subscripts(self.results)}" if self.sums_by_step else self.state
        if self.operands != self.fold.operands:
            return when(
                condition,
                [Do(f"{target}.v0 = fma{'f' * (self.fold.dtype == F32)}({', '.join(operands)}, {target}.v0)")],
            )
        if self._is_ascending():
            return when(condition, [Do(f"{target} = {self.reducer}::combine_ascending({target}, {element})")])
        if len(operands) > 1:
            # Too long to be predicated: a branch for every element would cost more than taking in the identity.
            return [self._combine(target, target, masked)]
        return when(condition, [self._combine(target, target, element)])

    def _is_ascending(self) -> bool:
        """Whether the reducer has a form for that, and a thread meets its last operand in rising order."""
        last = self.context.section.values[self.fold.operands[-1]]
        if self.fold.reducer.ascending is None or not isinstance(last, Coordinate):
            return False
        reach = 0
        for var in reversed([*self.context.loops.of_piece("step", self.folded), *self.own]):
            stride = last.index.stride(var)
            if stride is None or stride <= reach:
                return False
            reach += stride * var.high
        return True

    def end_step(self) -> list[Statement]:
        step = f"{self.name}_step{subscripts(self.results)}"
        statements = nest(self.results, [self._combine(self.state, self.state, step)]) if self.sums_by_step else []
        if self.sums_by_run:
            place = number_of(self.context.loops.of_piece("step", self.folded)) % _RUN
            statements += when(c_condition([Guard(place, _RUN - 1, _RUN)]), nest(self.results, self._end_run()))
        return statements

    def _end_run(self) -> list[Statement]:
        if self.fold.reducer.name == "add":
            return [Do(f"absorb({self._runs}.v0, {self.state}.v0)")]
        return [self._combine(self._runs, self._runs, self.state), Do(f"{self.state} = {self.reducer}::identity()")]

    @property
    def _runs(self) -> str:
        return f"{self.name}_runs{subscripts(self.results)}"

    def finish(self) -> Exchange:
        """Afterwards every thread has its results."""
        return self._finish_scan() if self.is_scan else self._finish_total()

    def _slots(self, stem: str, count: int) -> str:
        return self.context.shared(f"{self.name}_{stem}", f"Slot<{self.reducer}>", 4 * count * self.fold.reducer.words)

    def _publish(self, slot: str, state: str, lane: Index, lanes: int, ranks: int) -> list[Statement]:
        """Writes a state that `lanes` threads hold to a slot, in each of `ranks` blocks."""
        value = f"Slot<{self.reducer}>::of({state})"
        if ranks == 1:
            return when(c_condition(open_guards([Guard(lane, 0, 1)])), [Do(f"{slot} = {value}")])
        rounds = Var("peers", -(-ranks // lanes))
        peer = of(rounds) * lanes + lane
        write = when(
            c_condition(open_guards([Guard(peer, 0, ranks)])),
            [Do(f"*cluster_peer(&{slot}, {c_index(peer)}) = {value}")],
        )
        return nest([rounds] * (rounds.extent > 1), write)

    def _finish_total(self) -> Exchange:
        exchange, state, reducer = Exchange(), self.state, self.reducer
        exchange.add(nest(self.results, [self._combine(state, self._runs, state)]) if self.sums_by_run else [])
        shuffles = [
            Do(f"{state} = warp_fold<{reducer}, {stride}, {count}>({state})") for stride, count in self.spread.shuffled
        ]
        exchange.add(nest(self.results, shuffles) if shuffles else [])
        rank_vars = self.context.loops.of_piece("rank", self.folded)
        rank, ranks, lanes = number_of(rank_vars), count_of(rank_vars), self.spread.lanes
        parts = self.spread.parts * ranks
        if parts == 1:
            return exchange
        line, lines = number_of([*self.results, *self.lines]), count_of([*self.results, *self.lines])
        if self.spread.parts > 1 and shares_final_fold(parts, count_of(self.results) * self.fold.reducer.words, lanes):
            self._fold_once_per_block(exchange, line, lines, rank, ranks)
            return exchange

        slots, part = self._slots("parts", lines * parts), rank * self.spread.parts + self.part
        # The threads of a warp read either the same slots or neighbouring ones.
        line_stride, part_stride = (parts, 1) if lanes == WARP else (1, lines)
        own = f"{slots}[{c_index(line * line_stride + part * part_stride)}]"
        exchange.add(nest(self.results, self._publish(own, state, self.lane, lanes, ranks)))
        exchange.barrier(cluster=ranks > 1)
        by_warp = folds_by_warp(parts, lanes)
        function = (
            f"warp_fold_slots<{reducer}, {parts}>" if by_warp else f"fold_slots<{reducer}, {parts}, {part_stride}>"
        )
        exchange.add(nest(self.results, [Do(f"{state} = {function}(&{slots}[{c_index(line * line_stride)}])")]))
        return exchange

    def _fold_once_per_block(self, exchange: Exchange, line: Index, lines: int, rank: Index, ranks: int) -> None:
        """The block's threads share out the lines, and then each reads the results that it needs."""
        parts, threads, reducer = self.spread.parts, self.context.schedule.threads, self.reducer
        slots, totals = self._slots("parts", lines * parts), self._slots("totals", lines * ranks)
        # Where there are warps enough, each takes a line. Otherwise each thread does.
        by_warp = threads % WARP == 0 and lines * WARP <= threads and folds_by_warp(parts, WARP)
        own = f"{slots}[{c_index(line * parts + self.part if by_warp else line + self.part * lines)}]"
        exchange.add(nest(self.results, self._publish(own, self.state, self.lane, self.spread.lanes, 1)))
        exchange.barrier(cluster=False)
        rounds, thread = Var("round", -(-lines // threads)), variable(THREAD, threads)
        if by_warp:
            taken, lane, lanes = thread // WARP, thread % WARP, WARP
            folding = f"warp_fold_slots<{reducer}, {parts}>(&{slots}[{c_index(taken * parts)}])"
        else:
            taken, lane, lanes = of(rounds) * threads + thread, ZERO, 1
            folding = f"fold_slots<{reducer}, {parts}, {lines}>(&{slots}[{c_index(taken)}])"
        total = f"{self.name}_line"
        body = [
            Declare("const auto", total, folding),
            *self._publish(f"{totals}[{c_index(rank * lines + taken)}]", total, lane, lanes, ranks),
        ]
        exchange.add(
            nest([rounds] * (rounds.extent > 1), when(c_condition(open_guards([Guard(taken, 0, lines)])), body))
        )
        exchange.barrier(cluster=ranks > 1)
        exchange.add(
            nest(
                self.results,
                [Do(f"{self.state} = fold_slots<{reducer}, {ranks}, {lines}>(&{totals}[{c_index(line)}])")],
            )
        )

    def _finish_scan(self) -> Exchange:
        exchange, reducer, parts = Exchange(), self.reducer, self.spread.parts
        loops = self.context.loops
        reps, lanes = loops.of_piece("rep", self.folded), loops.of_piece("lane", self.folded)
        vectors = [*self.results, *reps]
        before, total = (f"{self.name}_{stem}{subscripts(vectors)}" for stem in ("before", "total"))
        start = f"{self.name}_start"
        stride, count = self.spread.shuffled[0] if self.spread.shuffled else (1, 1)
        within = [
            Do(f"{total} = {reducer}::identity()"),
            *nest(lanes, [Do(f"{self.state} = {total} = {reducer}::combine({total}, {self.state})")]),
            Do(
                f"{before} = warp_scan<{reducer}, {stride}, {count}>({total})"
                if count > 1
                else f"{before} = {reducer}::identity()"
            ),
        ]
        first_slot = None
        if parts > 1:
            first = number_of([*vectors, *self.lines]) * parts
            slots = self._slots("parts", math.prod([count_of([*vectors, *self.lines]), parts]))
            within += self._publish(f"{slots}[{c_index(first + self.part)}]", total, self.lane, count, 1)
            first_slot = f"{slots}[{c_index(first)}]"
        exchange.add(
            [Declare(f"{reducer}::State", f"{self.name}_{stem}{dimensions(vectors)}") for stem in ("before", "total")]
        )
        exchange.add(nest(vectors, within))
        if parts > 1:
            exchange.barrier(cluster=False)
        across = self._advance_carry(start, total, first_slot) + [self._combine(start, start, before)] * (count > 1)
        exchange.add(nest(vectors, [*across, *nest(lanes, [self._combine(self.state, start, self.state)])]))
        return exchange

    def _advance_carry(self, start: str, total: str, first_slot: str | None) -> list[Statement]:
        """Takes in a warp's total, or those of all the parts from their slots. `start` is what precedes this part."""
        reducer = self.reducer
        carry, rest = (f"{self.name}_{stem}{subscripts(self.results)}" for stem in ("carry", "rest"))

        def scanned_into(state: str) -> str:
            return f"scan_slots<{reducer}, {self.spread.parts}>({state}, &{first_slot}, {c_index(self.part)})"

        compensated = [self._combine(rest, rest, total), Do(f"absorb({carry}.v0, {rest}.v0)")]
        if first_slot is None:
            advance = compensated if self.compensates else [self._combine(carry, carry, total)]
            return [Declare("auto", start, carry), *advance]
        if not self.compensates:
            return [Declare("auto", start, scanned_into(carry))]
        return [
            Do(f"{total} = {reducer}::identity()"),
            Declare("auto", start, f"{reducer}::combine({carry}, {scanned_into(total)})"),
            *compensated,
        ]
