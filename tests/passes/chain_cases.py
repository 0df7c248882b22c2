"""Attention in many spellings, and other chains of products. Each function takes floats of any one type."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

bf16, f16, f32 = jnp.bfloat16, jnp.float16, jnp.float32


class Case(NamedTuple):
    fn: Any
    shapes: tuple
    dtype: Any = bf16
    others: tuple = ()
    """Arguments that have no gradient."""
    scale: float = 1.0
    """Of the first argument."""

    def arguments(self):
        rng = np.random.default_rng(0)
        scales = (self.scale, *[1.0] * len(self.shapes))
        return [
            jnp.asarray(scale * rng.normal(size=shape), self.dtype)
            for shape, scale in zip(self.shapes, scales, strict=False)
        ]

    def forward(self, others, *floats):
        return self.fn(*floats, *others)

    def training(self, others, *floats):
        result, pullback = jax.vjp(functools.partial(self.forward, others), *floats)
        cotangent = np.random.default_rng(1).normal(size=result.shape).astype(bf16)
        return result, *pullback(jnp.asarray(cotangent, result.dtype))


def qkv(batch=1, queries=200, keys=None, heads=2, shared=None, depth=64, width=None):
    keys, shared = keys or queries, shared or heads
    return (batch, queries, heads, depth), (batch, keys, shared, depth), (batch, keys, shared, width or depth)


def attention(adjust=lambda s, i, j, *others: s, softmax=jax.nn.softmax):
    def fn(q, k, v, *others):
        batch, queries, heads, depth = q.shape
        grouped = q.reshape(batch, queries, k.shape[2], -1, depth)
        scores = jnp.einsum("bqhgd,bkhd->bhgqk", grouped, k, preferred_element_type=f32) * depth**-0.5
        weights = softmax(adjust(scores, jnp.arange(queries)[:, None], jnp.arange(k.shape[1]), *others))
        return jnp.einsum("bhgqk,bkhd->bqhgd", weights.astype(v.dtype), v).reshape(batch, queries, heads, -1)

    return fn


def causal(fill):
    return attention(lambda s, i, j: jnp.where(i >= j, s, fill))


def written_out(x):
    e = jnp.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def heads_first(q, k, v):
    q, k, v = (x.transpose(0, 2, 1, 3) for x in (q, k, v))
    k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.swapaxes(-1, -2) / 8 + (1 - jnp.tril(jnp.ones(q.shape[2:3] * 2, q.dtype))) * -1e9
    return jax.nn.softmax(scores) @ v


def with_dropout(x):
    keep = jax.random.bernoulli(jax.random.key(3), 0.8, x.shape)
    return jnp.where(keep, jax.nn.softmax(x) / 0.8, 0)


def masked_afterwards(x):
    weights = jax.nn.softmax(x) * jnp.tri(x.shape[-1])
    return weights / weights.sum(-1, keepdims=True)


def with_sinks(subtract_maximum):
    def softmax(scores, sinks):
        joined = jnp.concatenate([scores, jnp.broadcast_to(sinks.reshape(-1, 1, 1, 1), (*scores.shape[:-1], 1))], -1)
        return jax.nn.softmax(joined - joined.max(-1, keepdims=True) if subtract_maximum else joined)[..., :-1]

    return lambda q, k, v, sinks: attention(
        lambda s, i, j: jnp.where(i >= j, s, -1e30), functools.partial(softmax, sinks=sinks)
    )(q, k, v)


def by_lengths(fill):
    return attention(lambda s, i, j, n: jnp.where(j < n[:, None, None, None, None], s, fill))


def documents(s, i, j, ids):
    return jnp.where((ids[:, :, None] == ids[:, None])[:, None, None] & (i >= j), s, jnp.finfo(f32).min)


def left_padded(fill, softmax=jax.nn.softmax):
    def adjust(s, i, j, start):
        return jnp.where((i >= j) & (j >= start[:, None, None, None, None]), s, fill)

    return attention(adjust, softmax)


def contrastive(x, y):
    logits, labels = jnp.dot(x, y.T, preferred_element_type=f32) / 8, jnp.arange(len(x))
    picked = (jnp.take_along_axis(jax.nn.log_softmax(each), labels[:, None], 1) for each in (logits, logits.T))
    return -sum(each.mean() for each in picked)


def gaussian_kernel(x, y, v):
    squares = jnp.square(x.astype(f32)).sum(1)[:, None] + jnp.square(y.astype(f32)).sum(1)
    return jnp.exp((2 * jnp.dot(x, y.T, preferred_element_type=f32) - squares) / 64).astype(v.dtype) @ v


def per_head(fn):
    return jax.vmap(jax.vmap(fn, 1, 1))


def transposed_keys(q, k, v):
    return jnp.einsum("hqk,hdk->hqd", jax.nn.softmax(jnp.einsum("hqd,hdk->hqk", q, k) / 8), v)


def with_log_sum_exp(q, k, v):
    scores = jnp.dot(q, k.T, preferred_element_type=f32) / 8
    total = jax.nn.logsumexp(scores, 1, keepdims=True)
    return jnp.exp(scores - total).astype(v.dtype) @ v + total.astype(v.dtype)


jax_causal = functools.partial(jax.nn.dot_product_attention, is_causal=True)
lengths = jnp.array([700, 130, 0], jnp.int32)
random_mask = np.random.default_rng(2).random((1, 1, 1, 144, 208)) < np.linspace(-0.1, 1, 144)[:, None]

CASES = {
    "causal": Case(jax_causal, qkv(queries=400)),
    "causal_float16": Case(causal(-1e30), qkv(), f16),
    "causal_float32": Case(causal(-1e30), qkv(queries=150), f32),
    "grouped": Case(causal(-jnp.inf), qkv(heads=4, shared=2, depth=128)),
    "unmasked": Case(attention(), qkv(2, 197)),
    "cross_with_other_widths": Case(attention(), qkv(1, 70, 300, depth=40, width=80)),
    "head_of_32": Case(causal(-1e9), qkv(depth=32)),
    "head_of_96": Case(causal(-1e9), qkv(depth=96)),
    "head_of_256": Case(causal(-1e9), qkv(heads=1, depth=256)),
    "misaligned_heads": Case(attention(), qkv(1, 65, 67, depth=20)),
    "flax": Case(lambda q, k, v: nn.dot_product_attention(q, k, v, mask=nn.make_causal_mask(q[..., 0, 0])), qkv()),
    "equinox": Case(per_head(eqx.nn._attention.dot_product_attention), qkv()),
    "repeated_heads_and_an_added_mask": Case(heads_first, qkv(heads=4, shared=2)),
    "transposed_keys": Case(transposed_keys, ((2, 100, 64), (2, 64, 200), (2, 64, 200))),
    "softmax_written_out": Case(attention(lambda s, i, j: jnp.where(i < j, -1e30, s), written_out), qkv()),
    "log_sum_exp": Case(with_log_sum_exp, ((150, 64), (200, 64), (200, 64))),
    "capped_window": Case(
        attention(lambda s, i, j: jnp.where((i >= j) & (i - j < 70), 20 * jnp.tanh(s / 20), -1e30)),
        qkv(queries=500, heads=1),
        scale=8,
    ),
    "alibi": Case(attention(lambda s, i, j: s - jnp.array([0.1, 0.01])[:, None, None, None] * jnp.abs(i - j)), qkv()),
    "learned_bias": Case(attention(lambda s, i, j, b: s + b[:, :, None]), (*qkv(4, 136), (1, 2, 136, 136))),
    "misaligned_bias": Case(attention(lambda s, i, j, b: s + b[:, :, None]), (*qkv(2, 75), (1, 2, 75, 75))),
    "sinks": Case(with_sinks(False), (*qkv(queries=150), (2,))),
    "sinks_and_two_maxima": Case(with_sinks(True), (*qkv(queries=150, heads=1), (1,))),
    "dropout": Case(attention(softmax=with_dropout), qkv(queries=100, heads=1)),
    "packed_documents": Case(
        attention(documents),
        qkv(2, 400, heads=1),
        others=(jnp.sort(np.random.default_rng(2).integers(0, 4, (2, 400))),),
    ),
    "mask_from_data": Case(
        attention(lambda s, i, j, m: jnp.where(m, s, -1e9)), qkv(1, 144, 208), others=(random_mask,)
    ),
    "added_mask_from_data": Case(
        attention(lambda s, i, j, m: s + m),
        qkv(2, 272),
        others=(np.where(np.tri(272, dtype=bool), 0, -np.inf).astype(np.float32),),
    ),
    "fully_masked_rows": Case(left_padded(-1e30), qkv(2, 300, heads=1), others=(jnp.array([0, 140]),)),
    "rows_of_nothing_but_infinities": Case(left_padded(-jnp.inf), qkv(2, 300, heads=1), others=(jnp.array([0, 140]),)),
    "softmax_where": Case(
        attention(softmax=lambda s: jax.nn.softmax(s, where=jnp.tri(200, k=-3, dtype=bool))), qkv(heads=1)
    ),
    "masked_after_softmax": Case(attention(softmax=masked_afterwards), qkv(1, 144, heads=1), f16, scale=6),
    "small_fill": Case(causal(-30.0), qkv(queries=300, heads=1), scale=30),
    "sharp_rows": Case(jax_causal, qkv(), scale=30),
    "decode": Case(by_lengths(-1e30), qkv(3, 1, 700, 4, 1, 128), others=(lengths,)),
    "decode_of_single_heads": Case(by_lengths(-1e30), qkv(3, 1, 700, 1), others=(lengths,)),
    "decode_of_several_tokens": Case(by_lengths(-1e30), qkv(1, 3, 900, 4, 1), others=(lengths[:1],)),
    "two_in_a_row": Case(lambda q, k, v: jax_causal(jax_causal(q, k, v), v, k), qkv(heads=1)),
    "weights_in_eight_bits": Case(attention(softmax=lambda s: jax.nn.softmax(s).astype(jnp.float8_e5m2)), qkv(1, 16)),
    "no_softmax": Case(attention(lambda s, i, j: s * (i >= j), lambda s: jnp.square(jax.nn.relu(s)) / 200), qkv()),
    "sigmoid": Case(attention(lambda s, i, j: jnp.where(i >= j, s - 4, -1e9), jax.nn.sigmoid), qkv()),
    "narrow_mlp": Case(lambda x, u, b, w: jax.nn.gelu(x @ u / 8 + b) @ w, ((600, 64), (64, 256), (256,), (256, 64))),
    "gated_mlp": Case(
        lambda x, g, u, w: (jax.nn.silu(x @ g / 8) * (x @ u)) @ w, ((300, 32), *[(32, 192)] * 2, (192, 32))
    ),
    "gaussian_kernel": Case(gaussian_kernel, ((200, 32), (300, 32), (300, 4))),
    "contrastive": Case(contrastive, ((200, 64), (200, 64))),
}
