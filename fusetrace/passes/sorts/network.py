"""A bitonic sorting network, and how its stages are cut into kernels and into runs within a thread.

An element's *place* is its column, padded to a power of two, with its row's number in the bits above. Each stage pairs
places that differ in one bit. So a block can run all stages whose bits its tile spans, and a thread those that its own
elements span.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fusetrace.ir.index import ceil_div
from fusetrace.ir.target import WARP, Target
from fusetrace.ir.whole_kernels import Stage

_RUN_BYTES = 64
"""A tile holds runs of memory that are at least so long."""
_SECTOR_BYTES = 32
_BANK_BYTES = 4 * WARP
_MOST_THREAD_BITS = 9
_BYTES_OF_A_THREAD = 128
"""With more words in its registers, a kernel takes seconds to compile."""


class Run(NamedTuple):
    """Stages that need no element from outside a group whose places differ only in `bits`."""

    stages: tuple[Stage, ...]
    bits: tuple[int, ...]


class Schedule(NamedTuple):
    kernels: tuple[Run, ...]
    register_bits: int


def column_bits(length: int) -> int:
    return (length - 1).bit_length()


def network(length: int) -> list[Stage]:
    return [Stage(level, bit) for level in range(1, column_bits(length) + 1) for bit in reversed(range(level))]


def runs(stages: Sequence[Stage], width: int, required: Sequence[int], spare: Sequence[int]) -> Iterator[Run]:
    """Each takes as many stages as span `width` bits with the required ones. The first spare ones fill it up."""
    start = 0
    while start < len(stages):
        bits, stop = set(required), start
        while stop < len(stages) and len(bits | {stages[stop].bit}) <= width:
            bits.add(stages[stop].bit)
            stop += 1
        bits.update([each for each in spare if each not in bits][: width - len(bits)])
        yield Run(tuple(stages[start:stop]), tuple(sorted(bits)))
        start = stop


def runs_in_threads(kernel: Run, register_bits: int, word_bytes: int) -> list[Run]:
    """Between two of these, the elements change threads. Those at the ends are ones whose loads or stores coalesce."""
    found = list(runs(kernel.stages, register_bits, (), kernel.bits[::-1]))
    moving = Run((), kernel.bits[len(kernel.bits) - register_bits :])
    sector_bits = column_bits(_SECTOR_BYTES // word_bytes)
    before, after = ([moving] * (min(run.bits) < sector_bits) for run in (found[0], found[-1]))
    return [*before, *found, *after]


def padded_bit(position: int, word_bytes: int) -> int:
    """What a tile's bit adds to an address in shared memory. The gaps put a warp's elements in different banks."""
    return (1 << position) + ((1 << position) * word_bytes // _BANK_BYTES)


def tile_elements(tile_bits: int, word_bytes: int) -> int:
    return 1 + sum(padded_bit(position, word_bytes) for position in range(tile_bits))


def choose_schedule(rows: int, length: int, word_bytes: int, target: Target) -> Schedule | None:
    """None if not even a warp's tile fits in shared memory."""
    stages, options = network(length), []
    low = range(column_bits(_RUN_BYTES // word_bytes))
    thread_bits = range(column_bits(WARP), min(_MOST_THREAD_BITS, target.threads_per_block.bit_length() - 1) + 1)
    for threads, registers in itertools.product(
        thread_bits, range(1, column_bits(_BYTES_OF_A_THREAD // word_bytes) + 1)
    ):
        if tile_elements(threads + registers, word_bytes) * word_bytes <= target.shared_bytes_per_block:
            kernels = runs(stages, threads + registers, low, range(threads + registers))
            options.append(Schedule(tuple(kernels), registers))
    return min(options, key=lambda each: sort_time(each, rows, length, word_bytes, target), default=None)


def sort_time(schedule: Schedule, rows: int, length: int, word_bytes: int, target: Target) -> float:
    """In microseconds."""
    elements = rows << column_bits(length)
    costs, per_thread, time = target.costs.sort, 1 << schedule.register_bits, 0.0
    nbytes, words = 2 * elements * word_bytes, word_bytes // 4
    for kernel in schedule.kernels:
        tile, exchanges = 1 << len(kernel.bits), len(runs_in_threads(kernel, schedule.register_bits, word_bytes)) - 1
        levels = len({stage.level for stage in kernel.stages})
        ordering = len(kernel.stages) * (1 if words == 1 else 3) + levels * words + costs.element_instructions
        blocks, threads = ceil_div(ceil_div(elements, tile), target.sm_count), tile // per_thread
        registers = costs.base_registers + per_thread * words * costs.registers_per_word
        rooms = target.registers_per_sm / registers / threads, target.shared_bytes_per_block / (tile * word_bytes)
        at_once = max(1, int(min(*rooms, target.threads_per_sm / threads, blocks)))
        latency = per_thread * (ordering + 2 * exchanges) * costs.lone_cycles + exchanges * costs.exchange_cycles
        waiting = (latency + costs.memory_cycles) * ceil_div(blocks, at_once)
        computing = blocks * tile * math.hypot(ordering / costs.ordered_per_cycle, 2 * exchanges * words / WARP)
        moving = nbytes / target.bytes_per_us / (target.costs.l2_speedup if 2 * nbytes < target.l2_bytes else 1)
        time += costs.kernel_us + math.hypot(waiting / target.cycles_per_us, computing / target.cycles_per_us, moving)
    return time
