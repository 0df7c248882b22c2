"""What can be said of a kernel without running it, and a name by which a profiler can tell it from all others."""

import math
from collections.abc import Sequence
from dataclasses import replace

from fusetrace.ir.plan import Kernel, Launch, Plan
from fusetrace.ir.target import KIB, WARP, Target, most_blocks_per_sm
from fusetrace.passes.manager import Pass
from fusetrace.runtime import cache, nvrtc
from fusetrace.runtime.loading import load_all
from fusetrace.runtime.source import without_comment_lines

_SCHEDULERS = 4
_REGISTER_GRAIN = 8
_SHARED_GRAIN = 128
_RESERVED_SHARED_BYTES = KIB
"""The driver's, in each block."""


def _label(kernel: Kernel) -> Kernel:
    launch = (without_comment_lines(kernel.source), kernel.grid, kernel.block, kernel.sizes)
    name = f"{kernel.name}_{cache.digest(launch)[:8]}"
    before, _, after = kernel.source.rpartition(f"{kernel.name}(")
    return replace(kernel, name=name, source=f"{before}{name}({after}")


def _label_all(plan: Plan, target: Target) -> Plan:
    steps = (replace(step, kernel=_label(step.kernel)) if isinstance(step, Launch) else step for step in plan.steps)
    return replace(plan, steps=tuple(steps))


LABEL = Pass("label", _label_all)
"""Adds a hash to each kernel's name. A profiler reports only names, and XLA may reorder or repeat the launches."""


def unlabelled(name: str) -> str:
    return name.rpartition("_")[0]


def resources_of(kernels: Sequence[Kernel], target: Target) -> list[nvrtc.Resources]:
    """Raises `SetupError` without NVRTC."""
    return load_all(lambda kernel: nvrtc.resources(kernel.source, target.arch)[kernel.name], kernels)


def occupancy(kernel: Kernel, registers: int, target: Target) -> float:
    """The warps that fit on an SM, as a share of the most that it can hold."""
    warps, most_warps = math.ceil(math.prod(kernel.block) / WARP), target.threads_per_sm // WARP
    warp_registers = _rounded_up(registers, _REGISTER_GRAIN) * WARP
    shared_bytes = _rounded_up(kernel.shared_bytes + _RESERVED_SHARED_BYTES, _SHARED_GRAIN)
    blocks = min(
        most_blocks_per_sm(target),
        most_warps // warps,
        _SCHEDULERS * (target.registers_per_sm // _SCHEDULERS // warp_registers) // warps,
        (target.shared_bytes_per_block + _RESERVED_SHARED_BYTES) // shared_bytes,
    )
    return blocks * warps / most_warps


def _rounded_up(count: int, grain: int) -> int:
    return math.ceil(count / grain) * grain
