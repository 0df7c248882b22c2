"""torch.compile on the workloads' twins. Run as a program, this module fills torch's disk cache for some of them."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.kernels.workloads import WORKLOADS

MOST_WORKERS = 12
"""Each holds a CUDA context and one workload's tensors."""
WORKER_SECONDS = 120


class TorchPeer:
    """Starts worker processes that compile in parallel, so that compiling here mostly reads their cache."""

    def __init__(self, names: Sequence[str], jobs: int) -> None:
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        # Compile time grows with the number of tensors. The slowest twin gets a worker to itself.
        slowest, *others = sorted(names, key=lambda name: -len(jax.tree.leaves(WORKLOADS[name]()[1])))
        count = max(min(jobs, MOST_WORKERS) - 1, 1)
        shares = [[slowest], *(others[first::count] for first in range(count))] if jobs > 1 else []
        environment = os.environ | {"JAX_PLATFORMS": "cpu"}
        self._deadline = time.monotonic() + WORKER_SECONDS
        self._workers = [
            subprocess.Popen([sys.executable, "-m", __name__, *share], env=environment) for share in shares if share
        ]

    def wait_for_cache(self) -> None:
        _compile(lambda x: x)  # torch imports its compiler on first use, which can be while the workers are busy.
        for worker in self._workers:
            try:
                worker.wait(max(self._deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                worker.kill()
                worker.wait()
        # The workers chose among block sizes while they shared the GPU. torch shall choose again in peace.
        for choice in Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).rglob("*.best_config"):
            choice.unlink()

    @staticmethod
    def has_twin(name: str) -> bool:
        from benchmarks.kernels.torch_twins import TWINS

        return name in TWINS

    @staticmethod
    def compile(name: str, args: Sequence[Any]) -> Callable[[], Any]:
        """A call of the compiled twin on the memory of these JAX arrays. It waits for its work."""
        import torch

        return _compile_twin(name, jax.tree.map(torch.from_dlpack, args))

    @staticmethod
    def as_jax(tensors: Any) -> list[jax.Array]:
        return [jnp.from_dlpack(_indices_as_int32(tensor).contiguous()) for tensor in jax.tree.leaves(tensors)]


def _indices_as_int32(tensor: Any) -> Any:
    return tensor if tensor.is_floating_point() else tensor.int()


def _compile(fn: Callable[..., Any]) -> Callable[..., Any]:
    import torch
    import torch._inductor.compile_fx

    torch._dynamo.config.recompile_limit = len(WORKLOADS)  # Twins share code objects.
    return torch.compile(fn, dynamic=False)


def _compile_twin(name: str, tensors: Sequence[Any]) -> Callable[[], Any]:
    import torch

    from benchmarks.kernels.torch_twins import TWINS

    compiled = _compile(TWINS[name])

    def call() -> Any:
        results = compiled(*tensors)
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return results

    call()
    return call


def _fill_cache(names: Sequence[str]) -> None:
    import torch

    def zeros(spec: jax.ShapeDtypeStruct) -> Any:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        return torch.zeros(spec.shape, dtype=getattr(torch, spec.dtype.name), device=device)

    for name in filter(TorchPeer.has_twin, names):
        _compile_twin(name, jax.tree.map(zeros, WORKLOADS[name]()[1]))
        torch.cuda.empty_cache()


if __name__ == "__main__":
    _fill_cache(sys.argv[1:])
