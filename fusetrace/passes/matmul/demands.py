"""What each team of a matrix product's block asks of an SM: instructions, registers and shared memory."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fusetrace.ir.analyses import VECTOR_BITS, Contiguity
from fusetrace.ir.dtypes import BF16
from fusetrace.ir.index import Var
from fusetrace.ir.schedule import Schedule, Tiling, folded_by
from fusetrace.ir.section import Access, FoldValue, Load, MapValue
from fusetrace.ir.spread import spread
from fusetrace.ir.tensor_cores import WARPGROUP
from fusetrace.passes.kernel.pairs import PAIRED_OPS
from fusetrace.passes.matmul.geometry import Geometry
from fusetrace.passes.matmul.parts import Group, Side, alignment_along
from fusetrace.passes.recomputation import instructions

_BASE_REGISTERS = 30
_WGMMA_REGISTERS, _MMA_REGISTERS = 26, 52
"""Beside the sums. `mma.sync` needs its operands in registers too."""
FETCHER_REGISTERS, _MOST_REGISTERS = 24, 232
_ACCESS_INSTRUCTIONS, _STEP_INSTRUCTIONS, _SHUFFLE_INSTRUCTIONS = 2.5, 24, 3
_BARRIER_BYTES = 256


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


def demand_of(contiguity: Contiguity, schedule: Schedule, value_ids: Iterable[int], depth: Group = ()) -> Demand:
    """For these values of a section, under a schedule with at most one serial loop."""
    section, varies = contiguity.section, contiguity.broadcast.varies
    patterns = {pattern.value: pattern for pattern in contiguity.patterns}
    each_step, once, held, streamed, near, states, scratch = float(_STEP_INSTRUCTIONS), 0.0, 0.0, 0.0, 0.0, 0, 0
    families = set()
    for value_id in value_ids:
        value = section.values[value_id]
        axes = {*varies[value_id], *(value.axes if isinstance(value, FoldValue) else ())}
        tilings = [tiling for tiling in schedule.tilings if not axes.isdisjoint(tiling.axes)]
        count = math.prod(_held(tiling, axes, depth) for tiling in tilings)
        is_serial = any(tiling.step > 1 for tiling in tilings)
        work = count * instructions(value)
        if isinstance(value, MapValue) and value.op in (*PAIRED_OPS, "convert") and value.dtype == BF16:
            work = count * (0.5 + 1.5 * (value.op == "convert" and section.values[value.operands[0]].dtype.is_integer))
        elif isinstance(value, MapValue) and value.op == "convert" and value.dtype.is_float:
            work = count
        elif isinstance(value, Access):
            pattern, words = patterns[value_id], count * value.dtype.bits / 32
            along = next((each for each in tilings if pattern.fastest in each.axes and pattern.step == 1), None)
            width = min(count, VECTOR_BITS // value.dtype.bits, along.lane * along.rep if along else 1)
            aligned = width if value.buffer.is_tile or not along else min(width, alignment_along(value, along.axes))
            # A misaligned load is cut out of two aligned ones, and a misaligned store is made in pieces.
            work = count * (_ACCESS_INSTRUCTIONS / aligned + (value.dtype.bits < 16))
            words *= 2 if aligned < width else 1
            if isinstance(value, Load) and value.buffer.is_tile:
                near += words
            elif isinstance(value, Load) and is_serial:
                streamed += max(words, count / width)
            elif isinstance(value, Load):
                held += max(words, count / 2)
        elif isinstance(value, FoldValue) and value.family not in families:
            families.add(value.family)
            combine = sum(bool(node.operands) for node in (value.reducer.ascending or value.reducer.body).nodes)
            folded = folded_by(schedule, value)
            own = count // math.prod(_held(schedule.tilings[number], axes, depth) for number in folded)
            threads = spread([tiling.thread for tiling in schedule.tilings], folded)
            across = own * (math.log2(threads.lanes) + threads.parts - 1) * (combine + _SHUFFLE_INSTRUCTIONS)
            crosses_steps = any(schedule.tilings[number].step > 1 for number in folded)
            work = count * combine + across * (not crosses_steps)
            once += across * crosses_steps
            states += own * value.reducer.words
            scratch += (threads.parts > 1) * 4 * value.reducer.words * own * (schedule.threads // threads.lanes) * 2
        if is_serial:
            each_step += work
        else:
            once += work
    registers = _BASE_REGISTERS + held + streamed * (1 + schedule.prefetch) + near + states
    return Demand(each_step, once, math.ceil(registers), 4 * streamed, scratch)


def _held(tiling: Tiling, axes: set[Var], depth: Group) -> int:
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
    return demand_of(epilogue, geometry.epilogue, range(len(epilogue.section.values)))


def loader_demands(geometry: Geometry) -> list[tuple[int, Demand]]:
    """For each team that loads, with its threads."""
    return [(each.threads, _loader_demand(geometry, side, each)) for side, each in geometry.loaders.items() if each]


def _loader_demand(geometry: Geometry, side: Side, schedule: Schedule) -> Demand:
    elements = len(side.values) * math.prod(tiling.rep * tiling.lane for tiling in schedule.tilings)
    vectors = elements * side.dtype.bits / VECTOR_BITS
    if side.is_plain:
        return Demand(_STEP_INSTRUCTIONS + 2 * _ACCESS_INSTRUCTIONS * vectors, 0, _BASE_REGISTERS, 0, 0)
    demand = demand_of(geometry.parts.contiguity, schedule, side.needed, geometry.parts.depth)
    storing = elements / 2 + _ACCESS_INSTRUCTIONS * vectors
    if geometry.depth_steps == 1:
        return demand._replace(each_step=demand.each_step + demand.once + storing, once=0)
    return demand._replace(each_step=demand.each_step + storing)


def team_registers(geometry: Geometry, others: Sequence[tuple[int, Demand]]) -> tuple[int, list[int]] | None:
    """For the multiplying team, and for each of these others with its threads. None if there are too few.

    0 means as many as the launch gives, which is all that a team can have before Hopper.
    """
    given = geometry.launch_registers
    multiplying = geometry.sum_registers + (_WGMMA_REGISTERS if geometry.is_hopper else _MMA_REGISTERS)
    needs = [_whole(demand.registers) for _, demand in others]
    if max(multiplying, *needs) <= given and (not geometry.is_hopper or max(needs) + 16 <= given):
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
    return -(-registers // 8) * 8


def fixed_bytes(geometry: Geometry, epilogue: Demand) -> int:
    """The shared memory of all but the operands' stages."""
    return geometry.tiles.results * geometry.result_bytes + epilogue.scratch_bytes + _BARRIER_BYTES
