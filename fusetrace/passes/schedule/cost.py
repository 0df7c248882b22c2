"""The time that a schedule takes: a smooth maximum of its memory, instruction and latency limits."""

import math
from typing import NamedTuple

from fusetrace.ir.index import round_up
from fusetrace.ir.schedule import Schedule
from fusetrace.ir.target import KIB, WARP, Target, most_blocks_per_sm
from fusetrace.passes.schedule.extents import Extents
from fusetrace.passes.schedule.features import CostFeatures, GroupSet
from fusetrace.passes.schedule.fold_cost import FoldCost, fold_cost
from fusetrace.passes.schedule.keep import Keep
from fusetrace.passes.schedule.traffic import Traffic, evicted_bytes, traffic

_MOST_REGISTERS = 232
_LIGHT_REGISTERS = 64
_BATCH_REGISTERS = 64
"""The compiler issues loads in batches of about this many words."""
# A bound on one thread's registers, which decides whether a schedule is allowed at all.
_BASE_REGISTERS = 22
_FOLD_REGISTERS = 8
_SHIFTED_ROW_REGISTERS = 6
_GUARD_REGISTERS = 0.8
"""For each vector of a row that is masked."""


class Estimate(NamedTuple):
    microseconds: float
    """Without the gap before the launch."""
    registers: int
    blocks_per_sm: int
    """0 if a block does not fit on an SM."""
    scratch_bytes: float
    """No less than the shared memory that its tiles and its folds take."""


class Options(NamedTuple):
    """What a schedule has besides its tilings, its staging and its shifted rows."""

    keep: Keep | None = None
    keep_in_shared: bool = False
    prefetch: bool = False


def usable_sms(cluster: int, target: Target) -> int:
    return target.sm_count if cluster <= 2 else math.ceil(target.sm_count * target.costs.clustered_sms)


def estimate(features: CostFeatures, schedule: Schedule, keep: Keep | None, target: Target) -> Estimate:
    anchor = None if schedule.align_to is None else features.summaries[schedule.align_to]
    tally = Tally(features, Extents(schedule.tilings, anchor, target.costs), schedule.staged, target)
    return tally.estimate(Options(keep, schedule.keep_in_shared, schedule.prefetch))


def _doublings(ratio: float) -> float:
    return math.log2(ratio) if ratio > 1 else 0.0


class _Usage(NamedTuple):
    """What depends on the options too."""

    instructions: float
    cache_cycles: float
    reread_bytes: float
    likely_registers: float
    """The compiler's count, good to about a fifth."""


