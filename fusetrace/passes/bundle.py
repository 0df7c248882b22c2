"""Put independent segments into one launch. Each keeps its own axes, schedule and range of blocks."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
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
_ROOMY_REGISTERS = 96


class _OpenLaunch:
    """Keeps totals, so that joining takes no longer for a launch of thousands of segments."""

    def __init__(self, position: int, segments: Sequence[Segment[Scheduled]]) -> None:
        self.position, self.buffers = position, 0
        self.segments: list[Segment[Scheduled]] = []
        self.works: Counter[Scheduled] = Counter()
        for segment in segments:
            self.add(segment)

    def add(self, segment: Segment[Scheduled]) -> None:
        self.segments.append(segment)
        self.buffers += len(segment.inputs) + len(segment.outputs)
        self.works[segment.work] += 1

    def resize(self, resized: Mapping[Scheduled, Scheduled]) -> None:
        """Each segment gets the schedule that its work maps to, and keeps the section that quotes its own lines."""
        if any(old != new for old, new in resized.items()):
            segments, self.segments, self.works, self.buffers = self.segments, [], Counter(), 0
            for segment in segments:
                self.add(replace(segment, work=replace(resized[segment.work], contiguity=segment.work.contiguity)))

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
        # A buffer is updated in place only once its other readers have finished.
        targets = [
            node.operands[0] for node in map(program.graph.__getitem__, segment.outputs) if isinstance(node, Scatter)
        ]
        ready = max([-1, *(made_at[node] for node in segment.inputs), *(last_read_at[node] for node in targets)])
        later = (launch for launch in recent[-_LOOKBACK:] if launch.position > ready)
        home = next((launch for launch in later if bundler.join(launch, segment)), None)
        if home is None:
            home = _OpenLaunch(len(steps), [segment])
            steps.append(home)
            recent.append(home)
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
            ordered.append(Bundle(tuple(step.segments)))
    return tuple(ordered)


class _Bundler:
    def __init__(self, planner: Planner) -> None:
        self.planner, self.target = planner, planner.target

    def join(self, launch: _OpenLaunch, segment: Segment[Scheduled]) -> bool:
        """Add the segment, if that saves more than any change of block size costs."""
        first = launch.segments[0]
        buffers = launch.buffers + len(segment.inputs) + len(segment.outputs)
        if buffers > self.target.buffers_per_launch:
            return False
        apart = self._time(list(launch.works.items())) + segment.work.microseconds + self.target.costs.launch_us
        members = [*launch.works.items(), (segment.work, 1)]
        for leader in sorted((first, segment), key=_slowest_first):
            attempts = {work: self._with_threads(work, leader.work.schedule.threads) for work, _ in members}
            resized = {old: work for old, work in attempts.items() if isinstance(work, Scheduled)}
            if len(resized) < len(attempts) or len(set(resized.values())) > _MOST_ROUTINES:
                continue
            works = [(resized[work], count) for work, count in members]
            if sum(work.schedule.blocks * count for work, count in works) <= MOST_BLOCKS and self._time(works) < apart:
                launch.add(segment)
                launch.resize(resized)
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
            slowdown = 1.1 if most > max(2 * work.registers, _ROOMY_REGISTERS) else 1.0
            busy += count * work.microseconds * slowdown * min(1.0, work.schedule.blocks / self.target.sm_count)
        return max(busy, *(work.microseconds for work, _ in works))


def _slowest_first(segment: Segment[Scheduled]) -> tuple[bool, float]:
    return not segment.work.section.axes, -segment.work.microseconds
