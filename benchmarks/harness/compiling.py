"""Compile ahead of time, many functions at once, with each failure kept as a value."""

import functools
import importlib.metadata
import platform
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax

import fusetrace
from benchmarks.harness.supervisor import Settings
from benchmarks.harness.timing import choose_timer, device_times
from fusetrace.timing import Key

COMPILERS: dict[str, Callable[..., Any]] = {
    "fusetrace": lambda fn, pipeline: fusetrace.jit(fn, fallback="error", pipeline=pipeline),
    "fixed": lambda fn, pipeline: fusetrace.jit(fn, fallback="error", pipeline=pipeline),
    "forced": lambda fn, pipeline: fusetrace.jit(fn, fallback="error", pipeline=pipeline, matmul="fusetrace"),
    "xla": lambda fn, _: jax.jit(fn),
    "tuned": lambda fn, _: fusetrace.jit(fn, fallback="error", autotune=True),
}
RIVALS = ("fusetrace", "xla")
"""Those that every benchmark compares."""


@dataclass(frozen=True)
class Outcome:
    value: Any
    seconds: float
    error: str | None = None


def compile_with(
    compiler: str, fn: Callable[..., Any], args: Iterable[Any], pipeline: fusetrace.Pipeline | None = None
) -> jax.stages.Compiled:
    # A new function, so that neither compiler finds the other's trace in JAX's cache.
    return COMPILERS[compiler](functools.partial(fn), pipeline).trace(*args).lower().compile()


def attempt(task: Callable[[], Any]) -> Outcome:
    start = time.perf_counter()
    try:
        return Outcome(jax.block_until_ready(task()), time.perf_counter() - start)
    except Exception as error:
        traceback.print_exc(limit=-4, chain=False)
        return Outcome(None, time.perf_counter() - start, f"{type(error).__name__}: {error}")


def attempt_all(tasks: Mapping[Key, Callable[[], Any]], jobs: int) -> dict[Key, Outcome]:
    """Threads are enough, since XLA and NVRTC release the GIL."""
    with ThreadPoolExecutor(jobs) as pool:
        outcomes = dict(zip(tasks, pool.map(attempt, tasks.values()), strict=True))
    # XLA's autotuner allocates buffers, and those of many compilations may not fit at once.
    crowded_out = [key for key, outcome in outcomes.items() if "RESOURCE_EXHAUSTED" in (outcome.error or "")]
    return outcomes | {key: attempt(tasks[key]) for key in crowded_out}


def require_working_device() -> None:
    """After some faults, such as an illegal address, every later CUDA call of the process fails."""
    (jax.numpy.zeros(1) + 1).block_until_ready()


def describe_machine(settings: Settings) -> dict[str, Any]:
    """Also tries the timer, so that a broken one is found before any time goes into compiling."""
    device_times({"trial": require_working_device}, 1, settings.timer)
    versions = {"python": platform.python_version(), "fusetrace": fusetrace.__version__, "jax": jax.__version__}
    if settings.torch:
        versions["torch"] = importlib.metadata.version("torch")
    device = jax.devices()[0]
    return {
        "device": device.device_kind,
        "platform": " ".join(device.client.platform_version.split()),
        "versions": versions,
        "timer": choose_timer(settings.timer),
        "jobs": settings.jobs,
    }
