"""Measurements that need a process of their own. Run as a program, this does one and prints its result as JSON."""

import functools
import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import fusetrace
from benchmarks.kernels.workloads import WORKLOADS, backward, bias_gelu, layer_norm, softmax
from benchmarks.whole_programs.comparison import build
from fusetrace.runtime import nvrtc
from fusetrace.runtime.backends import target_for
from fusetrace.runtime.emulator import toolchain

ROOT = Path(__file__).parents[2]
JOB_SECONDS = 170
JITS: dict[str, Callable[..., Any]] = {"fusetrace": functools.partial(fusetrace.jit, fallback="error"), "xla": jax.jit}
ROW_COUNTS = (4096, 5000, 7001, 12288)
FAMILIES = {
    "softmax": (softmax, 1, 0),
    "bias GELU": (bias_gelu, 1, 1),
    "layer norm backward": (backward(layer_norm), 2, 2),
}
"""Each function, and how many matrices and then vectors it takes."""
TINY_WORKLOADS = {"softmax": lambda: (softmax, (jax.ShapeDtypeStruct((8, 128), jnp.float32),))}


def run_job(name: str, *arguments: Any, cache: str | None = None) -> Any:
    """What a function of this module returns in a new process, whose cache is empty unless one is named."""
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {"FUSETRACE_CACHE_DIR": cache or empty, "FUSETRACE_CHECK": "0"}
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
        command = [sys.executable, "-m", "benchmarks.calls.runtime_jobs", name, json.dumps(arguments)]
        done = subprocess.run(
            command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=JOB_SECONDS, check=False
        )
    if done.returncode != 0:
        print(done.stderr[-2000:], file=sys.stderr)
        raise RuntimeError(f"{name} ended with status {done.returncode}: {done.stderr[-150:]}")
    return json.loads(done.stdout.splitlines()[-1])


def first_calls(names: Sequence[str], compilers: Sequence[str]) -> dict[str, dict[str, float]]:
    """For each workload and compiler, the seconds from wrapping the function until its first results are ready."""
    seconds: dict[str, dict[str, float]] = {}
    for name in names:
        fn, specs = (WORKLOADS | TINY_WORKLOADS)[name]()
        args = jax.block_until_ready(jax.tree.map(lambda spec: jnp.ones(spec.shape, spec.dtype), specs))
        for compiler in compilers:
            jax.clear_caches()  # Or the second compiler would find the traces of jax.numpy's functions.
            seconds.setdefault(name, {})[compiler] = _first_call(compiler, fn, args)
    return seconds


def first_call_of_program(name: str, compiler: str, tiny: bool) -> float:
    fn, args = build(name, tiny)
    return _first_call(compiler, fn, jax.block_until_ready(args))


def _first_call(compiler: str, fn: Callable[..., Any], args: Sequence[Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(JITS[compiler](functools.partial(fn))(*args))
    return time.perf_counter() - start


def compilations(families: Sequence[str], columns: int) -> dict[str, list[int]]:
    """For each family, how many kernels were compiled at each row count in turn. The cache must start empty."""
    compiler = (nvrtc, "_run") if jax.default_backend() == "gpu" else (toolchain, "_compile_kernel")
    target_for("auto")  # Describing a GPU compiles an empty kernel, once, which belongs to no family.
    counts: dict[str, list[int]] = {}
    for name in families:
        fn, matrices, vectors = FAMILIES[name]
        f = JITS["fusetrace"](fn)
        for rows in ROW_COUNTS:
            shapes = [(rows, columns)] * matrices + [(columns,)] * vectors
            with mock.patch.object(*compiler, wraps=getattr(*compiler)) as run:
                f.lower(*(jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes)).compile()
            counts.setdefault(name, []).append(run.call_count)
    return counts


def memory(compiler: str, library: str, shapes: int, calls: int) -> dict[str, list[int]]:
    """Bytes and Python's blocks in use after each half of the shapes, and after each half of the calls that follow."""
    make, device_bytes = _torch_arrays() if library == "torch" else _jax_arrays()
    f = JITS[compiler](lambda x: x * 2 + 1)
    arrays = [make(np.ones((rows, 64), np.float32)) for rows in range(2, 2 + shapes)]
    used: dict[str, list[int]] = {"host": [], "device": [], "blocks": []}
    cycle = [arrays[call % shapes] for call in range(calls // 2)]
    for batch in (arrays[: shapes // 2], arrays[shapes // 2 :], cycle, cycle):
        for x in batch:
            y = f(x)
        if float(y[0, 0] if library == "torch" else np.asarray(y)[0, 0]) != 3:
            raise ValueError("the result is wrong")
        del y
        gc.collect()
        used["host"].append(int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"))
        used["device"].append(device_bytes())
        used["blocks"].append(sys.getallocatedblocks())
    return used


def _jax_arrays() -> tuple[Callable[[Any], Any], Callable[[], int]]:
    return jax.device_put, lambda: (jax.devices()[0].memory_stats() or {}).get("bytes_in_use", 0)


def _torch_arrays() -> tuple[Callable[[Any], Any], Callable[[], int]]:
    import torch

    return functools.partial(torch.tensor, device=torch_device()), torch.cuda.memory_reserved


def torch_device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


if __name__ == "__main__":
    job = {each.__name__: each for each in (first_calls, first_call_of_program, compilations, memory)}[sys.argv[1]]
    print(json.dumps(job(*json.loads(sys.argv[2]))), flush=True)
    os._exit(0)  # Unloading hundreds of executables takes seconds.
