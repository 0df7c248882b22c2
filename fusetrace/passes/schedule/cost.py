"""The time that a schedule takes: a smooth maximum of its memory, instruction and latency limits.

The constants here and in `traffic` are effective values, not the hardware's own: most were fitted
to the measured times of about 9,000 candidate schedules on an H200.
"""

import copy
import math
from dataclasses import dataclass

from fusetrace.ir.target import KIB, WARP, Target, most_blocks_per_sm
from fusetrace.passes.schedule.features import Demand, FoldDemand, Span
from fusetrace.passes.schedule.keep import Keep
from fusetrace.ir.schedule import Schedule, spread
from fusetrace.passes.schedule.slots import folds_by_warp, shares_final_fold, slot_bytes
from fusetrace.passes.schedule.traffic import Extents, evicted_bytes, traffic

LAUNCH_US = 1.1
"""The gap between two kernels. Their estimates include the time to start."""

# Throughput
_SMOOTHNESS = 3.0
_L2_SPEEDUP = 2.7
_LONE_SM_SPEEDUP = 2.6
"""How much more than its share of the bandwidth an SM gets while others are idle."""
_ISSUED_PER_CYCLE = 4.0
_BLOCK_DISPATCH_CYCLES = 33.0
"""An SM takes a new block no more often than this."""
_CLUSTERED_SMS = 0.9
"""Large clusters cannot use the SMs that are left over in each part of the chip."""
_PARTS_PER_US = 4e4
"""The partial results that one cluster combines."""

# Latency
_KERNEL_START_US = 0.6
_FIRST_FETCH_US = 0.00047
"""For each instruction of a kernel, which is not in any cache at first."""
_BLOCK_START_US = 0.028
_MEMORY_LATENCY_US = 0.55
_LOADS_IN_FLIGHT = 53.0
"""Beyond this many in a thread, the compiler waits for some before it issues the rest."""
_BARRIER_US = 0.018
_CLUSTER_BARRIER_US = 1.0
_SHARED_READ_US = 0.0044
_CYCLES_PER_LONE_INSTRUCTION = 0.97

# Losses, as shares of the time
_UNOVERLAPPED, _UNOVERLAPPED_PREFETCHING = 0.63, 0.057
"""Of the lesser of memory and instruction time, where an SM has one block."""
_SCALAR_BLOCK_PENALTY = 0.042
"""For each doubling of a block without vectors, past 128 threads."""
_CLUSTER_PENALTY = 0.056
"""For each doubling of a cluster, whose blocks all wait for the slowest."""
_PARTIAL_WARP_PENALTY = 0.02
"""This one is not fitted: it settles near ties."""
_RAGGED_BARRIER_PENALTY = 0.06
"""Where a row's warps load different amounts, and then wait for each other."""
_SHARED_ROW_PENALTY = 0.063
_PASS_PENALTY = 0.04
_LOOP_PENALTY = 0.046
_FEW_WARPS_PENALTY = 0.018
"""For each halving of occupancy below a quarter."""
_ROWS_PENALTY, _SHIFTED_ROWS_PENALTY = 0.0063, 0.06
"""For each doubling of the rows that a thread holds."""
_HEAVY_SHIFT_PENALTY, _HEAVY_TILE_PENALTY = 0.19, 0.083
"""For each doubling of the registers past `_LIGHT_REGISTERS`, with shifted rows and with staging."""
_CODE_SIZE_PENALTY = 2.4e-06
"""For each unrolled instruction. It also keeps compile times short."""
_TAIL, _IDLE_TAIL = 0.64, 0.013
"""For a last wave that is nearly empty: of one block's time, and of one wave's."""

# Instructions and registers of one thread
_SETUP_INSTRUCTIONS = 8.0
_LOOP_INSTRUCTIONS = 21.0
_SHIFTED_ROW_INSTRUCTIONS = 20.0
_BASE_REGISTERS = 22
_FOLD_REGISTERS = 8
_SHIFTED_ROW_REGISTERS = 6
_GUARD_REGISTERS = 0.8
"""For each vector of a row that is masked."""
_BATCH_REGISTERS = 64
_LIGHT_REGISTERS = 64
_WIDENED_SHARE = 0.5
_ROUNDED_OFF_BLOCKS = 0.46
"""What an SM loses, on average, by holding only whole blocks."""
_MOST_REGISTERS = 232


