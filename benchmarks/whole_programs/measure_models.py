"""Whole training steps: wall time, peak memory, first call, the loss over many steps, and time by kernel."""

import collections
import functools
import itertools
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax

from benchmarks.harness.compiling import RIVALS, attempt, compile_with, describe_machine
from benchmarks.harness.supervisor import Reporter, Row, Settings, end_with_parent
from benchmarks.harness.timing import device_times
from fusetrace.timing import Activity

Run = tuple[str, str]
"""A model and a compiler."""

_LIBRARY_KERNEL = re.compile(r"gemm|nvjet|cutlass|cublas|cudnn|xmma|(?<!_)conv(?!ert)|[dw]grad|fprop|splitk", re.I)


def measure(names: Sequence[str], settings: Settings, reporter: Reporter) -> None:
    """Each compiler trains each model in a process of its own, since XLA remembers what it has autotuned."""
    reporter.machine(describe_machine(settings))
    pending = list(itertools.product(names, RIVALS))
    rows: dict[str, Row] = {name: {"name": name} for name in names}
    for start in range(0, len(pending), settings.jobs):
        for (name, by), figures in _measure_together(pending[start : start + settings.jobs], settings, reporter):
            rows[name][by] = figures
            if all(each in rows[name] for each in RIVALS):
                reporter.row(rows[name])


def _measure_together(runs: Sequence[Run], settings: Settings, reporter: Reporter) -> Iterator[tuple[Run, Row]]:
    """They all initialise, then all compile, and then train one at a time."""
    spawn = multiprocessing.get_context("spawn")
    processes = {run: ProcessPoolExecutor(1, spawn, end_with_parent) for run in runs}
    try:
        errors: dict[Run, str | None] = dict.fromkeys(runs)
        for doing, stage in (("initialising the models", _initialise), ("compiling", _compile)):
            reporter.progress(doing)
            jobs = {run: processes[run].submit(stage, *run, settings) for run in runs if not errors[run]}
            errors |= {run: attempt(job.result).error for run, job in jobs.items()}
        for run, process in processes.items():
            reporter.progress("training {} under {}".format(*run))
            if errors[run]:
                yield run, {"error": errors[run]}
            else:
                trained = attempt(process.submit(_train, *run, settings).result)
                kernels = attempt(process.submit(_profile, *run, settings).result).value
                yield run, {"error": trained.error} if trained.error else trained.value | {"kernels": kernels}
            process.shutdown()  # This frees its share of the GPU's memory.
    finally:
        for process in processes.values():
            process.shutdown(wait=False, cancel_futures=True)


@functools.cache
def _model(name: str, tiny: bool) -> tuple[Callable[..., Any], Sequence[Any]]:
    from benchmarks.whole_programs.models import MODELS  # Only this benchmark needs Flax and Optax.

    step, args = MODELS[name](tiny=tiny)
    return step, jax.block_until_ready(args)


@functools.cache
def _compiled(name: str, by: str, tiny: bool) -> tuple[jax.stages.Compiled, float]:
    """The step, and the seconds that it took to compile."""
    model, start = _model(name, tiny), time.perf_counter()
    return compile_with(by, *model), time.perf_counter() - start


def _initialise(name: str, by: str, settings: Settings) -> None:
    _model(name, settings.tiny)


def _compile(name: str, by: str, settings: Settings) -> None:
    _compiled(name, by, settings.tiny)


def _train(name: str, by: str, settings: Settings) -> Row:
    step, compile_seconds = _compiled(name, by, settings.tiny)
    _, (params, state, *batch) = _model(name, settings.tiny)
    start = time.perf_counter()
    params, state, loss = jax.block_until_ready(step(params, state, *batch))
    first_call_s = compile_seconds + time.perf_counter() - start
    losses, finished = [], []
    for _ in range(settings.steps - 1):
        # As in a training loop, the host queues the next step before it reads this one's loss.
        params, state, next_loss = step(params, state, *batch)
        losses.append(float(loss))
        finished.append(time.perf_counter())
        loss = next_loss
    memory = step.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return {
        "first_call_s": first_call_s,
        "losses": [*losses, float(loss)],
        "step_ms": 1000 * statistics.median(later - earlier for earlier, later in itertools.pairwise(finished)),
        "peak_bytes": held + memory.temp_size_in_bytes,
    }


def _profile(name: str, by: str, settings: Settings) -> list[Row]:
    (step, _), (_, args) = _compiled(name, by, settings.tiny), _model(name, settings.tiny)
    return group_kernels(device_times({"step": lambda: step(*args)}, 3, settings.timer)["step"].kernels)


def group_kernels(kernels: Sequence[Activity]) -> list[Row]:
    """Kernels whose names differ only by a final number count as one. The slowest group comes first."""
    groups = collections.defaultdict(list)
    for kernel in kernels:
        groups[re.sub(r"[_.]\d+$", "", kernel.name)].append(kernel.us)
    rows = [
        {"name": name, "launches": len(times), "us": sum(times), "library": bool(_LIBRARY_KERNEL.search(name))}
        for name, times in groups.items()
    ]
    return sorted(rows, key=lambda row: -row["us"])
