"""Whole programs and contractions, each in its own process. Several compile at once, and each is timed alone."""

import contextlib
import math
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from benchmarks.harness.compiling import Outcome, attempt, describe_machine
from benchmarks.harness.supervisor import Reporter, Row, Settings, end_with_parent
from benchmarks.targets import ATTENTION_TIMES, MATMUL_TIMES, WALL_SPEEDUPS
from benchmarks.whole_programs.comparison import compile_program, time_program

JOBS = 9
"""On 16 cores, more large programs than this only slow each other down."""
TIMING_PATIENCE = 90
"""Seconds after which a program that is being timed counts as hung."""

SECONDS_TO_TIME = 4
"""About what each compiled program still needs."""

_SLOW_TO_COMPILE = """gpt2 gpt2_cudnn_attention resnet50 unet_diffusion llama_train vit_train mamba_block decode_batch32
    convnext_stage s5_layer dlrm_train lstm_gru_train gnn_attention moe_layer""".split()  # noqa: SIM905
NAMES = tuple(dict.fromkeys([*_SLOW_TO_COMPILE, *WALL_SPEEDUPS, *MATMUL_TIMES, *ATTENTION_TIMES]))
"""Longest first, so that those which compile together finish at about the same time."""

Stage = Callable[[str, Settings], Any]


def measure(
    names: Sequence[str],
    settings: Settings,
    reporter: Reporter,
    stages: tuple[Stage, Stage] = (compile_program, time_program),
) -> None:
    crowded_out, deadline = [], time.monotonic() + settings.deadline
    for start in range(0, len(names), settings.jobs):
        batch = names[start : start + settings.jobs]
        for row in _measure_together(batch, settings, reporter, stages, deadline, describe=start == 0):
            reporter.row(row)
            if len(batch) > 1 and "RESOURCE_EXHAUSTED" in row.get("error", ""):
                crowded_out.append(row["name"])
    for name in crowded_out:  # The others of its batch may have held the memory that it needed.
        for row in _measure_together([name], settings, reporter, stages, deadline, describe=False):
            reporter.row(row)


def _measure_together(
    names: Sequence[str],
    settings: Settings,
    reporter: Reporter,
    stages: tuple[Stage, Stage],
    deadline: float,
    describe: bool,
) -> Iterator[Row]:
    """No program is timed until all have compiled, since XLA's autotuner uses the GPU."""
    compile_stage, time_stage = stages
    patience = 0.9 * settings.patience  # Less than the supervisor's, which would give up on all of them.
    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(contextlib.closing(_Worker())) for name in names}
        jobs = {name: worker.submit(compile_stage, name, settings) for name, worker in workers.items()}
        if describe:
            reporter.machine(describe_machine(settings))
        reporter.progress(f"compiling {', '.join(names)}")
        compiled = []
        for name, outcome in _as_they_finish(jobs, patience, deadline):
            if outcome.error:
                workers[name].close()
                yield {"name": name, "error": f"while compiling: {outcome.error}"}
            else:
                reporter.progress(f"compiled {name}")
                compiled.append(name)
        # Those that compiled soonest tend to be the smallest, and each one that ends leaves more memory for the rest.
        for name in compiled:
            job = workers[name].submit(time_stage, name, settings)
            ((_, outcome),) = _as_they_finish({name: job}, min(patience, TIMING_PATIENCE))
            workers[name].close()
            yield {"name": name} | ({"error": f"while running: {outcome.error}"} if outcome.error else outcome.value)


def _as_they_finish(
    jobs: Mapping[str, Future], patience: float, deadline: float = math.inf
) -> Iterator[tuple[str, Outcome]]:
    """If none finishes for `patience` seconds, the rest count as hung. They also yield to the deadline."""
    pending = {job: name for name, job in jobs.items()}
    while pending:
        finished = len(jobs) - len(pending)
        spare = deadline - time.monotonic() - SECONDS_TO_TIME * (finished + 1) if finished else math.inf
        done = wait(pending, min(patience, spare), FIRST_COMPLETED).done
        if not done:
            problem = "the process hung" if patience < spare else "the deadline left no time for it"
            yield from ((name, Outcome(None, patience, problem)) for name in pending.values())
            return
        for job in done:
            yield pending.pop(job), attempt(job.result)


class _Worker:
    """A process that keeps its state from one job to the next."""

    def __init__(self) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), end_with_parent)
        self._pid = self._pool.submit(os.getpid)

    def submit(self, stage: Stage, name: str, settings: Settings) -> Future:
        try:
            return self._pool.submit(_run, stage, name, settings)
        except BrokenProcessPool as error:
            failed = Future()
            failed.set_exception(error)
            return failed

    def close(self) -> None:
        """Kills the process, which may be hung, and waits until its share of the GPU's memory is free."""
        pid = None if self._pid.exception() else self._pid.result()
        for process in multiprocessing.active_children():
            if process.pid == pid:
                process.kill()
        self._pool.shutdown()


def _run(stage: Stage, name: str, settings: Settings) -> Any:
    """An error is sent as text, since not all of JAX's can be pickled."""
    outcome = attempt(lambda: stage(name, settings))
    if outcome.error:
        raise RuntimeError(outcome.error)
    return outcome.value
