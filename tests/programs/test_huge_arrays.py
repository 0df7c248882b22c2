"""Kernels are right on more than 2^32 elements. Each test needs 9 GB on the GPU.

Each element is a hash of its row and column. Results are compared with that formula a slab at a time, so an index
that wraps, whether ours or XLA's, shows as a difference. The small size tests the tests where there is no GPU.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusetrace as ft

SLAB = 2048
SHAPES = [(2_055, 48), pytest.param((65_543, 65_552), marks=pytest.mark.gpu)]


def element(row, column):
    """For NumPy's or JAX's uint32 arrays."""
    mixed = row * np.uint32(0x9E3779B1) ^ column * np.uint32(0x85EBCA6B)
    return ((mixed ^ mixed >> 15) * np.uint32(0xC2B2AE35) >> 24).astype(np.uint8)


def rows_of(formula, start, shape):
    return formula(start + lax.broadcasted_iota(np.uint32, shape, 0), lax.broadcasted_iota(np.uint32, shape, 1))


def filled(shape):
    return jax.jit(lambda: rows_of(element, np.uint32(0), shape))()


def assert_follows(y, formula):
    height = min(SLAB, len(y))

    @jax.jit
    def differences(y, start):
        return (lax.dynamic_slice_in_dim(y, start, height) != rows_of(formula, start, (height, y.shape[1]))).sum()

    starts = [*range(0, len(y) - height, height), len(y) - height]
    assert [start for start in starts if differences(y, np.uint32(start))] == []
    columns = np.arange(y.shape[1], dtype=np.uint32)
    np.testing.assert_array_equal(y[-1], formula(np.full_like(columns, len(y) - 1), columns))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_pointwise_op(shape):
    y = ft.jit(lambda x: x * 3 + 1, fallback="error")(filled(shape))
    assert_follows(y, lambda row, column: element(row, column) * 3 + 1)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_transpose(shape):
    y = ft.jit(lambda x: x.T, fallback="error")(filled(shape))
    assert_follows(y, lambda row, column: element(column, row))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_reductions(shape):
    @functools.partial(jax.jit, static_argnums=1)
    def sums(start, height):
        slab = rows_of(element, start, (height, shape[1]))
        return slab.sum(0, np.uint32), slab.sum(1, np.uint32)

    slabs = [sums(np.uint32(start), min(SLAB, shape[0] - start)) for start in range(0, shape[0], SLAB)]
    of_rows = np.concatenate([each for _, each in slabs])
    expected = {0: np.sum([each for each, _ in slabs], 0), 1: of_rows, None: of_rows.sum(dtype=np.uint32)}
    x = filled(shape)
    for axis, wanted in expected.items():
        got = ft.jit(functools.partial(jnp.sum, axis=axis, dtype=np.uint32), fallback="error")(x)
        np.testing.assert_array_equal(got, wanted)
