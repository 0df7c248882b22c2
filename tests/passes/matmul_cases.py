"""Programs with matrix products. Their arguments are small integers, so every order of summing gives the same bits."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import fusetrace as ft

bf16, f16, f32, i8, u8, i32 = jnp.bfloat16, jnp.float16, jnp.float32, jnp.int8, jnp.uint8, jnp.int32
e4m3, e5m2 = jnp.float8_e4m3fn, jnp.float8_e5m2

# With so few SMs every block does several tiles, and the rings wrap around.
TARGETS = {
    "wgmma": ft.Target(sm_count=4),
    "mma_sync": dataclasses.replace(ft.Target.named("sm_80"), sm_count=4),
}


class Case(NamedTuple):
    fn: Any
    specs: tuple
    kernels: int | None = None
    """How many it must take on a GPU of four SMs, where fusing always pays."""

    def arguments(self):
        rng = np.random.default_rng(0)
        return [small_integers(rng, *spec) for spec in self.specs]


def small_integers(rng, shape, dtype=bf16, low=-2, high=3):
    low = max(low, 0) if jnp.issubdtype(dtype, jnp.unsignedinteger) else low
    return jnp.asarray(rng.integers(low, high, shape).astype(dtype))


def wide(x, y, spec="...ik,...kj->...ij"):
    return jnp.einsum(spec, x, y, preferred_element_type=i32 if jnp.issubdtype(x.dtype, jnp.integer) else f32)


def plain(spec, left, right, dtypes=(bf16, bf16)):
    return Case(lambda x, y: wide(x, y, spec), ((left, dtypes[0]), (right, dtypes[1])))


M, N, K = 200, 272, 144
A, B, C = ((M, K),), ((K, N),), ((M, N),)
ORDERS = {
    "nn": ("mk,kn->mn", (M, K), (K, N)),
    "nt": ("mk,nk->mn", (M, K), (N, K)),
    "tn": ("km,kn->mn", (K, M + 8), (K, N)),
    "tt": ("km,nk->nm", (K, M + 8), (N, K)),
}
DTYPES = {
    "bf16": (bf16, bf16),
    "f16": (f16, f16),
    "f32": (f32, f32),
    "fp8": (e4m3, e4m3),
    "i8": (i8, i8),
}


def rotate_halves(x, w, cos, sin):
    def rotate(h):
        low, high = jnp.split(h * h.max(-1, keepdims=True), 2, -1)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1)

    q, k, v = jnp.split(wide(x, w).reshape(2, 72, 6, 128), 3, 2)
    return rotate(q), rotate(k), v


def nibbles_by_shifts(x, packed, scales):
    fields = (packed[:, None, :] >> jnp.arange(0, 32, 4, dtype=i32)[:, None]) & 15
    weights = (fields.reshape(-1, 64, N) - 8).astype(bf16) * scales[:, None, :]
    return wide(x, weights.reshape(-1, N))


def nibbles_by_stacking(x, packed):
    return wide(x, jnp.stack([packed & 15, packed >> 4], 1).reshape(-1, N).astype(bf16) - 7.5)


def nibbles_along_the_sum(x, packed):
    fields = (packed[:, :, None] << jnp.arange(28, -1, -4, dtype=i32)) >> 28
    return wide(x, fields.reshape(N, -1).astype(bf16), "mk,nk->mn")


def pointwise(x, w, strides=(1, 1), layout="NHWC"):
    return lax.conv_general_dilated(x, w, strides, "SAME", dimension_numbers=(layout, "HWIO", layout))


def with_gradients(fn):
    def step(dy, *args):
        y, pullback = jax.vjp(fn, *args)
        return y, pullback(dy)

    return step


def nearest(x, centroids):
    distances = (x * x).sum(1)[:, None] - 2 * x @ centroids.T + (centroids * centroids).sum(1)
    return distances.argmin(1), distances.min(1)


def normalised_rows(x, w):
    factor = 2.0 ** (x.astype(f32).sum(1, keepdims=True) % 2)
    return wide((x * factor).astype(bf16), w)


PLAIN = {
    **{
        f"{name}_{order}": plain(*layout, dtypes)
        for name, dtypes in DTYPES.items()
        for order, layout in ORDERS.items()
        if name in ("bf16", "f32") or order in ("nt", "tn")
    },
    "mixed_fp8": Case(
        lambda x, y: lax.dot_general(x, y, (((1,), (1,)), ((), ())), preferred_element_type=f32),
        (((M, K), e4m3), ((N, K), e5m2)),
    ),
    "u8": plain(*ORDERS["nt"], (u8, u8)),
    "bf16_result": Case(jnp.matmul, (A, B), 1),
    "odd_sizes": plain("mk,kn->mn", (131, 77), (77, 259)),
    "odd_sizes_transposed": plain("km,nk->mn", (77, 131), (259, 77), (f32, f32)),
    "one_step": plain("mk,kn->mn", (300, 24), (24, 520)),
    "few_rows": plain("mk,kn->mn", (9, 256), (256, 1104)),
    "few_columns": plain("mk,nk->mn", (1100, 256), (9, 256)),
    "long_sum": plain("km,kn->mn", (4168, 40), (4168, 72)),
    "batched": plain("bmk,bkn->bmn", (3, 70, 88), (3, 88, 136)),
    "heads": plain("bqhd,bkhd->bhqk", (2, 70, 3, 40), (2, 130, 3, 40)),
    "two_summed_axes": plain("amb,abn->mn", (3, 72, 40), (3, 40, 80)),
    "misaligned_views": Case(lambda x, y: wide(x[3:, 1:-7], y[8:, 5:]), (A, B)),
    "reversed": Case(lambda x, y: wide(x[::-1], y[:, ::-1]), (A, B)),
    "odd_square": Case(lambda x: (x + x.T, x @ x), (((259, 259),),)),
    "gram": Case(lambda x: wide(x, x.T), (A,), 1),
}

FUSED = {
    "bias_relu_two_results": Case(lambda x, w, b: ((z := x @ w + b), jax.nn.relu(z)), (A, B, ((N,),)), 1),
    "residual": Case(lambda x, w, r, s: r + (x @ w) * s, (A, B, C, ((M, 1),)), 1),
    "transposed_result": Case(lambda x, w, r: r + (x @ w).T, (A, B, ((N, M),)), 1),
    "transposed_residual": Case(lambda x, w, r: (wide(x, w) * r).T, (A, B, C), 1),
    "quantised": Case(lambda x, w: jnp.clip(wide(x, w), -9, 9).astype(i8), (A, B), 1),
    "masked": Case(lambda x, w: jnp.tril(wide(x, w), 3), (A, B), 1),
    "gate": Case(lambda x, u, v: jax.nn.relu(wide(x, u)) * wide(x, v), (A, B, B), 1),
    "gate_of_halves": Case(lambda x, w: jnp.multiply(*jnp.split(wide(x, w), 2, 1)), (A, B), 1),
    "sum_of_products": Case(lambda x, w, y, v: wide(x, w) + wide(y, v), (A, B, ((M, 40),), ((40, N),)), 2),
    "rotate_halves": Case(rotate_halves, (((144, K),), ((K, 768),), ((72, 1, 64), f32), ((72, 1, 64), f32))),
    "norm_within_a_tile": Case(lambda x, w: (z := wide(x, w)) - z.max(1, keepdims=True), (A, ((K, 104),)), 1),
    "norm_across_tiles": Case(lambda x, w: (z := wide(x, w)) - z.max(1, keepdims=True), (A, ((K, 1104),))),
    "column_sums": Case(lambda x, w: ((z := wide(x, w)), z.sum(0), (z * z).sum(0)), (((900, 40),), ((40, N),))),
    "row_and_column_sums": Case(lambda x, w: ((z := jnp.abs(wide(x, w))).sum(0), z.sum(1), z.sum()), (A, B)),
    "nearest": Case(nearest, (((520, 32), f32), ((600, 32), f32))),
    "cumulative": Case(lambda x, w: wide(x, w).cumsum(1), (A, B)),
    "bias_gradient": Case(
        with_gradients(lambda x, w, b: jax.nn.relu(x @ w + b).astype(f32)), (((M, N), f32, 0, 2), A, B, ((N,),))
    ),
    "scaled_operand": Case(lambda x, s, b, w: wide(jax.nn.relu(x * s + b), w), (A, ((K,),), ((K,),), ((K, 64),)), 1),
    "operand_not_zero_at_zero": Case(lambda x, y: wide(x + 1, y - 1), (((M, 100),), ((100, 72),))),
    "normalised_rows": Case(normalised_rows, (A, B)),
    "producers_that_feed_each_other": Case(lambda x, y: (wide(x * 3, jnp.abs(y)), x + y.max()), (A, ((K, 16),))),
    "gathered_rows": Case(lambda x, rows, w: wide(x[rows], w), (A, ((150,), i32, 0, M), ((K, 64),))),
    "int8_weights": Case(
        lambda x, w, s: wide(x, w.astype(bf16) * s), (((16, 256),), ((256, 528), i8, -128, 128), ((528,),)), 1
    ),
    "int4_dtype_weights": Case(lambda x, w: wide(x, w.astype(bf16)), (((16, 256),), ((256, N), jnp.int4, -8, 8))),
    "nibbles_by_shifts": Case(nibbles_by_shifts, (((16, 384),), ((48, N), i32, -(2**31), 2**31), ((6, N),))),
    "nibbles_by_stacking": Case(nibbles_by_stacking, (((16, 384),), ((192, N), u8, 0, 256))),
    "nibbles_along_the_sum": Case(nibbles_along_the_sum, (((16, 384),), ((N, 48), i32, -(2**31), 2**31))),
    "pointwise_convolution": Case(with_gradients(pointwise), (((2, 9, 9, 72),), ((2, 9, 9, 40),), ((1, 1, 40, 72),))),
    "strided_convolution": Case(lambda x, w: pointwise(x, w, (2, 2)), (((3, 13, 14, 40),), ((1, 1, 40, 72),))),
    "channels_first": Case(lambda x, w: pointwise(x, w, layout="NCHW"), (((2, 40, 8, 9),), ((1, 1, 40, 72),))),
    "in_a_scan": Case(
        lambda h, ws: lax.scan(lambda h, w: (jnp.sign(h @ w), None), h, ws)[0], (((72, 80),), ((3, 80, 80),))
    ),
}

CASES = PLAIN | FUSED
