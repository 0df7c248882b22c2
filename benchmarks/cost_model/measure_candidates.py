"""Times many schedules of each heavy segment, as data for calibrating the cost model."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any

import jax

from benchmarks.cost_model.open_segments import OpenSegment, open_segments
from benchmarks.harness.compiling import Outcome, attempt, compile_with, describe_machine, require_working_device
from benchmarks.harness.inputs import make_inputs
from benchmarks.harness.supervisor import Reporter, Row, Settings
from benchmarks.harness.timing import device_times
from benchmarks.harness.workers import workers
from benchmarks.kernels.measure_kernels import CASES, Copy
from benchmarks.kernels.workloads import floor_bytes
from fusetrace import CompileError, Schedule, SetupError, Target
from fusetrace.ir.plan import Launch, Plan
from fusetrace.ir.section import Access
from fusetrace.runtime import nvrtc
from fusetrace.runtime.backends import resolve_backend, target_for
from fusetrace.timing import TimingError
from fusetrace.tuning.candidates import kind_of
from fusetrace.tuning.comparison import Comparison, CompilePool, kernel_us
from fusetrace.tuning.records import schedule_record

BATCH = 6
"""Cases that are on the device together, and share a profiler session."""
_HEAVY_SHARE, _MOST_HEAVY = 0.1, 3
_WORKER_NICENESS = 10
"""The process that feeds the GPU goes first."""


@dataclass(frozen=True)
class Prepared:
    """A segment's candidates, compiled into the disk cache. The first is the compiler's choice."""

    record: Row
    plans: list[Plan]
    """One for each of the record's "candidates"."""


def measure(names: Sequence[str], settings: Settings, reporter: Reporter) -> None:
    with workers(min(settings.jobs, len(names)), _WORKER_NICENESS) as pool:
        backend = resolve_backend("auto")
        target = target_for(backend)
        pending = {pool.submit(prepare, name, target, settings.per_kind): name for name in names}
        reporter.machine(describe_machine(settings) | {"target": dataclasses.asdict(target)})
        with CompilePool(backend) as compile_pool:
            while pending:
                wait(pending, return_when=FIRST_COMPLETED)
                ready = [job for job in pending if job.done()][:BATCH]
                measure_batch(
                    {pending.pop(job): attempt(job.result) for job in ready}, compile_pool, settings, reporter
                )


def prepare(name: str, target: Target, per_kind: int) -> list[Prepared]:
    shares = list(open_segments(*CASES[name](), target).items())[:_MOST_HEAVY]
    heavy = [(segment, share) for segment, share in shares if share >= min(_HEAVY_SHARE, shares[0][1])]
    return [_prepare_segment(segment, share, per_kind) for segment, share in heavy]


def _prepare_segment(segment: OpenSegment, share: float, per_kind: int) -> Prepared:
    plans = {segment.chosen: segment.plan(segment.chosen)}
    for schedule in segment.candidates(per_kind)[1:]:
        with contextlib.suppress(CompileError):  # The cost model only estimates the shared memory that it needs.
            plans[schedule] = segment.plan(schedule)
    record = {
        "key": segment.key,
        "axes": {axis.name: axis.extent for axis in segment.section.axes},
        "share": share,
        "bytes": segment.costed(segment.chosen).contiguity.footprint(Access),
        "candidates": [_describe(segment, schedule, plan) for schedule, plan in plans.items()],
    }
    return Prepared(record, list(plans.values()))


def _describe(segment: OpenSegment, schedule: Schedule, plan: Plan) -> Row:
    costed = segment.costed(schedule)
    kernel = next(step.kernel for step in plan.steps if isinstance(step, Launch))
    record = {
        "schedule": schedule_record(schedule),
        "kind": kind_of(schedule),
        "parts": max(segment.parts(schedule)),
        "estimate_us": costed.microseconds,
        "estimated_registers": costed.registers,
        "shared_bytes": kernel.shared_bytes,
    }
    # The emulator needs no NVRTC, and a kernel that does not compile is reported when it is to run.
    with contextlib.suppress(SetupError, CompileError):
        used = nvrtc.resources(kernel.source, segment.target.arch)[kernel.name]
        record |= {"registers": used.registers, "spill_bytes": used.spill_store_bytes}
    return record


def measure_batch(
    cases: Mapping[str, Outcome], compile_pool: CompilePool, settings: Settings, reporter: Reporter
) -> None:
    entries: dict[str, _Entry] = {}
    for name, prepared in cases.items():
        if prepared.error:
            reporter.row({"name": name, "error": prepared.error})
        else:
            entries[name] = _Entry(name, prepared.value, compile_pool)
    calls: dict[Any, Callable[[], Any]] = {"copy": Copy(settings).call()}
    for entry in entries.values():
        entry.wait()
    for name, entry in list(entries.items()):
        reporter.running(name)
        checked = attempt(entry.check)
        require_working_device()
        reporter.running(None)
        if checked.error:
            reporter.row({"name": name, "error": checked.error})
            del entries[name]
        else:
            calls |= checked.value
    try:
        timings = compile_pool.run(device_times, calls, settings.repeats, settings.timer)
    except TimingError as error:
        for name in entries:
            reporter.row({"name": name, "error": str(error)})
        return
    bytes_per_us = Copy(settings).bytes / timings["copy"].us
    for name, entry in entries.items():
        for number, segment in enumerate(entry.segments):
            segment.record["floor_us"] = segment.record["bytes"] / bytes_per_us
            for place, candidate in enumerate(segment.record["candidates"]):
                if timing := timings.get((name, number, place)):
                    ours = [activity.us for activity in timing.kernels if activity.is_ours]
                    candidate |= {"us": kernel_us(timing), "combine_us": sum(ours[1:])}
        records = [segment.record for segment in entry.segments]
        floor_us = floor_bytes(entry.fn, entry.specs) / bytes_per_us
        reporter.row({"name": name, "floor_us": floor_us, "xla": {"us": timings[(name,)].us}, "segments": records})


class _Entry:
    """One case, from when it starts to compile."""

    def __init__(self, name: str, segments: Sequence[Prepared], compile_pool: CompilePool) -> None:
        self.name, self.segments = name, segments
        self.fn, self.specs = CASES[name]()
        self._xla = compile_pool.start(self._compile_baseline)
        self._comparisons = [Comparison(segment.plans[0], compile_pool) for segment in segments]
        self._jobs: list[list[Future[Any]]] = [
            [comparison.reference, *map(comparison.compile, segment.plans[1:])]
            for comparison, segment in zip(self._comparisons, segments, strict=True)
        ]

    def _compile_baseline(self) -> Callable[[], Any]:
        with jax.enable_x64(False):  # The workshop turns it on, which would change the function.
            return functools.partial(compile_with("xla", self.fn, self.specs), *make_inputs(self.specs))

    def wait(self) -> None:
        wait([self._xla, *(job for jobs in self._jobs for job in jobs)])

    def check(self) -> dict[Any, Callable[[], Any]]:
        """The calls to time. A candidate that fails, or that gives other results, gets an "error" instead."""
        calls: dict[Any, Callable[[], Any]] = {(self.name,): self._xla.result()}
        for number, (segment, comparison, jobs) in enumerate(
            zip(self.segments, self._comparisons, self._jobs, strict=True)
        ):
            comparison.prepare()
            for place, (candidate, job) in enumerate(zip(segment.record["candidates"], jobs, strict=True)):
                if objection := comparison.objection(job):
                    candidate["error"] = objection
                else:
                    calls[self.name, number, place] = comparison.timed_call(job.result())
        return calls
