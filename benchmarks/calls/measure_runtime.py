"""The cost of calling: warm and first calls, other libraries' arrays, new sizes, and memory over a long run."""

import dataclasses
import functools
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any
from xml.etree import ElementTree

import jax
import jax.numpy as jnp

from benchmarks.calls.runtime_jobs import FAMILIES, JITS, JOB_SECONDS, ROOT, TINY_WORKLOADS, run_job, torch_device
from benchmarks.harness.compiling import attempt, describe_machine
from benchmarks.harness.supervisor import Reporter, Row, Settings
from benchmarks.harness.timing import device_times
from benchmarks.kernels.workloads import WORKLOADS

FIRST_CALL_PROCESSES = 7
LEVEL_BYTES, LEVEL_BLOCKS = 1 << 20, 100
"""Growth over the last half of the calls that still counts as level."""


def figure(what: str, ours: float, *, peer: tuple[str, float] | None = None, most: float | None = None) -> Row:
    """One line of the report. `most` limits our figure, as a multiple of the peer's if there is one."""
    return {"what": what, "ours": ours, "peer": peer, "most": most}


def warm_jax(settings: Settings) -> Row:
    x = jnp.ones(1024)
    calls = {by: functools.partial(jit(_tiny), x, x) for by, jit in JITS.items()}
    us = _wall_times(calls, jax.block_until_ready, settings)
    return {"figures": [figure("Warm call on JAX arrays, µs", us["fusetrace"], peer=("jax.jit", us["xla"]), most=1.25)]}


def warm_torch(settings: Settings) -> Row:
    import torch

    x = torch.ones(1024, device=torch_device())
    compiled = {"fusetrace": JITS["fusetrace"](_tiny), "torch": torch.compile(_tiny, dynamic=False)}
    us = _wall_times({by: functools.partial(f, x, x.clone()) for by, f in compiled.items()}, _wait_for_torch, settings)
    peer = ("torch.compile", us["torch"])
    return {"figures": [figure("Warm call on PyTorch tensors, µs", us["fusetrace"], peer=peer, most=1)]}


def transposed_add(settings: Settings) -> Row:
    import torch

    shapes = ((1, 2, 2, 112, 112), (2, 1, 112, 1)) if settings.tiny else ((4, 32, 16, 112, 112), (32, 1, 112, 1))
    a, b = (torch.randn(shape, dtype=torch.float16, device=torch_device()).swapaxes(-1, -2) for shape in shapes)
    ours, theirs = JITS["fusetrace"](_add), torch.compile(_add, dynamic=False)
    calls = {"fusetrace": lambda: _wait_for_torch(ours(a, b)), "torch": lambda: _wait_for_torch(theirs(a, b))}
    timings = device_times(calls, settings.repeats, settings.timer)
    launches = len(timings["fusetrace"].kernels or ours.lower(a, b).kernels)
    peer = ("torch.compile", timings["torch"].us)
    return {
        "figures": [
            figure("Transposed add on PyTorch tensors, µs", timings["fusetrace"].us, peer=peer, most=1.05),
            figure("Its launches", launches, most=1),
            figure("Its elements that differ from a + b", int((ours(a, b) != a + b).sum()), most=0),
        ]
    }


def first_call(settings: Settings) -> Row:
    names = list(TINY_WORKLOADS if settings.tiny else WORKLOADS)
    count = min(settings.jobs, FIRST_CALL_PROCESSES, len(names))

    def cold_then_warm(share: Sequence[str]) -> dict[str, Row]:
        with tempfile.TemporaryDirectory() as cache:
            cold = run_job("first_calls", share, ["xla", "fusetrace"], cache=cache)
            warm = run_job("first_calls", share, ["fusetrace"], cache=cache)
        return {name: cold[name] | {"warm": warm[name]["fusetrace"]} for name in share}

    shares = [names[first::count] for first in range(count)]
    with ThreadPoolExecutor(count) as pool:
        seconds = {name: row for rows in pool.map(cold_then_warm, shares) for name, row in rows.items()}

    def median(what: str, by: str, among: Sequence[str], most: float | None) -> Row:
        ours, theirs = (statistics.median(seconds[name][each] for name in among) for each in (by, "xla"))
        return figure(f"Median first call, {what}, s", ours, peer=("jax.jit", theirs), most=most)

    figures = [
        median("empty cache", "fusetrace", names, 1.5),
        median("warm disk cache", "warm", names, 0.5),
        median("warm, of those that start a process", "warm", [share[0] for share in shares], None),
    ]
    return {"figures": figures, "seconds": seconds}


def new_sizes(settings: Settings) -> Row:
    counts = run_job("compilations", *((["bias GELU"], 256) if settings.tiny else (list(FAMILIES), 4096)))
    figures = [
        figure(f"Kernels compiled after the first row count, {name}", sum(later), most=0)
        for name, (_, *later) in counts.items()
    ]
    return {"figures": figures, "compilations": counts}


