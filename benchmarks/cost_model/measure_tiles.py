"""Times many schedules of each matrix product's kernel, and XLA's product, as data for calibrating the cost model."""

import dataclasses
import functools
from collections.abc import Sequence
from concurrent.futures import as_completed
from typing import Any

import jax

import fusetrace
from benchmarks.harness.compiling import attempt, compile_with, describe_machine, require_working_device
from benchmarks.harness.inputs import make_inputs
from benchmarks.harness.supervisor import Reporter, Row, Settings
from benchmarks.harness.timing import device_times
from benchmarks.harness.workers import workers
from benchmarks.kernels.matmuls import MATMULS
from benchmarks.kernels.measure_kernels import MATMUL_REST_SECONDS
from fusetrace import Target
from fusetrace.ir.plan import Launch, Plan
from fusetrace.passes.matmul.search import ranked_matmuls
from fusetrace.runtime import nvrtc
from fusetrace.runtime.backends import resolve_backend, target_for
from fusetrace.tuning.candidates import varied
from fusetrace.tuning.comparison import Comparison, CompilePool
from fusetrace.tuning.records import schedule_record
from fusetrace.tuning.slot import Slot, slots_of

_CANDIDATES_PER_KIND = 13
"""All told, as a multiple of `--per-kind`."""


def product_slot(name: str, target: Target) -> Slot | None:
    """None if the product is so thin that it is no kernel for tensor cores."""
    fn, specs = MATMULS[name]()
    program = fusetrace.jit(fn, matmul="fusetrace").lower(*specs, target=target).stages["bundle"]
    return next((slot for slot in slots_of(program, target) if slot.work.schedule.tiles), None)


def prepare(name: str, target: Target, per_kind: int) -> tuple[Row, list[Plan]]:
    """The candidates, compiled into the disk cache. The first is the compiler's choice."""
    if (slot := product_slot(name, target)) is None:
        return {}, []
    ranked = varied(
        ranked_matmuls(slot.work.contiguity, target), leading=1, per_kind=per_kind, most=_CANDIDATES_PER_KIND * per_kind
    )
    records, plans = [], []
    for schedule in dict.fromkeys(each.schedule for each in (slot.work, *ranked)):
        plans.append(slot.plan(schedule))
        kernel = next(step.kernel for step in plans[-1].steps if isinstance(step, Launch))
        spills = nvrtc.resources(kernel.source, target.arch)[kernel.name].spill_store_bytes
        records.append(
            {
                "schedule": schedule_record(schedule),
                "estimate_us": slot.pinned(schedule).microseconds,
                "spill_bytes": spills,
            }
        )
    return {"key": slot.key["segment"], "candidates": records}, plans


def measure(names: Sequence[str], settings: Settings, reporter: Reporter) -> None:
    with workers(min(settings.jobs, len(names)), niceness=10) as pool:
        backend = resolve_backend("auto")
        target = target_for(backend)
        jobs = {pool.submit(prepare, name, target, settings.per_kind): name for name in names}
        reporter.machine(describe_machine(settings) | {"target": dataclasses.asdict(target)})
        with CompilePool(backend) as compile_pool:
            started = {}
            for job in as_completed(jobs):
                name, prepared = jobs[job], attempt(job.result)
                if prepared.error:
                    reporter.row({"name": name, "error": prepared.error})
                elif prepared.value[1]:
                    started[name] = _Entry(name, *prepared.value, compile_pool)
            for entry in started.values():
                entry.baseline.exception()  # XLA's autotuner uses the GPU, so nothing is timed until it has finished.
            while started:
                name, entry = started.popitem()
                reporter.running(name)
                outcome = attempt(functools.partial(entry.timed, compile_pool, settings))
                require_working_device()
                reporter.running(None)
                reporter.row({"name": name} | ({"error": outcome.error} if outcome.error else outcome.value))


class _Entry:
    def __init__(self, name: str, row: Row, plans: list[Plan], compile_pool: CompilePool) -> None:
        self._row, self._records, (self._fn, self._specs) = row, row["candidates"], MATMULS[name]()
        self.baseline = compile_pool.start(self._compile_baseline)
        self._comparison = Comparison(plans[0], compile_pool)
        self._jobs = [self._comparison.reference, *map(self._comparison.compile, plans[1:])]

    def _compile_baseline(self) -> Any:
        with jax.enable_x64(False):  # The compile pool turns it on, which would change the function.
            return compile_with("xla", self._fn, self._specs)

    def timed(self, compile_pool: CompilePool, settings: Settings) -> Row:
        self._comparison.prepare()
        calls: dict[Any, Any] = {"xla": functools.partial(self.baseline.result(), *make_inputs(self._specs))}
        for place, (record, job) in enumerate(zip(self._records, self._jobs, strict=True)):
            if objection := self._comparison.objection(job):
                record["error"] = objection
            else:
                calls[place] = self._comparison.timed_call(job.result())
        timings = compile_pool.run(device_times, calls, settings.repeats, settings.timer, MATMUL_REST_SECONDS)
        for place, record in enumerate(self._records):
            record |= {"us": timings[place].us} if place in timings else {}
        return self._row | {"xla": {"us": timings["xla"].us}}