class Tally:
    """Adds up what one thread does under some tilings, what one block holds, and what the whole grid moves."""

    def __init__(self, features: CostFeatures, extents: Extents, staged: tuple[int, ...], target: Target) -> None:
        self.features, self.extents, self.staged, self.target = features, extents, staged, target
        costs = target.costs
        self.instructions = (
            costs.setup_instructions + costs.loop_instructions * extents.steps + self._work(features.work)
        )
        if extents.anchor:
            self.instructions += costs.shifted_row_instructions * extents.steps * extents.rows
        self.cache_cycles = self.scratch_bytes = self.dram_bytes = self.l2_bytes = self.partial_bytes = 0.0
        self.loads = self.streamed_words = 0.0
        """Of the accesses that have an element for each point, in one step."""
        self.shared_words = self.resident_words = self.state_words = 0.0
        """Of the loads that rows share, of what is held while loads are under way, and of the folds' states."""
        self.stepped_words = 0.0
        """Of the loads that a row shares and that change with each step. Prefetching holds them for two steps."""
        self.combined_parts, self.barrier_us, self.sweeps = 0, 0.0, 1
        self._add_accesses()
        self._add_folds()
        self.dram_bytes += evicted_bytes(features, extents, target.l2_bytes) if features.has_large_tables else 0
        is_minimal = all(tiling.rep == 1 for tiling in extents.tilings)
        # Where even one vector of each load is too much, the compiler issues them in batches.
        self.words_in_flight = min(self.streamed_words, _BATCH_REGISTERS) if is_minimal else self.streamed_words
        self.other_registers = self._other_registers()

    def _work(self, work: dict[GroupSet, float]) -> float:
        extents = self.extents
        return sum([cost * extents.elements(span) * extents.trips(span) for span, cost in work.items()])

    def _add_accesses(self) -> None:
        features, extents, known = self.features, self.extents, self.extents.known
        staged = [features.summaries[value_id] for value_id in self.staged]
        is_guarded = any(extents.overshoots[:1])
        for summary, count in features.summary_counts.items():
            key = summary, summary in staged
            moved: Traffic = known.get(key) or known.setdefault(key, traffic(extents, summary, is_staged=key[1]))
            self.instructions += count * moved.instructions
            self.cache_cycles += count * moved.cache_cycles
            self.scratch_bytes += count * moved.shared_bytes
            self.l2_bytes += count * moved.l2_bytes
            self.dram_bytes += count * moved.dram_bytes
            span, words = summary.span, count * moved.words
            spans_all = len(span.groups) == len(extents.tilings) and span.elements
            if spans_all or (features.is_all_pairs and not extents.serial.isdisjoint(span.groups)):
                self.streamed_words += words
                self.loads += count * moved.loads
            else:
                self.shared_words += words
                self.stepped_words += words * (extents.trips(span) > 1 and not summary.is_store)
                # What rows share is loaded as it is needed, unless a guard or a loop ties the load to its place.
                self.resident_words += words if is_guarded or extents.trips(span) < extents.steps else min(words, 8)

    def _add_folds(self) -> None:
        extents, known = self.extents, self.extents.known
        waits: dict[tuple[int, bool], float] = {}  # Folds of one depth share their barriers.
        sweep_ends, outside_loop, slots_in_loop = set(), set(), 0
        for fold, count in self.features.folds.items():
            cost: FoldCost = known.get(fold) or known.setdefault(fold, fold_cost(extents, fold))
            self.instructions += count * cost.instructions
            self.cache_cycles += count * cost.cache_cycles
            self.state_words += count * cost.state_words
            self.resident_words += count * cost.resident_words
            self.streamed_words += count * cost.streamed_words
            self.partial_bytes += count * cost.partial_bytes
            self.combined_parts = max(self.combined_parts, cost.combined_parts)
            self.scratch_bytes += count * cost.slot_bytes
            waits[fold.depth, cost.outlasts_loop] = cost.wait_us
            slots_in_loop += count * cost.slot_bytes * cost.is_in_loop
            if not fold.is_terminal and not cost.is_in_loop:
                outside_loop.add(fold.depth)
                sweep_ends.update([fold.depth] * cost.outlasts_loop)
        self.scratch_bytes += slots_in_loop * len(outside_loop)
        self.barrier_us, self.sweeps = sum(waits.values()), 1 + len(sweep_ends)

    def _other_registers(self) -> float:
        """All but those of the loads that are under way and of the kept values. It errs on the high side."""
        features, extents = self.features, self.extents
        words = self.resident_words + _SHIFTED_ROW_REGISTERS * bool(extents.anchor)
        for span, count in features.hoisted.items():
            if not extents.repeating.issubset(span.groups):
                words += min(count * extents.elements(span), _BATCH_REGISTERS)
        if features.persistent and extents.overshoots[0]:
            words += _GUARD_REGISTERS * extents.tilings[0].rep
        return words

    def estimate(self, options: Options) -> Estimate:
        features, extents, target, costs = self.features, self.extents, self.target, self.target.costs
        instructions, cache_cycles, shared_bytes = self.instructions, self.cache_cycles, self.scratch_bytes
        kept_words = widened_words = reread_bytes = 0.0
        if options.keep:
            kept = features.keeping(options.keep)
            instructions += self._work(kept.repeated)
            kept_words = sum([bits * extents.elements(span) for span, bits in kept.bits.items()]) / 32
            widened_words = costs.widened_registers * kept_words * (kept.is_unpacked_twice and self.sweeps == 1)
            if options.keep_in_shared:
                shared_bytes += 4 * kept_words * extents.steps * extents.block_size
                cache_cycles += self.sweeps * kept_words * extents.steps
            else:
                reread_bytes = features.loaded_bytes * (self.sweeps - 1)

        held, prefetched = max(self.words_in_flight, kept_words), self.words_in_flight * options.prefetch
        registers = (
            _BASE_REGISTERS + _FOLD_REGISTERS * bool(features.folds) + round(held + prefetched + self.other_registers)
        )
        registers += round(2 * self.stepped_words) * options.prefetch
        by_threads = min(most_blocks_per_sm(target), target.threads_per_sm // (extents.warps * WARP))
        by_shared_memory = int((target.shared_bytes_per_block + KIB) // (shared_bytes + KIB))
        blocks_per_sm = min(self._blocks_with(registers), by_threads, by_shared_memory)
        if registers > _MOST_REGISTERS or blocks_per_sm == 0:
            return Estimate(math.inf, registers, 0, self.scratch_bytes)

        likely = costs.base_registers + costs.loaded_registers * (held + self.shared_words)
        likely += costs.prefetched_registers * prefetched + costs.state_registers * self.state_words
        likely += costs.temporary_registers * math.sqrt(instructions / extents.steps)
        # The compiler's count is uncertain, so the steps in occupancy are smoothed out.
        by_registers = (
            target.registers_per_sm / ((likely + widened_words) * extents.warps * WARP) - costs.rounded_off_blocks
        )
        resident = max(1.0, min(by_registers, by_shared_memory, by_threads, self._blocks_with(1)))
        if extents.blocks <= blocks_per_sm * target.sm_count:
            resident = max(resident, blocks_per_sm)
        time = self._run_time(options, _Usage(instructions, cache_cycles, reread_bytes, likely), resident)
        if self.partial_bytes:
            # The kernel that combines them often shares its launch. Its reads overlap with none of this one's work.
            time += (
                costs.launch_us + self.combined_parts / costs.parts_per_us + self.partial_bytes / target.bytes_per_us
            )
        return Estimate(time, registers, blocks_per_sm, self.scratch_bytes)

    def _blocks_with(self, registers: int) -> int:
        """How many an SM has registers for. Each of its schedulers has its own, and hands them out in eights."""
        schedulers = max(1, min(4, self.target.threads_per_block // WARP))
        warps = schedulers * (self.target.registers_per_sm // schedulers // (round_up(registers, 8) * WARP))
        return warps // self.extents.warps

    def _run_time(self, options: Options, usage: _Usage, resident: float) -> float:
        """With this many blocks on each SM at a time."""
        extents, target, costs, blocks = self.extents, self.target, self.target.costs, self.extents.blocks
        sms = min(usable_sms(extents.cluster, target), blocks)
        waves = max(1.0, blocks / (sms * resident))
        # The busiest SM sets the pace.
        blocks_on_sm = math.ceil(blocks / sms) if waves == 1 else blocks / sms
        warps_on_sm = blocks_on_sm * extents.warps

        rereads_miss = self.features.loaded_bytes / waves > target.l2_bytes / 3
        dram_bytes = self.dram_bytes + self.partial_bytes + usage.reread_bytes * rereads_miss
        l2_bytes = self.l2_bytes + self.partial_bytes + usage.reread_bytes
        sm_bytes = l2_bytes * blocks_on_sm / blocks * target.sm_count / costs.lone_sm_speedup
        memory = max(dram_bytes, l2_bytes / costs.l2_speedup, sm_bytes) / target.bytes_per_us
        issue = warps_on_sm * usage.instructions / costs.issued_per_cycle / target.cycles_per_us
        cache = warps_on_sm * usage.cache_cycles / target.cycles_per_us
        dispatch = blocks_on_sm * costs.block_dispatch_cycles / target.cycles_per_us
        block_time = (
            self._waiting(options) + usage.instructions * costs.cycles_per_lone_instruction / target.cycles_per_us
        )
        limits = (memory, issue, cache, dispatch, waves * block_time)
        time: float = sum([limit**costs.smoothness for limit in limits]) ** (1 / costs.smoothness)

        # A block either loads or computes, so it is mostly other blocks that overlap the two.
        unoverlapped = costs.unoverlapped_prefetching if options.prefetch else costs.unoverlapped
        time += unoverlapped * min(memory, issue) / min(resident, blocks_on_sm)
        time *= self._slowdown(options, usage)
        if blocks > sms * resident / 2:
            time *= 1 + costs.few_warps_penalty * _doublings(
                target.threads_per_sm / 4 / (resident * extents.block_size)
            )
        time += costs.kernel_start_us + costs.first_fetch_us * usage.instructions / extents.steps
        return time + (math.ceil(waves) - waves) * (block_time * costs.tail + time / waves * costs.idle_tail)

    def _waiting(self, options: Options) -> float:
        """The microseconds for which a block waits for memory and at barriers."""
        costs = self.target.costs
        batches = max(1.0, self.streamed_words / max(self.words_in_flight, 1), self.loads / costs.loads_in_flight)
        round_trips = (1 if options.keep_in_shared else self.sweeps) * self.extents.steps * batches
        barriers = self.barrier_us + costs.barrier_us * len(self.staged)
        return costs.block_start_us + costs.memory_latency_us * (round_trips + options.prefetch) + barriers

    def _slowdown(self, options: Options, usage: _Usage) -> float:
        """What measurements show that a kind of schedule loses, beyond the limits that are modelled."""
        extents, costs, is_looping = self.extents, self.target.costs, self.extents.steps > 1
        rows, width = _doublings(extents.rows), _doublings(extents.block_size / 128)
        heaviness = _doublings(usage.likely_registers / _LIGHT_REGISTERS)
        is_scalar = not extents.tilings or extents.tilings[0].lane == 1
        losses = (
            costs.cluster_penalty * _doublings(extents.cluster),
            costs.partial_warp_penalty * (extents.block_size % WARP > 0),
            costs.ragged_barrier_penalty * (self.features.has_ragged_rows and self.barrier_us > 0),
            costs.shared_row_penalty * options.keep_in_shared,
            costs.sweep_penalty * (self.sweeps - 1),
            costs.loop_penalty / (1 + width) if is_looping else costs.rows_penalty * rows,
            costs.scalar_block_penalty * width * is_scalar,
            (costs.heavy_shift_penalty * heaviness + costs.shifted_rows_penalty * rows) * bool(extents.anchor),
            costs.heavy_tile_penalty * heaviness * bool(self.staged),
            costs.code_size_penalty * usage.instructions / extents.steps,
            # The compiler may spill loads that it has no registers for.
            max(0.0, self.streamed_words / (2 * _BATCH_REGISTERS) - 1),
        )
        return math.prod([1 + loss for loss in losses if loss])
