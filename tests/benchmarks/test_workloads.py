"""The benchmark's workloads at full size, as far as can be told without running them."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

import fusetrace as ft
from benchmarks.kernels.workloads import WORKLOADS
from benchmarks.targets import TARGETS
from fusetrace.runtime import nvrtc


@functools.cache
def lower(name, arch):
    fn, specs = WORKLOADS[name]()
    return ft.jit(fn, fallback="error").lower(*specs, target=arch)


@pytest.mark.parametrize("name", WORKLOADS)
def test_launch_count(name):
    low = lower(name, "sm_90")
    assert 1 <= len(low.kernels) <= TARGETS[name][0]
    assert low.library_calls == low.delegated == []


@pytest.mark.nvrtc
@pytest.mark.parametrize("name", WORKLOADS)
def test_no_kernel_spills_on_sm_90(name):
    for kernel in lower(name, "sm_90").kernels:
        used = nvrtc.resources(kernel.source, "sm_90")[kernel.name]
        assert (used.spill_store_bytes, used.spill_load_bytes) == (0, 0), kernel.name


@pytest.mark.nvrtc
@pytest.mark.parametrize("arch", ["sm_80", pytest.param("sm_100", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", WORKLOADS)
def test_kernels_compile_for_other_gpus(name, arch):
    for kernel in lower(name, arch).kernels:
        assert nvrtc.compile(kernel.source, arch).startswith(b"\x7fELF")


def test_lowering_twice_gives_equal_stages():
    for name in ("layer_norm_bwd", "cross_entropy_50k", "rope_qkv"):
        assert dict(lower(name, "sm_90").stages) == dict(lower.__wrapped__(name, "sm_90").stages)


PRINT_EVERY_STAGE = """
import fusetrace as ft
from benchmarks.kernels.workloads import WORKLOADS

for name in ("batch_norm_bwd", "cross_entropy_50k", "rope_qkv", "dropout_add_layer_norm", "transposed_broadcast_add"):
    fn, specs = WORKLOADS[name]()
    low = ft.jit(fn).lower(*specs, target="sm_90")
    print(*low.stages.values(), *(kernel.source for kernel in low.kernels), sep="\\n")
"""


def test_lowering_gives_the_same_text_in_other_processes():
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", PRINT_EVERY_STAGE],
            env=os.environ | {"PYTHONHASHSEED": seed, "JAX_PLATFORMS": "cpu"},
            cwd=Path(__file__).parents[2],
            text=True,
        )
        for seed in ("1", "2")
    )
    assert "__global__" in first
    assert first == second
