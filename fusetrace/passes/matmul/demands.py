"""What each team of a matrix product's block asks of an SM: instructions, registers and shared memory."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fusetrace.ir.analyses import VECTOR_BITS, Contiguity
from fusetrace.ir.dtypes import BF16
from fusetrace.ir.index import Var, round_up
from fusetrace.ir.schedule import Schedule, Tiling, folded_by
from fusetrace.ir.section import Access, FoldValue, Load, MapValue, ScanValue, Section, Value
from fusetrace.ir.spread import spread
from fusetrace.ir.tensor_cores import WARPGROUP
from fusetrace.passes.kernel.pairs import PAIRED_OPS
from fusetrace.passes.matmul.geometry import Geometry
from fusetrace.passes.matmul.parts import Group, Side, alignment_along
from fusetrace.passes.recomputation import instructions

_BASE_REGISTERS, _SPARE_REGISTERS = 30, 24
_SPARE_REGISTERS_BEFORE_HOPPER = 32
"""With no more than Hopper's, ptxas 13.0 spills in kernels for sm_80 whose loaders widen their weights."""
_WGMMA_REGISTERS, _MMA_REGISTERS = 26, 52
"""Beside the sums. `mma.sync` needs its operands in registers too."""
FETCHER_REGISTERS, _MOST_REGISTERS = 24, 232
_ACCESS_INSTRUCTIONS, _STEP_INSTRUCTIONS, _SHUFFLE_INSTRUCTIONS = 2.5, 24, 3
_SCATTERED_INSTRUCTIONS = 16
"""An access to a cache line for each thread or two takes as long as this many instructions."""
_BARRIER_BYTES = 256
_UNPACKING_OPS = ("shift_left", "shift_right_arithmetic", "shift_right_logical", "and", "sub", "add", "convert")
_UNPACKING_INSTRUCTIONS = 0.2
"""The `pairs` pass merges these into a few instructions for two weights."""


class Demand(NamedTuple):
    """Of one thread."""

    each_step: float
    """Instructions."""
    once: float
    """Those outside its serial loop."""
    registers: int
    streamed_bytes: float
    """What it loads from global memory in each step."""
    scratch_bytes: int
    """For the whole team's folds."""


