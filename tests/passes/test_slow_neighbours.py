"""Programs that are a small change away from our best kernels, and need a plan of their own to be as fast."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Spec
from jax import lax

import fusetrace as ft
from fusetrace.testing import check

F32 = jnp.float32


def lower(fn, *specs):
    return ft.jit(fn, fallback="error").lower(*specs, target="sm_90")


@pytest.mark.parametrize("reverse", [False, True])
def test_a_running_sum_spelt_as_a_window_takes_linear_work(reverse, rng):
    def running_sum(x):
        length = x.shape[0]
        return lax.reduce_window(x, 0.0, lax.add, (length,), (1,), ((0, length - 1) if reverse else (length - 1, 0),))

    low = lower(running_sum, Spec((1 << 20,), F32))
    assert all(math.prod(tiling.covered for tiling in each.tilings) < 100 << 20 for each in low.schedules)
    check(running_sum, rng.integers(-4, 5, 300).astype(np.float32), exact=True)


@pytest.mark.parametrize(("count", "dtype"), [(2, jnp.bfloat16), (3, F32), (4, jnp.bfloat16)])
def test_a_thread_interleaves_no_more_than_one_store_holds(count, dtype, rng):
    def interleave(*arrays):
        return jnp.stack(arrays, -1)

    ((tiling,),) = (each.tilings for each in lower(interleave, *[Spec((8192, 4096), dtype)] * count).schedules)
    assert tiling.lane * count * np.dtype(dtype).itemsize <= 16
    check(interleave, *(rng.integers(-4, 5, (9, 40)).astype(dtype) for _ in range(count)), exact=True)
