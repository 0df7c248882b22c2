"""Put independent segments into one launch. Each keeps its own axes, schedule and range of blocks."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fusetrace.errors import ScheduleError
from fusetrace.ir.nodes import Call, Scatter
from fusetrace.ir.program import Bundle, Evaluate, Program, Rejected, Segment
from fusetrace.ir.schedule import Scheduled
from fusetrace.ir.target import MOST_BLOCKS, Target
from fusetrace.passes.planner import Planner

_MOST_ROUTINES = 24
"""Differing sections in one kernel; more would make it slow to compile."""
_LOOKBACK = 8
_ROOMY_REGISTERS = 64
_HUGE_BYTES = 1 << 30
"""Sparing so much memory by overwriting an input is worth a launch."""


class _OpenLaunch:
    """Keeps totals, so that joining takes no longer for a launch of thousands of segments."""

    def __init__(self, position: int, segments: Sequence[Segment[Scheduled]]) -> None:
        self.position, self.buffers = position, 0
        self.segments: list[Segment[Scheduled]] = []
        self.counts: Counter[Scheduled] = Counter()
        """How many segments came with each work."""
        self.resized: dict[Scheduled, Scheduled] = {}
        """Each of those works at the launch's block size."""
        for segment in segments:
            self.add(segment)

    def add(self, segment: Segment[Scheduled]) -> None:
        self.segments.append(segment)
        self.buffers += len(segment.inputs) + len(segment.outputs)
        self.counts[segment.work] += 1
        self.resized.setdefault(segment.work, segment.work)

    def bundle(self) -> Bundle[Scheduled]:
        """Equal sections may quote different lines, so each segment keeps its own."""
        keys = dict.fromkeys((each.work, each.sources) for each in self.segments)
        works = {(work, sources): replace(self.resized[work], contiguity=work.contiguity) for work, sources in keys}
        return Bundle(tuple(replace(each, work=works[each.work, each.sources]) for each in self.segments))

    @property
    def inputs(self) -> list[int]:
        return [node for segment in self.segments for node in segment.inputs]


def common_block_size(target: Target) -> int:
    """That of the segments which write pieces of one buffer, and so must share a launch."""
    return min(256, target.threads_per_block)


def bundle_launches(program: Program[Scheduled], target: Target) -> Program[Scheduled]:
    """A segment joins an earlier launch if its inputs are ready by then, and no library call lies between."""
    bundler = _Bundler(Planner(target, program.answers))
    steps: list[_OpenLaunch | Evaluate] = []
    made_at: dict[int, int] = {}
    last_read_at: dict[int, int] = defaultdict(lambda: -1)
    recent: list[_OpenLaunch] = []
    for step in program.steps:
        if isinstance(step, Evaluate):
            node = program.graph[step.node]
            # Evaluations are ordered again below, so they wait only for their own operands.
            made_at[step.node] = max((made_at[operand] for operand in node.operands), default=-1)
            if isinstance(node, Call) and node.role != "free":
                recent = []
            steps.append(step)
            continue
        segment, *other_pieces = step.segments
        if other_pieces:
            made_at[segment.outputs[0]] = len(steps)
            last_read_at |= {node: len(steps) for piece in step.segments for node in piece.inputs}
            steps.append(_OpenLaunch(len(steps), bundler.at_common_size(step.segments)))
            continue
        if segment.work.schedule.tiles:
            recent = []  # Like a library call, a matrix product fills the GPU by itself.
        # A buffer is updated in place only once its other readers have finished.
        targets = [
            node.operands[0] for node in map(program.graph.__getitem__, segment.outputs) if isinstance(node, Scatter)
        ]
        sizes = {program.graph[node].nbytes for node in segment.outputs}
        targets += [node for node in segment.inputs if _HUGE_BYTES <= program.graph[node].nbytes in sizes]
        ready = max([-1, *(made_at[node] for node in segment.inputs), *(last_read_at[node] for node in targets)])
        later = (launch for launch in recent[-_LOOKBACK:] if launch.position > ready)
        home = next((launch for launch in later if bundler.join(launch, segment)), None)
        if home is None:
            home = _OpenLaunch(len(steps), [segment])
            steps.append(home)
            recent += [] if segment.work.schedule.tiles else [home]
        made_at |= dict.fromkeys(segment.outputs, home.position)
        last_read_at |= {node: max(last_read_at[node], home.position) for node in segment.inputs}
    return Program(program.graph, _in_order(program, steps))


