"""Matrix products: which are ours, and how the others are handed to XLA."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Spec
from jax import lax

import fusetrace as ft
from fusetrace.testing import check

BF16 = jnp.bfloat16
EXTENTS = {"b": 2, "h": 3, "m": 11, "n": 13, "k": 37, "d": 10, "r": 3, "t": 2, "z": 0}
THIN = ["mk,k->m", "k,kn->n", "k,k->", "rk,kn->rn", "nk,rk->nr", "mt,tn->nm", "m,n->mn", "bhk,kbm->mhb", "mz,zn->mn"]
WIDE = ["mk,kn->mn", "km,nk->nm", "bmhk,bnhk->bhmn", "bhmn,bnhd->bmhd", "mbtd,dtn->bnm", "kmb,kbn->nmb"]


@pytest.mark.parametrize("spelling", THIN + WIDE)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_every_operand_order_is_exact_on_small_integers(spelling, dtype, rng):
    def fn(a, b):
        return jnp.einsum(spelling, a, -b)

    shapes = [[EXTENTS[letter] for letter in operand] for operand in spelling.partition("->")[0].split(",")]
    a, b = (rng.integers(-2, 3, shape).astype(jnp.dtype(dtype)) for shape in shapes)
    np.testing.assert_array_equal(ft.jit(fn, fallback="error")(a, b), jax.jit(fn)(a, b), strict=True)
    if dtype == "float32":
        assert ft.jit(fn).lower(a, b).library_calls == ["dot_general"] * (spelling in WIDE)


def test_thin_products_accumulate_in_float32_and_take_booleans(rng):
    a, b = rng.uniform(0.5, 1.5, (2, 3, 3000)).astype(BF16)
    check(lambda a, b: (a @ b.T, jnp.dot(a[0], b[0], preferred_element_type=jnp.float32), (a > 1) @ (b.T > 1.49)), a, b)


def test_weights_are_unpacked_inside_a_thin_product():
    def fn(x, packed, scales):
        nibbles = jnp.stack([packed & 15, packed >> 4], axis=1).reshape(-1, 128, packed.shape[1])
        return x @ ((nibbles.astype(BF16) - 7.5) * scales[:, None]).reshape(x.shape[-1], -1)

    specs = Spec((2, 4096), BF16), Spec((2048, 8192), jnp.uint8), Spec((32, 8192), BF16)
    low = ft.jit(fn).lower(*specs, target="sm_90")
    assert not low.library_calls
    assert sum(kernel.bytes_read + kernel.bytes_written for kernel in low.kernels) < 1.3 * 2048 * 8192


def test_the_casts_scales_and_slices_of_weights_go_with_their_product(rng):
    def layers(x, weights, scales):
        return lax.scan(lambda x, layer: (x @ (layer[0].astype(BF16) * layer[1]), None), x, (weights, scales))[0]

    specs = Spec((16, 4096), BF16), Spec((4, 4096, 4096), jnp.int8), Spec((4, 4096), BF16)
    ours = ft.jit(layers).lower(*specs, target="sm_90")
    assert "dot_general" not in ours.library_calls and sum(kernel.bytes_written for kernel in ours.kernels) < 4e6
    low = ft.jit(layers, matmul="xla").lower(*specs, target="sm_90")
    assert {"dynamic_slice", "convert_element_type", "mul"} <= set(low.delegated)
    assert sum(kernel.bytes_written for kernel in low.kernels) < 1e6
    x, weights = (rng.integers(-1, 2, shape) for shape in ((9, 80), (2, 80, 80)))
    check(layers, x.astype(BF16), weights.astype(np.int8), np.full((2, 80), 0.5, BF16))


def test_what_our_kernels_make_needs_no_transpose():
    def attention(q, k, v):
        q, k, v = (jnp.tanh(each) for each in (q, k, v))
        weights = jax.nn.softmax(jnp.einsum("btkgd,bskd->bkgts", q, k))
        return jnp.einsum("bkgts,bskd->btkgd", weights, v).sum()

    keys = Spec((2, 64, 3, 32), BF16)
    low = ft.jit(jax.grad(attention, (0, 1, 2)), matmul="xla").lower(Spec((2, 48, 3, 4, 32), BF16), keys, keys)
    assert len(low.library_calls) == 5 and "transpose" not in low.delegated
    assert "stablehlo.transpose" not in low.as_text()


def test_operands_of_two_types_are_cast_to_an_integer_result():
    def fn(x, y):
        return lax.dot(x, y, preferred_element_type=jnp.int32)

    assert ft.jit(fn)(jnp.array([1.5, 2.5]), jnp.array([2, 2])) == 6


@pytest.mark.parametrize("spelling", ["mk,kn->mn", "km,nk->nm"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_reader_of_a_product_with_few_rows_adds_the_parts_of_its_sum(spelling, dtype, rng):
    def fn(a, b):
        return jnp.maximum(jnp.einsum(spelling, a, b), 0)

    extents = {"m": 20, "n": 70, "k": 768}
    shapes = [[extents[letter] for letter in operand] for operand in spelling.partition("->")[0].split(",")]
    a, b = (rng.integers(-2, 3, shape).astype(jnp.dtype(dtype)) for shape in shapes)
    np.testing.assert_array_equal(ft.jit(fn)(a, b), jax.jit(fn)(a, b), strict=True)
    low = ft.jit(fn).lower(a, b, target="sm_90")
    assert [kernel.bytes_read for kernel in low.kernels] == [6 * 20 * 70 * 4]
    assert not ft.jit(functools.partial(jnp.einsum, spelling)).lower(a, b, target="sm_90").kernels


def test_a_split_sum_of_bfloat16_with_a_transposed_operand_runs(rng):
    def fn(a, b):
        return jnp.maximum(jnp.einsum("km,nk->mn", a, b, preferred_element_type=jnp.float32), 0)

    a, b = (rng.integers(-2, 3, shape).astype(BF16) for shape in ((2048, 10), (17, 2048)))
    np.testing.assert_array_equal(ft.jit(fn)(a, b), np.maximum(a.T.astype(int) @ b.T.astype(int), 0))
