"""`sort`, `argsort` and `top_k` give exactly what JAX gives on the CPU, from our own kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusetrace as ft
from fusetrace.testing import check

SMALL_GPU = ft.Target(sm_count=2, threads_per_block=32, shared_bytes_per_block=2048)
"""Its tiles are so small that a row of a thousand takes several passes."""
SPECIAL = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf]


def with_ties(rng, shape, dtype):
    values = rng.integers(-9, 10, shape) * rng.choice([1, 0.5, 7], shape)
    if jnp.issubdtype(dtype, jnp.floating):
        values = np.where(rng.random(shape) < 0.3, rng.choice(SPECIAL, shape), values)
        return jnp.asarray(values).astype(dtype)
    return jnp.asarray(values.astype(np.int32) * rng.choice([1, 1, 1 << 24], shape)).astype(dtype)


def exactly(fn, *args, **options):
    check(fn, *args, exact=True, **options)
    lowered = ft.jit(fn, **options).lower(*args)
    assert not lowered.library_calls
    return lowered


def all_three(x):
    return jnp.sort(x), jnp.argsort(x), lax.top_k(x, 5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e5m2", "int32", "uint32", "int8", "bool"])
def test_ties_nans_and_zeros_are_in_jaxs_order(dtype, rng):
    exactly(all_three, with_ties(rng, (7, 45), dtype))


@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_wide_keys_are_sorted_by_halves(dtype, rng, x64):
    exactly(all_three, with_ties(rng, (3, 21), dtype) * jnp.asarray(rng.choice([1, 3**25], (3, 21)), dtype))


@pytest.mark.parametrize("shape", [(2,), (300, 3), (5, 6, 8), (1, 700)], ids=str)
def test_any_shape_is_one_kernel_with_its_neighbours(shape, rng):
    x = with_ties(rng, shape, "float32")
    assert len(exactly(lambda x: jnp.sort(x * 2 + 1) - x, x).kernels) == 1
    assert len(exactly(lambda x: jnp.argsort(-x), x).kernels) == 1


def test_a_descending_sort_is_stored_backwards(rng):
    assert len(exactly(lambda x: jnp.sort(x)[:, ::-1], with_ties(rng, (9, 30), "float32")).kernels) == 1


@pytest.mark.parametrize("fn", [jnp.sort, jnp.argsort])
def test_long_rows_take_several_passes(fn, rng):
    assert len(exactly(fn, with_ties(rng, (3, 2500), "float32"), target=SMALL_GPU).kernels) > 3


def test_several_keys_and_payloads_along_any_axis(rng):
    arrays = [with_ties(rng, (20, 6), dtype) for dtype in ("int8", "float32", "bfloat16")]
    exactly(lambda *arrays: (lax.sort(arrays, 0, num_keys=2), jnp.argsort(arrays[1], 0, descending=True)), *arrays)


@pytest.mark.parametrize(("length", "count"), [(9001, 1), (9001, 7), (3000, 100), (40, 40)])
def test_top_k_narrows_long_rows_to_candidates(length, count, rng):
    lowered = exactly(lambda x: lax.top_k(jnp.where(x > 60, 0, x), count), with_ties(rng, (3, length), "float32"))
    assert sum("sort" in each.name for each in lowered.kernels) == (0 if count == 1 else 1 if count == length else 2)


def test_narrowing_stores_nothing_as_large_as_the_row():
    x = jax.ShapeDtypeStruct((3, 8201), "float32")
    assert all(each.bytes_written < x.size for each in ft.jit(lambda x: lax.top_k(x * 2, 5)).lower(x).kernels)


def test_the_least_values_win_over_the_padding():
    exactly(lambda x: lax.top_k(x, 9), jnp.full((2, 2051), np.iinfo(np.int32).min))


def test_gradients_follow_the_order(rng):
    def loss(x):
        return (jnp.sort(x) * jnp.arange(12)).sum() + lax.top_k(x, 3)[0].sum()

    exactly(jax.grad(loss), rng.normal(size=(5, 12)).astype(np.float32))


@pytest.mark.parametrize("shape", [(40, 6), (2, 50)], ids=str)
def test_a_sort_does_not_cost_a_loop_its_kernel(shape, rng):
    def step(x, _):
        return jnp.sort(x)[:, ::-1] * jnp.arange(shape[1]) % 7, lax.top_k(x, 2)[1]

    lowered = exactly(lambda x: lax.scan(step, x, length=9), with_ties(rng, shape, "int32"))
    assert len(lowered.kernels) == 1


def test_very_long_rows_and_complex_numbers_are_xlas():
    for spec in (jax.ShapeDtypeStruct((1 << 20,), "float32"), jax.ShapeDtypeStruct((9,), "complex64")):
        assert ft.jit(jnp.sort).lower(spec).library_calls == ["sort"]
