"""The places in a program where a schedule can be chosen without changing which segments share a launch."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

from fusetrace.errors import CompileError, ScheduleError
from fusetrace.ir.nodes import Graph
from fusetrace.ir.plan import Plan
from fusetrace.ir.program import Bundle, Program, Rejected
from fusetrace.ir.schedule import Schedule, Scheduled
from fusetrace.ir.target import Target
from fusetrace.passes.matmul.search import ranked_matmuls
from fusetrace.passes.planner import modest_target
from fusetrace.passes.schedule.edit import with_schedule
from fusetrace.passes.schedule.search import ranked_schedules
from fusetrace.tuning.candidates import varied
from fusetrace.tuning.isolate import emitted, isolate
from fusetrace.tuning.records import gpu_key, segment_key

_NEGLIGIBLE_SHARE = 0.05
"""Of a launch's time. What such a segment could gain is lost in the noise of the others."""
_BREADTH = 60
_LEADING, _PER_KIND, _MOST = 12, 3, 32


@dataclass(frozen=True, eq=False)
class Slot:
    """The segments of one launch that do the same work."""

    graph: Graph
    launch: Bundle[Scheduled]
    work: Scheduled
    target: Target

    @property
    def threads(self) -> int | None:
        """The block size that a shared launch has fixed."""
        return shared_threads(self.launch, self.work)

    @property
    def key(self) -> dict[str, Any]:
        return {"gpu": gpu_key(self.target), "segment": segment_key(self.work.section), "threads": self.threads}

    def __str__(self) -> str:
        section = self.work.section
        source = next((value.source for value in reversed(section.values) if value.source), None)
        place = f" at {PurePath(source.file).name}:{source.line}" if source else ""
        return f"the segment over {' x '.join(str(axis.extent) for axis in section.axes)}{place}"

    def rivals(self) -> list[Schedule]:
        """The candidates to time against the present schedule."""
        target = self.target if self.threads is None else modest_target(self.target)
        ranked: Iterable[Scheduled]
        if self.work.schedule.tiles:
            ranked = ranked_matmuls(self.work.contiguity, target)
        else:
            ranked = ranked_schedules(self.work.contiguity, target, threads=self.threads, breadth=_BREADTH)
        chosen = varied(ranked, leading=_LEADING, per_kind=_PER_KIND, most=_MOST)
        return [each.schedule for each in chosen if each.schedule != self.work.schedule]

    def pinned(self, schedule: Schedule) -> Scheduled:
        """The work under this schedule. An illegal one raises `ScheduleError`."""
        work = with_schedule(self.work.contiguity, schedule, self.target)
        if isinstance(work, Rejected):
            raise ScheduleError(work.reason)
        if self.threads is not None and (schedule.threads, schedule.cluster) != (self.threads, 1):
            raise ScheduleError(f"it shares a launch, so it must have {self.threads} threads and no cluster")
        return work

    def plan(self, schedule: Schedule) -> Plan:
        """The whole launch alone, with this schedule in the slot. An illegal one raises `ScheduleError`."""
        launch = with_works(self.launch, {(self.work, self.threads): self.pinned(schedule)})
        try:
            return emitted(isolate(self.graph, launch), self.target)
        except CompileError as error:
            raise ScheduleError(str(error)) from error


def shared_threads(launch: Bundle[Scheduled], work: Scheduled) -> int | None:
    return work.schedule.threads if len(launch.segments) > 1 else None


def with_works(launch: Bundle[Scheduled], works: Mapping[tuple[Scheduled, int | None], Scheduled]) -> Bundle[Scheduled]:
    """The launch with some works replaced. The keys are a slot's `work` and its `threads`."""
    keyed = ((each, (each.work, shared_threads(launch, each.work))) for each in launch.segments)
    return Bundle(
        tuple(
            replace(each, work=replace(works.get(key, each.work), contiguity=each.work.contiguity))
            for each, key in keyed
        )
    )


def slots_of(program: Program[Scheduled], target: Target) -> Iterator[Slot]:
    """Those that are worth tuning. A schedule that the user has chosen stays."""
    for launch in program.steps:
        if not isinstance(launch, Bundle):
            continue
        copies = Counter(segment.work for segment in launch.segments)
        total = sum(segment.work.microseconds for segment in launch.segments)
        for work, count in copies.items():
            matters = count * work.microseconds >= _NEGLIGIBLE_SHARE * total
            if matters and work.section.axes and not work.is_fixed:
                yield Slot(program.graph, launch, work, target)
