"""Report the GPU, the driver, NVRTC and JAX, and say what is missing."""

import argparse
import platform
from collections.abc import Callable

import jax
import numpy as np

import fusetrace
from fusetrace.errors import FusetraceError
from fusetrace.runtime import backends, cache, driver, gxx, nvrtc, shortcut
from fusetrace.testing import check


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--require-gpu", action="store_true", help="fail unless kernels run on a GPU")


def run(options: argparse.Namespace) -> int:
    """Fails if a kernel cannot run. A part that the backend in use does not need may be missing."""
    findings: dict[str, Callable[[], object]] = {
        "fusetrace": lambda: f"{fusetrace.__version__}, on Python {platform.python_version()}",
        "JAX": lambda: f"{jax.__version__}, with {', '.join(map(str, jax.local_devices()))}",
        "GPU": _gpus,
        "Driver": lambda: "supports CUDA {}.{}".format(*driver.version()),
        "NVRTC": lambda: "{}.{}".format(*nvrtc.version()),
        "C++ compiler": lambda: gxx.compiler()[1],
        "Launches": _launches,
        "Cache": cache.usage,
    }
    for subject, finding in findings.items():
        _report(subject, finding)
    return 0 if _report("Test kernel", lambda: _try_a_kernel("cuda" if options.require_gpu else "auto")) else 1


def _report(subject: str, finding: Callable[[], object]) -> bool:
    try:
        print(f"{subject:13} {finding()}")
    except (FusetraceError, RuntimeError) as error:  # JAX raises the second if a backend cannot start.
        print(f"{subject:13} NOT AVAILABLE: {error}")
        return False
    return True


def _gpus() -> str:
    backends.resolve_backend("cuda")
    targets = {ordinal: driver.device_target(ordinal) for ordinal in backends.gpu_ordinals()}
    usable = [f"{driver.device_name(n)} ({t.arch}, {t.sm_count} SMs)" for n, t in targets.items()]
    too_old = [gpu for gpu in backends.local_gpus() if gpu.local_hardware_id not in targets]
    return "; ".join(usable + [f"{gpu.device_kind} (too old: XLA runs what is placed there)" for gpu in too_old])


def _launches() -> str:
    try:
        shortcut.load()
    except (FusetraceError, OSError) as error:
        return f"on a GPU they go through Python, which takes a little longer: {error}"
    return "on a GPU they skip Python"


def _try_a_kernel(backend: str) -> str:
    resolved = backends.resolve_backend(backend)
    with jax.default_device(backends.first_device(resolved)):
        check(jax.nn.softmax, np.linspace(-1, 1, 1024, dtype=np.float32).reshape(8, 128), backend=resolved)
    return f"ran on {'the GPU' if resolved == 'cuda' else 'the CPU emulator'} and agrees with JAX"
