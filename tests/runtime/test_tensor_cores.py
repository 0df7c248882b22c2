"""The emulator's tensor cores, copies and mbarriers: they agree with a GPU's, and their misuse is reported."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusetrace as ft
from fusetrace.runtime.emulator.machine import EmulatedKernel
from tests.passes.matmul_cases import TARGETS, bf16, e4m3, e5m2, f16, f32, i8, u8, wide
from tests.runtime.handwritten import aligned, emulate

LINES, DEPTH = 144, 208
"""Neither fills its last tile, so the copies have to add zeros."""
BACKENDS = ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)]


def any_finite_bits(rng, dtype):
    values = np.frombuffer(rng.bytes(LINES * DEPTH * np.dtype(dtype).itemsize), dtype).reshape(LINES, DEPTH).copy()
    if dtype == f32:
        ties = values.view(np.uint32)[::2]
        ties[...] = ties & 0xFFFFE000 | 0x1000
    with np.errstate(invalid="ignore"):
        return np.where(np.abs(values.astype(np.float64)) < 1e38, values, np.ones((), dtype))


def as_tensor_cores_take(values, *, ties_to_even):
    if values.dtype != f32:
        return values.astype(np.float64)
    bits = values.view(np.uint32)
    return ((bits + 0xFFF + (bits >> 13 & 1 if ties_to_even else 1)) & 0xFFFFE000).view(f32).astype(np.float64)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("dtype", "is_transposed"),
    [(bf16, True), (f32, True), *((each, False) for each in (bf16, f16, f32, e4m3, e5m2, i8, u8))],
)
def test_each_instruction_takes_every_bit_from_its_place(dtype, is_transposed, target, backend, rng):
    """Each sum has one term that is not zero, so it shows how that operand was fetched, placed and decoded."""
    values, places = any_finite_bits(rng, dtype), rng.permutation(DEPTH)[:LINES]
    picks = (places[:, None] == np.arange(DEPTH)).astype(dtype)
    spec = "km,kn->mn" if is_transposed else "mk,nk->mn"
    jitted = ft.jit(
        lambda x, y: (wide(x, y, spec), wide(y, x, spec)), matmul="fusetrace", target=TARGETS[target], backend=backend
    )
    arguments = [np.ascontiguousarray(each.T if is_transposed else each) for each in (values, picks)]
    assert not jitted.lower(*arguments).library_calls
    is_ampere = backend == "cuda" and float(jax.devices()[0].compute_capability) < 9
    wanted = as_tensor_cores_take(values, ties_to_even=not is_ampere)[:, places]
    as_left, as_right = jitted(*arguments)
    np.testing.assert_array_equal(np.asarray(as_left, np.float64), wanted)
    np.testing.assert_array_equal(np.asarray(as_right, np.float64), wanted.T)


def copied(x, w):
    return wide(x, w)


def computed(x, w):
    return wide(jnp.abs(x), w)


# name: (the program, its target, some of its kernel's text, what replaces that, the report)
PLANTED = {
    "no wait for a copy": (
        copied,
        "wgmma",
        "stages.acquire<false>();",
        "stages.slot = k_step % 2;",
        "missing wait|unwritten",
    ),
    "no wait for a cp.async": (
        copied,
        "mma_sync",
        "stages.acquire<false>();",
        "stages.slot = k_step % 2;",
        "missing wait|unwritten",
    ),
    "no wait for a wgmma": (copied, "wgmma", "wgmma_wait<0>();", "", "missing wait"),
    "a stage freed under a wgmma": (copied, "wgmma", "      wgmma_wait<0>();", "", "missing wait"),
    "no wait for a free stage": (
        copied,
        "wgmma",
        "stages.acquire<true>();",
        "stages.slot = k_step % 2;",
        "wrong phase|race",
    ),
    "no wait for the results": (copied, "wgmma", "results.acquire<false>();", "", "unwritten|race"),
    "a wait for the wrong phase": (
        copied,
        "wgmma",
        "slot = 0, lap ^= 1;",
        "slot = 0;",
        "wrong phase|missing wait|race",
    ),
    "too many arrivals": (
        copied,
        "wgmma",
        "if (threadIdx.x % 32 == 0) mbarrier_arrive",
        "mbarrier_arrive",
        "wrong phase|race",
    ),
    "a stage that is never freed": (copied, "wgmma", "stages.release_by_warp<false>();", "", "deadlock"),
    "bytes that never come": (
        copied,
        "wgmma",
        "mbarrier_expect(barrier, Bytes)",
        "mbarrier_expect(barrier, Bytes + 16)",
        "deadlock",
    ),
    "no fence behind a loader": (computed, "wgmma", "        fence_async_proxy();", "", "missing fence"),
}


@pytest.mark.parametrize("name", PLANTED)
def test_the_checked_emulator_reports_it(name):
    fn, target, right, wrong, report = PLANTED[name]
    inputs = [aligned(np.ones(shape, bf16)) for shape in ((64, 384), (384, 192))]
    lowered = ft.jit(fn, matmul="fusetrace", target=dataclasses.replace(TARGETS[target], sm_count=1)).lower(*inputs)
    (schedule,) = lowered.schedules
    two_stages = dataclasses.replace(schedule, tiles=dataclasses.replace(schedule.tiles, stages=2))
    (kernel,) = lowered.reschedule({0: two_stages}).kernels
    result = aligned(np.zeros((64, 192), f32))
    emulate(EmulatedKernel(kernel, checked=True), inputs, [result])
    assert (result == 384).all()

    assert right in kernel.source
    with pytest.raises(ft.KernelError, match=report):
        planted = dataclasses.replace(kernel, source=kernel.source.replace(right, wrong))
        emulate(EmulatedKernel(planted, checked=True), inputs, [result])