@dataclass(frozen=True)
class Estimate:
    microseconds: float
    registers: int
    blocks_per_sm: int
    """0 if a block does not fit on an SM."""
    shared_bytes: float
    """No less than lowering takes for tiles and folds. Kept rows count too, though lowering can do without them."""


def usable_sms(schedule: Schedule, target: Target) -> int:
    return target.sm_count if schedule.cluster <= 2 else math.ceil(target.sm_count * _CLUSTERED_SMS)


def estimate(
    demand: Demand, schedule: Schedule, keep: Keep | None, target: Target, tallies: "Tallies | None" = None
) -> Estimate:
    """Schedules that differ only in steps, blocks, prefetching and what they keep may share `tallies`."""
    tallies = {} if tallies is None else tallies
    key = tuple((tiling.step, tiling.block) for tiling in schedule.tilings)
    if key not in tallies:
        tallies[key] = _Tally(demand, schedule)
    tally = tallies[key].keeping(schedule, keep)
    registers = tally.registers()
    by_shared_memory = int((target.shared_bytes_per_block + KIB) // (tally.shared_bytes + KIB))
    blocks_per_sm = min(_blocks_with(registers, schedule, target), by_shared_memory)
    if registers > _MOST_REGISTERS or blocks_per_sm == 0:
        return Estimate(math.inf, registers, 0, tally.shared_bytes)
    # The compiler's count is uncertain, so the steps in occupancy are smoothed out.
    likely = tally.likely_registers() + tally.widened_words
    by_registers = target.registers_per_sm / (likely * _warps(schedule) * WARP) - _ROUNDED_OFF_BLOCKS
    resident = max(1.0, min(by_registers, by_shared_memory, _blocks_with(1, schedule, target)))
    is_one_wave = tally.extents.blocks <= blocks_per_sm * target.sm_count
    time = _run_time(tally, max(resident, blocks_per_sm) if is_one_wave else resident, target)
    if tally.partial_bytes:
        # The kernel that combines them often shares its launch. Its reads overlap with none of this one's work.
        time += LAUNCH_US + tally.most_parts / _PARTS_PER_US + tally.partial_bytes / target.bytes_per_us
    return Estimate(time, registers, blocks_per_sm, tally.shared_bytes)


def _warps(schedule: Schedule) -> int:
    return -(-schedule.threads // WARP)


def _blocks_with(registers: int, schedule: Schedule, target: Target) -> int:
    """How many fit on an SM. Each of its schedulers has its own registers, which it hands out in eights."""
    warps = _warps(schedule)
    schedulers = max(1, min(4, target.threads_per_block // WARP))
    resident_warps = schedulers * (target.registers_per_sm // schedulers // (-(-registers // 8) * 8 * WARP))
    return min(most_blocks_per_sm(target), target.threads_per_sm // (warps * WARP), resident_warps // warps)


def _run_time(tally: "_Tally", resident: float, target: Target) -> float:
    """With this many blocks on each SM at a time."""
    schedule, blocks = tally.schedule, tally.extents.blocks
    sms = min(usable_sms(schedule, target), blocks)
    waves = max(1.0, blocks / (sms * resident))
    # The busiest SM sets the pace.
    blocks_on_sm = math.ceil(blocks / sms) if waves == 1 else blocks / sms
    warps_on_sm = blocks_on_sm * _warps(schedule)

    rereads_miss = tally.loaded_bytes / waves > target.l2_bytes / 3
    dram_bytes = tally.dram_bytes + tally.partial_bytes + tally.reread_bytes * rereads_miss
    dram_bytes += evicted_bytes(tally.demand, schedule, target.l2_bytes)
    l2_bytes = tally.l2_bytes + tally.partial_bytes + tally.reread_bytes
    sm_bytes = l2_bytes * blocks_on_sm / blocks * target.sm_count / _LONE_SM_SPEEDUP
    memory = max(dram_bytes, l2_bytes / _L2_SPEEDUP, sm_bytes) / target.bytes_per_us
    issue = warps_on_sm * tally.instructions / _ISSUED_PER_CYCLE / target.cycles_per_us
    cache = warps_on_sm * tally.cache_cycles / target.cycles_per_us
    dispatch = blocks_on_sm * _BLOCK_DISPATCH_CYCLES / target.cycles_per_us
    lone_cycles = tally.instructions * _CYCLES_PER_LONE_INSTRUCTION
    block_time = tally.waiting() + lone_cycles / target.cycles_per_us
    limits = (memory, issue, cache, dispatch, waves * block_time)
    time: float = sum(limit**_SMOOTHNESS for limit in limits) ** (1 / _SMOOTHNESS)

    # A block either loads or computes, so it is mostly other blocks that overlap the two.
    unoverlapped = _UNOVERLAPPED_PREFETCHING if schedule.prefetch else _UNOVERLAPPED
    time += unoverlapped * min(memory, issue) / min(resident, blocks_on_sm)
    time *= _slowdown(tally)
    if blocks > sms * resident / 2:
        time *= 1 + _FEW_WARPS_PENALTY * _doublings(target.threads_per_sm / 4 / (resident * schedule.threads))
    time += _KERNEL_START_US + _FIRST_FETCH_US * tally.instructions / tally.extents.steps
    return time + (math.ceil(waves) - waves) * (block_time * _TAIL + time / waves * _IDLE_TAIL)


def _slowdown(tally: "_Tally") -> float:
    """What measurements show that a kind of schedule loses, beyond the limits that are modelled."""
    schedule, is_looping = tally.schedule, tally.extents.steps > 1
    rows = math.prod(tiling.rep for tiling in schedule.tilings[1:])
    heaviness = _doublings(tally.likely_registers() / _LIGHT_REGISTERS)
    is_scalar = all(tiling.lane == 1 for tiling in schedule.tilings[:1])
    losses = (
        _CLUSTER_PENALTY * _doublings(schedule.cluster),
        _PARTIAL_WARP_PENALTY * (schedule.threads % WARP > 0),
        _RAGGED_BARRIER_PENALTY * (tally.demand.has_ragged_rows and any(tally.barrier_times.values())),
        _SHARED_ROW_PENALTY * schedule.keep_in_shared,
        _PASS_PENALTY * (tally.passes - 1),
        _LOOP_PENALTY * is_looping / (1 + _doublings(schedule.threads / 128)),
        _ROWS_PENALTY * _doublings(rows) * (not is_looping),
        _SCALAR_BLOCK_PENALTY * _doublings(schedule.threads / 128) * is_scalar,
        (_HEAVY_SHIFT_PENALTY * heaviness + _SHIFTED_ROWS_PENALTY * _doublings(rows)) * (schedule.align_to is not None),
        _HEAVY_TILE_PENALTY * heaviness * bool(schedule.staged),
        _CODE_SIZE_PENALTY * tally.instructions / tally.extents.steps,
        # The compiler may spill loads that it has no registers for.
        max(0.0, tally.streamed_words / (2 * _BATCH_REGISTERS) - 1),
    )
    return math.prod(1 + loss for loss in losses)


def _doublings(ratio: float) -> float:
    return math.log2(max(1.0, ratio))


class _Tally:
    """Adds up what one thread does, what one block holds, and what the whole grid moves."""

    def __init__(self, demand: Demand, schedule: Schedule) -> None:
        self.demand, self.schedule = demand, schedule
        self.extents = extents = Extents(schedule)
        self.instructions = _SETUP_INSTRUCTIONS + _LOOP_INSTRUCTIONS * extents.steps
        self.cache_cycles = self.shared_bytes = 0.0
        self.dram_bytes = self.l2_bytes = self.loaded_bytes = self.reread_bytes = self.partial_bytes = 0.0
        self.loads = self.streamed_words = self.kept_words = self.resident_words = 0.0
        self.shared_words = self.state_words = 0.0
        """Of the loads that rows share, and of the folds' states."""
        self.widened_words = 0.0
        """ptxas sees that a narrow value is unpacked in phase after phase, and keeps some of the wide copies."""
        self.most_parts = 0
        """The partial results that one cluster of the combining kernel will have to read."""
        self.barrier_times: dict[tuple[int, bool], float] = {}
        """Folds of one depth share their barriers."""
        crossing = (fold for fold in demand.folds if not extents.serial.isdisjoint(fold.folded))
        self.passes = 1 + len({fold.depth for fold in crossing if not fold.is_open and not fold.is_scan})

        self._compute(demand.work)
        self._move()
        for fold, count in demand.folds.items():
            self._fold(fold, count)
        if schedule.align_to is not None:
            rows = math.prod(tiling.rep for tiling in schedule.tilings[1:])
            self.instructions += _SHIFTED_ROW_INSTRUCTIONS * extents.steps * rows

    def keeping(self, schedule: Schedule, keep: Keep | None) -> "_Tally":
        """For a schedule of the same tilings, with its kept values counted too."""
        if keep is None and schedule is self.schedule:
            return self
        tally = copy.copy(self)
        tally.schedule = schedule
        if keep is not None:
            tally._keep(keep)
        return tally

    def _words_in_flight(self) -> float:
        # Where even one vector of each load is too much, the compiler issues them in batches.
        is_minimal = all(tiling.rep == 1 for tiling in self.schedule.tilings)
        return min(self.streamed_words, _BATCH_REGISTERS) if is_minimal else self.streamed_words

    def registers(self) -> int:
        in_flight, tilings = self._words_in_flight(), self.schedule.tilings
        words = max(in_flight, self.kept_words) + in_flight * self.schedule.prefetch + self.resident_words
        for span, count in self.demand.hoisted.items():
            if any(each.rep * each.step > 1 for group, each in enumerate(tilings) if group not in span.groups):
                words += min(count * self.extents.elements(span), _BATCH_REGISTERS)
        if self.demand.held and tilings[0].covered > self.demand.extents[0]:
            words += _GUARD_REGISTERS * tilings[0].rep
        words += _SHIFTED_ROW_REGISTERS * (self.schedule.align_to is not None)
        return _BASE_REGISTERS + _FOLD_REGISTERS * bool(self.demand.folds) + round(words)

    def likely_registers(self) -> float:
        """`registers` errs on the high side. This is a least-squares fit to ptxas's counts, good to about a fifth."""
        in_flight = self._words_in_flight()
        loaded = max(in_flight, self.kept_words) + self.shared_words
        temporaries = math.sqrt(self.instructions / self.extents.steps)
        return (
            12 + 0.85 * loaded + 1.1 * in_flight * self.schedule.prefetch + 1.4 * self.state_words + 0.4 * temporaries
        )

    def waiting(self) -> float:
        """The microseconds for which a block waits for memory and at barriers."""
        batches = max(1.0, self.streamed_words / max(self._words_in_flight(), 1), self.loads / _LOADS_IN_FLIGHT)
        round_trips = (1 if self.schedule.keep_in_shared else self.passes) * self.extents.steps * batches
        barriers = sum(self.barrier_times.values()) + _BARRIER_US * len(self.schedule.staged)
        return _BLOCK_START_US + _MEMORY_LATENCY_US * (round_trips + self.schedule.prefetch) + barriers

    def _compute(self, work: dict[Span, float]) -> None:
        extents = self.extents
        self.instructions += sum(cost * extents.elements(span) * extents.trips(span) for span, cost in work.items())

    def _move(self) -> None:
        staged = [self.demand.streams[value_id] for value_id in self.schedule.staged]
        is_guarded = any(tiling.covered > self.demand.extents[0] for tiling in self.schedule.tilings[:1])
        for stream, count in self.demand.stream_counts.items():
            moved = traffic(self.demand, self.extents, stream, is_staged=stream in staged)
            self.instructions += count * moved.instructions
            self.cache_cycles += count * moved.cache_cycles
            self.shared_bytes += count * moved.shared_bytes
            self.l2_bytes += count * moved.l2_bytes
            self.dram_bytes += count * moved.dram_bytes
            self.loaded_bytes += 0 if stream.is_store else count * stream.footprint
            spans_all = len(stream.span.groups) == len(self.schedule.tilings) and stream.span.lanes
            if spans_all or (self.demand.is_all_pairs and not self.extents.serial.isdisjoint(stream.span.groups)):
                self.streamed_words += count * moved.words
                self.loads += count * moved.loads
                continue
            self.shared_words += count * moved.words
            if is_guarded or self.extents.trips(stream.span) < self.extents.steps:
                self.resident_words += count * moved.words
            else:
                # What rows share is loaded as it is needed, unless a guard ties the load to its place.
                self.resident_words += min(count * moved.words, 8)

    def _keep(self, keep: Keep) -> None:
        repeated, bits = self.demand.keeping(keep)
        self._compute(repeated)
        self.kept_words = sum(count * self.extents.elements(span) for span, count in bits.items()) / 32
        values = self.demand.contiguity.section.values
        is_narrow = any(values[each].dtype.bits < 32 for each in keep.busiest)
        if is_narrow and self.passes == 1 and any(fold.depth and not fold.is_open for fold in self.demand.folds):
            self.widened_words = _WIDENED_SHARE * self.kept_words
        if self.schedule.keep_in_shared:
            self.shared_bytes += 4 * self.kept_words * self.extents.steps * self.extents.block_size
            self.cache_cycles += self.passes * self.kept_words * self.extents.steps
        else:
            self.reread_bytes = self.loaded_bytes * (self.passes - 1)

    def _fold(self, fold: FoldDemand, count: int) -> None:
        extents, tilings = self.extents, self.schedule.tilings
        results = extents.elements(fold.results) * (tilings[fold.folded[0]].rep if fold.is_scan else 1)
        elements = extents.elements(fold.span)
        is_masked = any(tilings[group].covered > self.demand.extents[group] for group in fold.folded)
        per_element = fold.combine * (1 + fold.is_scan) + is_masked / 2
        self.instructions += count * elements * extents.trips(fold.span) * per_element
        outlasts_loop = not extents.serial.isdisjoint(fold.folded) and not fold.is_scan
        self.resident_words += count * results * fold.words if outlasts_loop or results > 1 else 0
        self.state_words += count * results * fold.words
        self.streamed_words += count * elements * fold.words if fold.is_scan else 0

        times = 1 if outlasts_loop else extents.trips(fold.span)
        shuffles, combines, wait = self._exchange(fold, results)
        self.instructions += count * times * results * (shuffles * fold.words + combines * (fold.words + fold.combine))
        self.cache_cycles += count * times * results * shuffles * fold.words
        self.barrier_times[fold.depth, outlasts_loop] = times * wait
        self.shared_bytes += count * slot_bytes(self.demand, extents, fold)
        if (parts := math.prod(tilings[group].block for group in fold.folded)) > 1:
            lines = math.prod(self.demand.extents[group] for group in fold.results.groups)
            self.partial_bytes += count * parts * lines * fold.words * 4
            self.most_parts = max(self.most_parts, parts * min(lines, WARP))

    def _exchange(self, fold: FoldDemand, results: int) -> tuple[float, float, float]:
        """For one result: the shuffles and the combines across threads, and the time spent at barriers."""
        threads = self.extents.threads
        layout = spread(threads, list(fold.folded))
        ranks = math.prod(self.schedule.tilings[group].rank for group in fold.folded)
        shuffles, parts = math.log2(layout.lanes), layout.parts * ranks
        if parts == 1:
            return shuffles, shuffles, 0.0
        lines = results * math.prod(each for group, each in enumerate(threads) if group not in fold.folded)
        wait = _CLUSTER_BARRIER_US if ranks > 1 else _BARRIER_US
        if not fold.is_scan and layout.parts > 1 and shares_final_fold(parts, results * fold.words, layout.lanes):
            rounds = lines / self.extents.block_size
            reads = layout.parts * rounds / results + ranks + 3
            wait += _BARRIER_US + layout.parts * math.ceil(rounds) * _SHARED_READ_US
        else:
            reads = ranks + (6 if folds_by_warp(parts, layout.lanes) and not fold.is_scan else parts)
        return shuffles, shuffles + reads, wait


Tallies = dict[tuple[tuple[int, int], ...], _Tally]