def _in_order(
    program: Program[Scheduled], steps: list[_OpenLaunch | Evaluate]
) -> tuple[Bundle[Scheduled] | Evaluate, ...]:
    """The steps, with each evaluation moved up to the first launch that now needs it."""
    waiting = {step.node: step for step in steps if isinstance(step, Evaluate)}
    ordered: list[Bundle[Scheduled] | Evaluate] = []
    for step in steps:
        pending = step.inputs if isinstance(step, _OpenLaunch) else [step.node]
        due: dict[int, Evaluate] = {}
        while pending:
            if (node := pending.pop()) in waiting:
                due[node] = waiting.pop(node)
                pending.extend(program.graph[node].operands)
        ordered += [due[node] for node in sorted(due)]
        if isinstance(step, _OpenLaunch):
            ordered.append(step.bundle())
    return tuple(ordered)


class _Bundler:
    def __init__(self, planner: Planner) -> None:
        self.planner, self.target = planner, planner.target

    def join(self, launch: _OpenLaunch, segment: Segment[Scheduled]) -> bool:
        """Add the segment, if that saves more than any change of block size costs."""
        if launch.buffers + len(segment.inputs) + len(segment.outputs) > self.target.buffers_per_launch:
            return False
        present = [(launch.resized[work], count) for work, count in launch.counts.items()]
        apart = self._time(present) + segment.work.microseconds + self.target.costs.launch_us
        for leader in sorted((present[0][0], segment.work), key=_slowest_first):
            before = {segment.work: segment.work} | launch.resized
            attempts = {work: self._with_threads(now, leader.schedule.threads) for work, now in before.items()}
            resized = {old: work for old, work in attempts.items() if isinstance(work, Scheduled)}
            if len(resized) < len(attempts) or len(set(resized.values())) > _MOST_ROUTINES:
                continue
            works = [(resized[work], count) for work, count in (*launch.counts.items(), (segment.work, 1))]
            if sum(work.schedule.blocks * count for work, count in works) <= MOST_BLOCKS and self._time(works) < apart:
                launch.add(segment)
                launch.resized = resized
                return True
        return False

    def at_common_size(self, pieces: Sequence[Segment[Scheduled]]) -> list[Segment[Scheduled]]:
        resized = []
        for piece in pieces:
            work = self._with_threads(piece.work, common_block_size(self.target))
            if isinstance(work, Rejected):  # The segmenter has tried this size, so the schedule is an edited one.
                raise ScheduleError(f"a piece of a concatenation shares its launch, so {work.reason}")
            resized.append(replace(piece, work=work))
        return resized

    def _with_threads(self, work: Scheduled, threads: int) -> Scheduled | Rejected:
        """The work at this block size, on the modest target."""
        is_modest = work.schedule.cluster == 1 and not work.schedule.keep_in_shared
        if (work.schedule.threads == threads and is_modest) or not work.section.axes:
            return work
        if work.is_fixed:
            return Rejected(f"it must have {threads} threads, no cluster and no rows in shared memory")
        return self.planner.schedule(work.contiguity, threads=threads, quick=True)

    def _time(self, works: Sequence[tuple[Scheduled, int]]) -> float:
        """Sections of few blocks run side by side. All get the registers of the greediest, which slows some."""
        most = max(work.registers for work, _ in works)
        busy = 0.0
        for work, count in works:
            slowdown = self._slowdown(work, most)
            busy += count * work.microseconds * slowdown * min(1.0, work.schedule.blocks / self.target.sm_count)
        return max(busy, *(work.microseconds for work, _ in works))

    def _slowdown(self, work: Scheduled, registers: int) -> float:
        """With this many registers for each thread, an SM holds fewer threads to hide each other's waits."""
        if registers <= max(2 * work.registers, _ROOMY_REGISTERS):
            return 1.0
        target = self.target
        threads = min(target.threads_per_sm, work.schedule.blocks * work.schedule.threads / target.sm_count)
        alone, shared = (min(threads, target.registers_per_sm / each) for each in (work.registers, registers))
        return math.sqrt(alone / shared)


def _slowest_first(work: Scheduled) -> tuple[bool, float]:
    return not work.section.axes, -work.microseconds
