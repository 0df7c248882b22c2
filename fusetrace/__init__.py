"""A GPU fusion compiler for JAX. Write `fusetrace.jit` where you wrote `jax.jit`."""

from typing import TYPE_CHECKING

from fusetrace.errors import CompileError, FusetraceError, KernelError, ScheduleError, SetupError, UnsupportedError
from fusetrace.ir.plan import Kernel
from fusetrace.ir.target import Target
from fusetrace.lazy import import_on_first_use
from fusetrace.version import __version__

if TYPE_CHECKING:
    from fusetrace.frontend.jit import Jitted, jit
    from fusetrace.frontend.stages.lowered import Lowered
    from fusetrace.frontend.switch import disable, enable
    from fusetrace.ir.schedule import Schedule, Tiling
    from fusetrace.passes.manager import Pass
    from fusetrace.pipeline import Pipeline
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
    "disable",
    "enable",
    "jit",
    "profile",
]


__getattr__ = import_on_first_use
__dir__ = __all__.copy
