"""Follows a kernel's regions phase by phase. Small carries are the loop's own, and the others stay in memory."""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

from fusetrace.ir.dtypes import BOOL, I32, U32
from fusetrace.ir.index import ZERO, Guard, Index, Var, of, unflatten
from fusetrace.ir.kernel.ops import ExitOp, KernelOp, LoadOp, RegionOp, StoreOp, TileLoopOp, walk
from fusetrace.ir.kernel.routine import Grid, Routine
from fusetrace.ir.kernel.values import Digit, Layout, Level, Space, Value
from fusetrace.ir.nodes import Graph, Loop, Node, Reduce, Scatter, Uninitialised
from fusetrace.ir.reducers import simple
from fusetrace.ir.target import Target
from fusetrace.ir.whole_kernels import Exit, Worker
from fusetrace.passes.loops.batch import Batch, find_batch
from fusetrace.passes.loops.flat import Flat, Region
from fusetrace.passes.loops.phases import Plan, local_axes
from fusetrace.passes.lower.elements import Elements
from fusetrace.passes.lower.emitter import Emitter, Scalars, Unfusable
from fusetrace.passes.lower.homes import InMemory, InRegisters, parameter, points
from fusetrace.passes.lower.loop.memory import Memory, Side, on_side, type_of
from fusetrace.passes.lower.loop.sweeps import Store, Sweeps
from fusetrace.passes.lower.loop.team import Team, choose_team

_ASSUMED_REGISTERS = 128


class LoweredLoop(NamedTuple):
    routine: Routine
    team: Team
    member: Index
    extras: tuple[Node, ...]
    """The types of the routine's outputs after those of the work."""
    zeroed: int
    """So many of the last must start as zeros. If it has an `Exit`, the very last says whether that was taken."""
    updated: tuple[tuple[int, int], ...]
    """(output, input): the output must start as that input."""


def lower_loop(work: Graph, worker: Worker, target: Target) -> LoweredLoop:
    """Raises `Unfusable` if this worker cannot run it."""
    flat = Flat(work)
    return lower_plan(Plan(flat, Batch() if worker is Worker.GRID else find_batch(flat), worker), target)


def lower_plan(plan: Plan, target: Target) -> LoweredLoop:
    team, protected = choose_team(plan, target), frozenset[int]()
    while True:
        lowering = _Lowering(plan, team, protected, target)
        lowered = lowering.lowered()
        if not lowering.memory.overwritten:
            return lowered
        if lowering.memory.overwritten <= protected:
            raise Unfusable("it has no order in which to update its arrays")
        protected |= lowering.memory.overwritten


