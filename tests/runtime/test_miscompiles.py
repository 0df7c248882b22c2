"""Programs that ptxas would optimise wrongly. Only a GPU can show the wrong value, so the flag is tested too."""

from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

import fusetrace as ft
from fusetrace.runtime import nvrtc
from fusetrace.testing import check


def compared_after_a_branch(clamp, is_equal):
    def fn(x, y, table):
        clamped = clamp(x, y)
        return clamped, jnp.where(is_equal(clamped, x, y), table[0], jnp.log1p(table[clamped]))

    return fn


def gathered(x, y, table):
    return jnp.log1p(table.at[3:].set(0.5))[x] + table.at[7].set(2.0)[x]


# (function, whether it must be assembled without optimisation)
PROGRAMS = {
    "the limit": (
        compared_after_a_branch(lambda x, y: jnp.maximum(jnp.minimum(x, 7), 0), lambda c, x, y: c == 7),
        True,
    ),
    "unchanged": (
        compared_after_a_branch(lambda x, y: jnp.maximum(jnp.minimum(x, 7), 0), lambda c, x, y: c == x),
        True,
    ),
    "two arrays": (
        compared_after_a_branch(lambda x, y: jnp.maximum(jnp.maximum(x, y), 0), lambda c, x, y: c != y),
        True,
    ),
    "clip": (compared_after_a_branch(lambda x, y: jnp.clip(x, 0, 7), lambda c, x, y: c == 7), False),
    "a gather's position": (gathered, False),
}
ARGS = (*np.mgrid[-3:10, -3:10].astype(np.int32), np.arange(1, 9, dtype=np.float32))


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_clamped_integer_is_compared_rightly(name):
    fn, _ = PROGRAMS[name]
    check(fn, *map(jnp.asarray, ARGS))


@pytest.mark.nvrtc
@pytest.mark.parametrize("name", PROGRAMS)
def test_only_kernels_at_risk_lose_their_optimisation(name):
    fn, is_at_risk = PROGRAMS[name]
    with mock.patch.object(nvrtc, "_run", wraps=nvrtc._run) as run:
        for kernel in ft.jit(fn, fallback="error").lower(*ARGS, target="sm_90").kernels:
            nvrtc._run(kernel.source, "sm_90")
    assert any(nvrtc._UNOPTIMISED in call.args for call in run.call_args_list) == is_at_risk


@pytest.mark.nvrtc
def test_a_gpu_without_the_instruction_keeps_its_optimisation():
    (kernel,) = ft.jit(PROGRAMS["the limit"][0]).lower(*ARGS, target="sm_80").kernels
    with mock.patch.object(nvrtc, "_run", wraps=nvrtc._run) as run:
        nvrtc._run(kernel.source, "sm_86")
    assert run.call_count == 1
