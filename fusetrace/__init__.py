"""A GPU fusion compiler for JAX. Write `fusetrace.jit` where you wrote `jax.jit`."""

import importlib
from typing import TYPE_CHECKING, Any

from fusetrace.errors import CompileError, FusetraceError, KernelError, ScheduleError, SetupError, UnsupportedError
from fusetrace.ir.target import Target
from fusetrace.ir.plan import Kernel
from fusetrace.version import __version__

if TYPE_CHECKING:
    from fusetrace.frontend.jit import Jitted, jit
    from fusetrace.frontend.stages.lowered import Lowered
    from fusetrace.pipeline import Pipeline
    from fusetrace.passes.manager import Pass
    from fusetrace.ir.schedule import Schedule, Tiling
    from fusetrace.profiling.measure import profile
    from fusetrace.profiling.result import KernelProfile, Profile, XlaWork

__all__ = [
    "CompileError",
    "FusetraceError",
    "Jitted",
    "Kernel",
    "KernelError",
    "KernelProfile",
    "Lowered",
    "Pass",
    "Pipeline",
    "Profile",
    "Schedule",
    "ScheduleError",
    "SetupError",
    "Target",
    "Tiling",
    "UnsupportedError",
    "XlaWork",
    "__version__",
    "jit",
    "profile",
]


_NEED_JAX = {
    "jit": "fusetrace.frontend.jit",
    "Jitted": "fusetrace.frontend.jit",
    "Lowered": "fusetrace.frontend.stages.lowered",
    "Pass": "fusetrace.passes.manager",
    "Pipeline": "fusetrace.pipeline",
    "Schedule": "fusetrace.ir.schedule",
    "Tiling": "fusetrace.ir.schedule",
    "profile": "fusetrace.profiling.measure",
    "Profile": "fusetrace.profiling.result",
    "KernelProfile": "fusetrace.profiling.result",
    "XlaWork": "fusetrace.profiling.result",
}


def __getattr__(name: str) -> Any:
    """Imports these on first use, so that the IR loads without JAX."""
    if name not in _NEED_JAX:
        raise AttributeError(f"module 'fusetrace' has no attribute {name!r}")
    return getattr(importlib.import_module(_NEED_JAX[name]), name)


def __dir__() -> list[str]:
    return __all__