class _Workload:
    """Some values of a section, summed up once so that many schedules can be costed quickly."""

    def __init__(self, contiguity: Contiguity, value_ids: Iterable[int], depth: Group = ()) -> None:
        section, varies = contiguity.section, contiguity.broadcast.varies
        patterns = {pattern.value: pattern for pattern in contiguity.patterns}
        self._depth = depth
        self._arithmetic: defaultdict[frozenset[Var], float] = defaultdict(float)
        """The instructions for each element, by the axes that it varies along."""
        self._accesses: list[tuple[frozenset[Var], Access, Var | None]] = []
        """Each with its contiguous axis."""
        self._folds: dict[object, tuple[frozenset[Var], FoldValue]] = {}
        self._alignments: dict[tuple[int, Group], int] = {}
        self._demands: dict[object, Demand] = {}
        for value_id in value_ids:
            value, axes = section.values[value_id], frozenset(varies[value_id])
            if isinstance(value, Access):
                pattern = patterns[value_id]
                self._accesses.append((axes, value, pattern.fastest if pattern.step == 1 else None))
            elif isinstance(value, FoldValue):
                self._folds[value.family] = axes.union(value.axes), value
            else:
                self._arithmetic[axes] += _instructions(section, value, is_prologue=bool(depth))

    def demand(self, schedule: Schedule) -> Demand:
        """Under a schedule with at most one serial loop."""
        key = (
            schedule.prefetch,
            *((each.axes, each.step > 1, each.rep, each.thread, each.lane) for each in schedule.tilings),
        )
        if key not in self._demands:
            self._demands[key] = self._demand(schedule)
        return self._demands[key]

    def _demand(self, schedule: Schedule) -> Demand:
        work = {True: float(_STEP_INSTRUCTIONS), False: 0.0}  # By whether it is in the serial loop.
        registers, streamed, scratch = float(_BASE_REGISTERS), 0.0, 0

        @functools.cache
        def placed(axes: frozenset[Var]) -> tuple[int, bool]:
            tilings = [tiling for tiling in schedule.tilings if not axes.isdisjoint(tiling.axes)]
            return math.prod(_held(each, axes, self._depth) for each in tilings), any(each.step > 1 for each in tilings)

        for axes, each_element in self._arithmetic.items():
            count, is_serial = placed(axes)
            work[is_serial] += count * each_element
        for number, (axes, access, contiguous) in enumerate(self._accesses):
            count, is_serial = placed(axes)
            width, aligned = self._widths(number, schedule, count)
            # A misaligned load is cut out of two aligned ones, and a misaligned store is made in pieces.
            work[is_serial] += count * (_ACCESS_INSTRUCTIONS / aligned + (access.dtype.bits < 16))
            if not access.buffer.is_tile and contiguous and not self._depth and _is_across(schedule, axes, contiguous):
                work[is_serial] += count / width * _SCATTERED_INSTRUCTIONS
            words = count * access.dtype.bits / 32 * (2 if aligned < width else 1)
            if isinstance(access, Load) and access.buffer.is_tile:
                registers += words
            elif isinstance(access, Load) and is_serial:
                streamed += max(words, count / width)
            elif isinstance(access, Load):
                registers += max(words, count / 2)
        for axes, fold in self._folds.values():
            (count, is_serial), folded = placed(axes), folded_by(schedule, fold)
            combine = sum(bool(node.operands) for node in (fold.reducer.ascending or fold.reducer.body).nodes)
            own = count // math.prod(_held(schedule.tilings[number], axes, self._depth) for number in folded)
            threads = spread([tiling.thread for tiling in schedule.tilings], folded)
            across = own * (math.log2(threads.lanes) + threads.parts - 1) * (combine + _SHUFFLE_INSTRUCTIONS)
            work[is_serial] += count * combine
            crosses_steps = any(schedule.tilings[number].step > 1 for number in folded)
            work[is_serial and not crosses_steps] += across
            # Each step folds its own elements first, into states of its own.
            registers += own * fold.reducer.words * (1 + crosses_steps)
            # A scan has slots for each of a thread's vectors.
            lines = own * math.prod(schedule.tilings[number].rep for number in folded if isinstance(fold, ScanValue))
            scratch += (threads.parts > 1) * 4 * fold.reducer.words * lines * (schedule.threads // threads.lanes) * 2
        registers += streamed * (1 + schedule.prefetch)
        return Demand(work[True], work[False], math.ceil(registers), 4 * streamed, scratch)

    def _widths(self, number: int, schedule: Schedule, count: int) -> tuple[int, int]:
        """Of an access's vectors, and of their aligned pieces."""
        _, access, contiguous = self._accesses[number]
        along = next((tiling for tiling in schedule.tilings if contiguous in tiling.axes), None)
        run = along.lane * (along.rep if along.axes == self._depth or along.thread == 1 else 1) if along else 1
        width = min(count, VECTOR_BITS // access.dtype.bits, run)
        if access.buffer.is_tile or along is None:
            return width, width
        if (number, along.axes) not in self._alignments:
            self._alignments[number, along.axes] = alignment_along(access, along.axes)
        return width, min(width, self._alignments[number, along.axes])


def _is_across(schedule: Schedule, axes: frozenset[Var], contiguous: Var) -> bool:
    """Whether a warp's neighbouring threads are in different rows of an access."""
    fastest = schedule.tilings[0].axes
    return contiguous not in fastest and not axes.isdisjoint(fastest)


def _instructions(section: Section, value: Value, *, is_prologue: bool) -> float:
    if not isinstance(value, MapValue):
        return instructions(value)
    if value.op in (*PAIRED_OPS, "convert") and value.dtype == BF16:
        return 0.5 + 1.5 * (value.op == "convert" and section.values[value.operands[0]].dtype.is_integer)
    if is_prologue and value.dtype.is_integer and value.op in _UNPACKING_OPS:
        return _UNPACKING_INSTRUCTIONS
    return 1 if value.op == "convert" and value.dtype.is_float else instructions(value)


@functools.lru_cache(maxsize=8)
def _workload(contiguity: Contiguity, value_ids: Sequence[int], depth: Group) -> _Workload:
    return _Workload(contiguity, value_ids, depth)


def _held(tiling: Tiling, axes: frozenset[Var], depth: Group) -> int:
    """How many different elements a thread has along the tiling, of a value that varies over these axes."""
    repeats = 1
    for axis in reversed(tiling.axes):
        if axis in axes:
            break
        repeats *= axis.extent
    if tiling.axes == depth:
        return max(1, tiling.rep * tiling.lane // repeats)
    return max(1, tiling.lane // repeats) * (tiling.rep if repeats < tiling.tile else 1)


def epilogue_demand(geometry: Geometry) -> Demand:
    epilogue = geometry.parts.epilogue
    return _workload(epilogue, range(len(epilogue.section.values)), ()).demand(geometry.epilogue)


def loader_demands(geometry: Geometry) -> list[tuple[int, Demand]]:
    """For each team that loads, with its threads."""
    return [(each.threads, _loader_demand(geometry, side, each)) for side, each in geometry.loaders.items() if each]


def _loader_demand(geometry: Geometry, side: Side, schedule: Schedule) -> Demand:
    elements = len(side.values) * math.prod(tiling.rep * tiling.lane for tiling in schedule.tilings)
    vectors = elements * side.dtype.bits / VECTOR_BITS
    if side.is_plain:
        return Demand(_STEP_INSTRUCTIONS + 2 * _ACCESS_INSTRUCTIONS * vectors, 0, _BASE_REGISTERS, 0, 0)
    demand = _workload(geometry.parts.contiguity, side.needed, geometry.parts.depth).demand(schedule)
    storing = elements / 2 + _ACCESS_INSTRUCTIONS * vectors
    if geometry.depth_steps == 1:
        # With no loop to stop it, ptxas computes many of the vectors before it stores the first.
        registers = demand.registers + math.ceil(2 * vectors)
        return demand._replace(each_step=demand.each_step + demand.once + storing, once=0, registers=registers)
    return demand._replace(each_step=demand.each_step + storing)


def team_registers(geometry: Geometry, others: Sequence[tuple[int, Demand]]) -> tuple[int, list[int]] | None:
    """For the multiplying team, and for each of these others with its threads. None if there are too few.

    0 means as many as the launch gives, which is all that a team can have before Hopper.
    """
    given = geometry.launch_registers
    multiplying = geometry.sum_registers + (_WGMMA_REGISTERS if geometry.is_hopper else _MMA_REGISTERS)
    needs = [_whole(demand.registers) for _, demand in others]
    margin = _SPARE_REGISTERS if geometry.is_hopper else _SPARE_REGISTERS_BEFORE_HOPPER
    if max(multiplying, max(needs) + margin) <= given:
        return 0, [0] * len(others)
    if not geometry.is_hopper or _whole(multiplying) > _MOST_REGISTERS:
        return None
    spare = given * geometry.threads - _whole(multiplying) * geometry.math_threads
    spare -= FETCHER_REGISTERS * WARPGROUP * geometry.has_fetcher
    spare -= sum(need * threads for need, (threads, _) in zip(needs, others, strict=True))
    if spare < 0 or max(needs) > _MOST_REGISTERS:
        return None
    bonus = spare // max(1, sum(threads for threads, _ in others)) // 8 * 8
    return _whole(multiplying), [min(need + bonus, _MOST_REGISTERS) for need in needs]


def _whole(registers: int) -> int:
    return round_up(registers, 8)


def fixed_bytes(geometry: Geometry, epilogue: Demand) -> int:
    """The shared memory of all but the operands' stages."""
    return geometry.tiles.results * geometry.result_bytes + epilogue.scratch_bytes + _BARRIER_BYTES
