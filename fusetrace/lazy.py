"""The public names that need JAX. They are imported on first use, so that the IR loads without it."""

import importlib
from typing import Any

_NEED_JAX = {
    "jit": "fusetrace.frontend.jit",
    "enable": "fusetrace.frontend.switch",
    "disable": "fusetrace.frontend.switch",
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


def import_on_first_use(name: str) -> Any:
    if name not in _NEED_JAX:
        raise AttributeError(f"module 'fusetrace' has no attribute {name!r}")
    return getattr(importlib.import_module(_NEED_JAX[name]), name)
