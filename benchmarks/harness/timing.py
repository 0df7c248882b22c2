"""The timers to choose from."""

import os
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

from fusetrace import timing
from fusetrace.timing import Activity, Key, Timing

TIMERS = ("auto", "torch", "jax", "wall")
"""torch's and JAX's profilers both report CUPTI's times. The wall clock only serves to try things without a GPU."""


def choose_timer(timer: str) -> str:
    """JAX's profiler is the default, because importing torch takes seconds."""
    if timer != "auto":
        return timer
    return "jax" if jax.default_backend() == "gpu" else "wall"


def device_times(
    calls: Mapping[Key, Callable[[], Any]], repeats: int = 9, timer: str = "auto", rest: float = 0
) -> dict[Key, Timing]:
    """For each call, the median of `repeats` device times, each after `rest` idle seconds and with L2 emptied."""
    timer = choose_timer(timer)
    if timer == "wall":
        return {key: _wall_time(call, repeats) for key, call in calls.items()}
    recorder = record_with_torch if timer == "torch" else timing.record_with_jax
    return timing.device_times(calls, repeats, recorder, lambda: time.sleep(rest))


def record_with_torch(run: Callable[[], None]) -> list[Activity]:
    """torch's profiler sees every kernel in the process, whoever launched it."""
    os.environ.setdefault("TEARDOWN_CUPTI", "0")  # CUDA graphs do not survive CUPTI's being started again.
    import torch

    torch.cuda.init()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
    # The raw events, because `profile.events()` takes seconds to build its tree.
    events = [
        (event.start_ns(), event.name(), event.duration_ns())
        for event in profile.profiler.kineto_results.events()
        if event.device_type() == torch.autograd.DeviceType.CUDA and not event.is_user_annotation()
    ]
    return [Activity(name, duration_ns / 1000) for _, name, duration_ns in sorted(events)]


def _wall_time(call: Callable[[], Any], repeats: int) -> Timing:
    def once() -> float:
        start = time.perf_counter()
        jax.block_until_ready(call())
        return (time.perf_counter() - start) * 1e6

    once()
    return Timing(statistics.median(once() for _ in range(repeats)), ())