def memory(library: str, settings: Settings) -> Row:
    shapes, calls = (4, 200) if settings.tiny else (500, 100_000)
    compilers = ["fusetrace", *["xla"] * (library == "jax")]
    with ThreadPoolExecutor(settings.jobs) as pool:
        used = dict(
            zip(compilers, pool.map(lambda by: run_job("memory", by, library, shapes, calls), compilers), strict=True)
        )
    per_shape = {by: (each["host"][1] - each["host"][0]) / (shapes // 2) / 1024 for by, each in used.items()}
    peer = ("jax.jit", per_shape["xla"]) if "xla" in used else None
    figures = [figure(f"Host memory for each new shape, {library}, KiB", per_shape["fusetrace"], peer=peer)]
    growth = {where: end - halfway for where, (*_, halfway, end) in used["fusetrace"].items()}
    late = f"in the last {calls // 2:,} calls, {library}"
    # Under jax.jit too, resident memory moves by megabytes. Python's blocks, which hold all that is ours, do not.
    by_xla = used["xla"]["host"][-1] - used["xla"]["host"][1] if "xla" in used else 0
    figures += [
        figure(f"Growth of host memory {late}, KiB", growth["host"] / 1024, most=(LEVEL_BYTES + max(by_xla, 0)) / 1024),
        figure(f"Growth of device memory {late}, KiB", growth["device"] / 1024, most=LEVEL_BYTES / 1024),
        figure(f"Growth of Python's heap {late}, blocks", growth["blocks"], most=LEVEL_BLOCKS),
    ]
    if "xla" in used:
        figures.append(figure(f"Growth of host memory in all {calls:,} calls under jax.jit, KiB", by_xla / 1024))
    return {"figures": figures, "bytes": used}


def passing_tests(what: str, pattern: str, settings: Settings) -> Row:
    """Whether answers are right is the test suite's to say."""
    with tempfile.TemporaryDirectory() as scratch:
        files = ["tests/frontend/test_foreign.py", "tests/runtime/test_runtime.py", "tests/runtime/test_cache.py"]
        command = [sys.executable, "-m", "pytest", "-q", *files, "-k", pattern, f"--junitxml={scratch}/tests.xml"]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=JOB_SECONDS, check=False)
        if done.returncode not in (0, 1):
            raise RuntimeError(f"pytest did not run: {done.stdout[-300:]}{done.stderr[-300:]}")
        cases = [
            case for case in ElementTree.parse(f"{scratch}/tests.xml").iter("testcase") if case.find("skipped") is None
        ]
    failed = [case.get("name") for case in cases if case.find("failure") is not None or case.find("error") is not None]
    if not cases:
        return {"skipped": "its tests need a GPU, or a library that is not installed"}
    return {"figures": [figure(f"{what}: tests that fail, of {len(cases)}", len(failed), most=0)], "failed": failed}


ALONE = {"warm_jax": warm_jax, "warm_torch": warm_torch, "transposed_add_torch": transposed_add}
"""These time microseconds, so nothing else runs meanwhile."""
TOGETHER = {
    "first_call": first_call,
    "memory_jax": functools.partial(memory, "jax"),
    "memory_torch": functools.partial(memory, "torch"),
    "new_sizes": new_sizes,
    "cupy_views": functools.partial(passing_tests, "Field cases as CuPy views", "as_cupy_views"),
    "concurrency": functools.partial(passing_tests, "Eight threads and eight processes", "test_eight_"),
}
PARTS: Mapping[str, Callable[[Settings], Row]] = ALONE | TOGETHER


def measure(names: Sequence[str], settings: Settings, reporter: Reporter) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # Its pool of workers would start while we are timing.
    has_torch = importlib.util.find_spec("torch") is not None
    reporter.machine(describe_machine(dataclasses.replace(settings, torch=has_torch)))

    def run(name: str) -> Row:
        if name.endswith("_torch") and not has_torch:
            return {"name": name, "skipped": "PyTorch is not installed"}
        outcome = attempt(functools.partial(PARTS[name], settings))
        return {"name": name, "took_s": outcome.seconds} | (outcome.value or {"error": outcome.error})

    def report(row: Row) -> None:
        reporter.row(row)
        found = "; ".join(f"{each['what']}: {each['ours']:.4g}" for each in row.get("figures", ()))
        reporter.progress(f"{row['name']}: {found or row.get('error') or row['skipped']}")

    for name in filter(ALONE.__contains__, names):
        report(run(name))
    with ThreadPoolExecutor(settings.jobs) as pool:
        for job in as_completed([pool.submit(run, name) for name in names if name in TOGETHER]):
            report(job.result())


def _tiny(x: Any, y: Any) -> Any:
    return x * y + 1


def _add(a: Any, b: Any) -> Any:
    return a + b


def _wait_for_torch(result: Any) -> None:
    if result.is_cuda:
        sys.modules["torch"].cuda.synchronize()


def _wall_times(
    calls: Mapping[str, Callable[[], Any]], wait: Callable[[Any], Any], settings: Settings
) -> dict[str, float]:
    """The median microseconds per call in a run of calls. The functions take turns, after a round that warms them."""
    length = 10 if settings.tiny else 1000
    rounds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + settings.repeats):
        for name, call in calls.items():
            start = time.perf_counter()
            for _ in range(length):
                result = call()
            wait(result)
            rounds[name].append((time.perf_counter() - start) / length * 1e6)
    return {name: statistics.median(times[1:]) for name, times in rounds.items()}