class _Lowering:
    def __init__(self, plan: Plan, team: Team, protected: Set[int], target: Target) -> None:
        self._plan, self._flat, self._team = plan, plan.flat, team
        self._block = Digit(Var("own_block", team.blocks), Level.BLOCK)
        self._grid = Grid(team.blocks, team.threads, 1, (self._block,))
        self._emitter = Emitter(Layout((self._grid.thread,)))
        self._elements = Elements(plan.flat.graph, self._emitter)
        self._member = self._own_member()
        in_batch = unflatten(self._member, plan.batch.extents)
        self.memory = Memory(plan, self._member, in_batch, protected, target)
        self._sweeps = Sweeps(plan, team, self._elements, self.memory, in_batch)
        self._inputs = [parameter(f"in{each}", plan.flat[each]) for each in plan.flat.inputs]
        self._elements.homes |= dict(enumerate(self._inputs))
        self._elements.unfolded = {
            each: self._sweeps.given(plan.batch.of_access(each))
            for each, node in enumerate(plan.flat.graph.nodes)
            if isinstance(node, Reduce)
        }
        self._gave_up = parameter("gave_up", Node(shape=(), dtype=I32))
        self._updated: list[tuple[int, int]] = []

    def _own_member(self) -> Index:
        emitter, team, members = self._emitter, self._team, self._plan.batch.members
        if team.worker is not Worker.THREAD:
            return of(self._block.var) if team.worker is Worker.BLOCK else ZERO
        number = of(self._block.var) * team.threads + of(self._grid.thread.var)
        if number.high >= members:
            emitter.add(ExitOp(operands=(emitter.mask([Guard(number, members, number.high + 1)]),)))
        return emitter.position(emitter.iota(number), members)

    def lowered(self) -> LoweredLoop:
        flat, memory, team = self._flat, self.memory, self._team
        self._region(
            flat.top, [Store(each, each, home) for each, home in zip(flat.top.outputs, memory.outputs, strict=True)]
        )
        body = tuple(self._emitter.body)
        barrier = parameter("arrivals", Node(shape=(), dtype=U32)).array if team.worker is Worker.GRID else None
        zeroed = [barrier] if barrier else []
        zeroed += [self._gave_up.array] * any(isinstance(node, Exit) for node in flat.graph.nodes)
        loaded = {op.operands[0] for op in walk(body) if isinstance(op, LoadOp)}
        inputs = tuple((at, home.array) for at, home in enumerate(self._inputs) if home.array in loaded)
        outputs = (*(home.array for home in memory.outputs), *memory.scratch, *zeroed)
        given = [*(array for _, array in inputs), *(home.array for home in memory.outputs)]
        moved = _bytes_moved(body, team.blocks * team.threads)
        routine = Routine(
            grid=replace(self._grid, barrier=barrier),
            inputs=inputs,
            outputs=outputs,
            index_type=I32,
            body=body,
            summary=(team.describe(self._plan.batch.members),),
            registers=_ASSUMED_REGISTERS,
            bytes_read=sum(min(array.nbytes, moved[LoadOp, array]) for array in given),
            bytes_written=sum(min(array.nbytes, moved[StoreOp, array]) for array in given),
            kind="loop",
        )
        extras = (*map(type_of, memory.scratch), *(Node(shape=(), dtype=each.dtype) for each in zeroed))
        return LoweredLoop(routine, team, self._member, extras, len(zeroed), tuple(self._updated))

    # Straight-line work

    def _region(self, region: Region, outputs: Sequence[Store]) -> None:
        phases = self._plan.phases[region]
        for phase in phases:
            with self._emitter.phase(self._team.scope):
                for node_id in phase.small:
                    self._compute(node_id)
            control = None if phase.control is None else self._flat[phase.control]
            if isinstance(control, Loop):
                assert phase.control is not None
                self._loop(phase.control, control, phase.swept)
            else:
                self._sweep(phase.swept, outputs if phase is phases[-1] else ())
                if phase.control is not None:
                    self._branch(phase.control)

    def _compute(self, node_id: int) -> None:
        node, emitter = self._flat[node_id], self._emitter
        if isinstance(node, Exit):
            is_taken = self._elements.value(node.operands[0], ())
            one, either = emitter.constant(1, I32), simple("or", I32).body
            self._gave_up.write(emitter, (), one, (), None, [is_taken], combiner=either, is_atomic=True)
            emitter.add(ExitOp(operands=(is_taken,)))
        else:
            self._keep([node_id], self._scalars([(node_id, node_id)]))

    def _scalars(self, pairs: Iterable[tuple[int, int]]) -> Scalars:
        """The worker's elements of each (value, name), one after another."""
        return tuple(self._elements.value(value, at) for value, name in pairs for at in self._points(name))

    def _points(self, name: int) -> Iterator[tuple[Index, ...]]:
        return points(self._flat[name].shape, self._sweeps.given(self._plan.batch.of(name)))

    def _keep(self, names: Iterable[int], scalars: Iterable[Value]) -> None:
        remaining = iter(scalars)
        for name in names:
            shape, values = self._flat[name].shape, tuple(next(remaining) for _ in self._points(name))
            self._elements.homes[name] = InRegisters(local_axes(shape, self._plan.batch.of(name)), shape, values)

    def _sweep(self, swept: Sequence[int], handed_on: Sequence[Store]) -> None:
        """First the scatters' targets are put in place, and last what had to wait for a sweep of its own."""
        flat, home = self._flat, self.memory.home
        special = [each for each in swept if self._plan.has_own_sweep(each)]
        scatters = (each for each in special if isinstance(flat[each], Scatter))
        self._run([Store(flat[each].operands[0], each, home(each)) for each in scatters])
        plain = [Store(each, each, home(each)) for each in swept if each not in special]
        self._run([*plain, *(each for each in handed_on if each.value not in swept)], special)
        self._elements.homes |= {each.value: each.home for each in plain}
        self._run([each for each in handed_on if each.value in swept])

    def _run(self, stores: Sequence[Store], special: Sequence[int] = ()) -> None:
        """A value that is in its home already is left there."""
        memory, needed, staying = self.memory, [], []
        for store in stores:
            if isinstance(self._flat[store.value], Uninitialised) and store.home.array.space is Space.GLOBAL:
                memory.note_write(store.home, store.value)
            elif self._elements.homes.get(store.value) == store.home:
                staying.append(store)
            elif self._flat[store.like].size:
                needed.append(store)
        self._sweeps.run(needed, special)
        for store in staying:
            memory.require(store.home, store.value, store.value)

    def _name(self, name: int, home: InMemory) -> None:
        """What was put in the home is known by this name from now on."""
        self._elements.homes[name] = home
        self.memory.note_write(home, name)

    # Control

    def _loop(self, loop_id: int, loop: Loop, swept: Sequence[int]) -> None:
        flat, memory, emitter = self._flat, self.memory, self._emitter
        (body,), var = flat.bodies[loop_id], Var(emitter.names.fresh("trip"), loop.trips or 1)
        stored = {each: memory.home(each) for each in body.carries if each not in self._plan.small}
        small, doubled = [each for each in body.carries if each not in stored], stored.keys() & memory.protected

        has_sides = bool(doubled) or self._team.worker is Worker.GRID

        def side_of(carries: Scalars) -> Side:
            return Side(var, emitter.position(carries[-1], 2) if has_sides else ZERO)

        def homes_on(side: Side, copy: int) -> dict[int, InMemory]:
            return {each: on_side(home, side, copy) if each in doubled else home for each, home in stored.items()}

        def trip(carries: Scalars) -> Scalars:
            outer, side = self._sweeps.side, side_of(carries)
            self._keep(small, carries)
            for carry, home in homes_on(side, 0).items():
                self._name(carry, home)
            memory.nexts |= homes_on(side, 1)
            self._sweeps.side = side
            self._region(body, _handed_on(body.outputs, body.carries, memory.nexts))
            self._sweeps.side = outer
            other_side = [emitter.map("xor", carries[-1], emitter.constant(1, I32))] if has_sides else []
            return (*self._in_registers(body.outputs, body.carries), *other_side)

        if flat.region_of[loop_id] is flat.top:
            self._update_in_place(_handed_on(loop.operands, body.carries, stored))
        self._sweep(swept, _handed_on(loop.operands, body.carries, stored))
        firsts = (*self._in_registers(loop.operands, body.carries), *[emitter.constant(0, I32)] * has_sides)
        emitter.source = loop.source
        lasts = emitter.loop(var, firsts, trip, is_counted=loop.trips is not None)
        self._keep(small, lasts)
        homes = homes_on(side_of(lasts), 0)
        for position, carry in enumerate(body.carries):
            if (result := flat.results.get((loop_id, position))) is not None and carry in small:
                self._elements.homes[result] = self._elements.homes[carry]
            elif result is not None:
                self._name(result, replace(homes[carry], copies=(0, 1)) if carry in doubled else homes[carry])

    def _update_in_place(self, firsts: Iterable[Store]) -> None:
        """An input that only starts a carry need not be copied to the output in which that is kept."""
        flat, outputs = self._flat, [each.array for each in self.memory.outputs]
        for store in firsts:
            uses = len(flat.users[store.value]) + sum(store.value in region.outputs for region in flat.regions)
            if store.value in flat.inputs and uses == 1 and store.home.array in outputs:
                self._updated.append((outputs.index(store.home.array), store.value))
                self._name(store.value, store.home)

    def _in_registers(self, values: Sequence[int], names: Sequence[int | None]) -> Scalars:
        """Those of the values that are handed on under the name of a small node."""
        pairs = zip(values, names, strict=True)
        with self._emitter.phase(self._team.scope):
            return self._scalars(
                (value, name) for value, name in pairs if name is not None and name in self._plan.small
            )

    def _branch(self, branch_id: int) -> None:
        flat, memory, emitter = self._flat, self.memory, self._emitter
        arms, before, afterwards = flat.bodies[branch_id], dict(memory.holders), []
        results = [flat.results.get((branch_id, position)) for position in range(len(arms[0].outputs))]
        stored = {each: memory.home(each) for each in results if each is not None and each not in self._plan.small}
        with emitter.phase(self._team.scope):
            index = self._elements.value(flat[branch_id].operands[0], ())

        def take(arm: Region) -> Scalars:
            memory.holders = dict(before)
            self._region(arm, _handed_on(arm.outputs, results, stored))
            afterwards.append(memory.holders)
            return self._in_registers(arm.outputs, results)

        def choose_from(number: int) -> Scalars:
            if number == len(arms) - 1:
                return take(arms[number])
            is_taken = emitter.map("eq", index, emitter.constant(number, index.dtype), dtype=BOOL)
            return emitter.branch(is_taken, functools.partial(take, arms[number]), lambda: choose_from(number + 1))

        self._keep((each for each in results if each is not None and each not in stored), choose_from(0))
        memory.holders = {at: each for at, each in before.items() if all(arm.get(at) == each for arm in afterwards)}
        for result, home in stored.items():
            self._name(result, home)


def _handed_on(values: Sequence[int], names: Sequence[int | None], homes: Mapping[int, InMemory]) -> list[Store]:
    pairs = zip(values, names, strict=True)
    return [Store(value, name, homes[name]) for value, name in pairs if name is not None and name in homes]


def _bytes_moved(body: Sequence[KernelOp], threads: int) -> Counter[tuple[type, Value]]:
    """Roughly, for each kind of access and each array. A `while` counts as one trip."""
    moved: Counter[tuple[type, Value]] = Counter()
    for op in body:
        if isinstance(op, LoadOp | StoreOp):
            share = min((_share_that_holds(each) for each in op.guards), default=1)
            moved[type(op), op.operands[0]] += math.ceil(threads * share) * op.operands[0].dtype.bits // 8
        elif isinstance(op, RegionOp):
            trips = 1 if isinstance(op, TileLoopOp) else op.digit.var.extent
            moved.update({key: trips * count for key, count in _bytes_moved(op.body, threads).items()})
    return moved


def _share_that_holds(guard: Guard) -> float:
    low, stop = guard.index.low, guard.index.high + 1
    return (min(guard.stop, stop) - max(guard.start, low)) / (stop - low)
