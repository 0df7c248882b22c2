"""Programs whose time is in and around matrix products, in plain JAX as users write them.

`PROGRAMS[name]()` gives `(fn, args)`, and `tiny=True` a size for the CPU. `fn.peers` has other JAX functions of
the same arguments to time beside it: "bare" is only the program's matrix products, and "cudnn" is the program
with its attention handed to cuDNN by hand. A name that ends in `_train` returns the result and all gradients.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

bf16, f32 = jnp.bfloat16, jnp.float32
PROGRAMS: dict[str, Callable] = {}


def program(build: Callable) -> Callable:
    PROGRAMS[build.__name__] = build
    return build


def normal(seed, *shape, scale=1.0, dtype=bf16):
    return (scale * jax.random.normal(jax.random.key(seed), shape, f32)).astype(dtype)


def weight(seed, rows, columns, dtype=bf16):
    return normal(seed, rows, columns, scale=rows**-0.5, dtype=dtype)


def integers(seed, shape, low, high, dtype=jnp.int32):
    return jax.random.randint(jax.random.key(seed), shape, low, high).astype(dtype)


def beside(fn, **peers):
    fn.peers = peers
    return fn


def training(fn):
    """The result and the gradients, for a cotangent that is passed first."""

    def step(dy, *args):
        y, pullback = jax.vjp(fn, *args)
        return y, [g for g in pullback(dy) if g.dtype != jax.dtypes.float0]

    return step


def rms_norm(x, gain):
    h = x.astype(f32)
    return (h * jax.lax.rsqrt((h * h).mean(-1, keepdims=True) + 1e-6) * gain).astype(x.dtype)


# A product, and the work before and after it.


@program
def gelu_mlp(tiny=False):
    t, d, h = (136, 64, 256) if tiny else (16384, 768, 3072)

    def fn(x, w1, b1, w2, b2):
        return x + jax.nn.gelu(x @ w1 + b1) @ w2 + b2

    args = normal(0, t, d), weight(1, d, h), normal(2, h), weight(3, h, d), normal(4, d)
    return beside(fn, bare=lambda x, w1, b1, w2, b2: jax.lax.optimization_barrier(x @ w1) @ w2), args


@program
def gelu_mlp_train(tiny=False):
    fn, args = gelu_mlp(tiny)
    return beside(training(fn), bare=training(fn.peers["bare"])), (normal(9, *args[0].shape), *args)


@program
def swiglu_train(tiny=False):
    t, d, h = (136, 64, 192) if tiny else (8192, 2048, 5632)

    def fn(x, gain, gate, up, down):
        y = rms_norm(x, gain)
        return x + (jax.nn.silu(y @ gate) * (y @ up)) @ down

    def bare(dy, x, gain, gate, up, down):
        g, u, dh = jax.lax.optimization_barrier((x @ gate, x @ up, dy @ down.T))
        return g @ down, g.T @ dy, dh @ gate.T, u @ up.T, x.T @ dh, x.T @ u

    args = normal(9, t, d), normal(0, t, d), normal(1, d), weight(2, d, h), weight(3, d, h), weight(4, h, d)
    return beside(training(fn), bare=bare), args


@program
def qkv_norm_rope(tiny=False):
    b, s, d, heads, size = (2, 40, 64, 2, 64) if tiny else (4, 4096, 2048, 16, 128)

    def fn(x, w, gain, cos, sin):
        def rotate(h):
            low, high = jnp.split(rms_norm(h, gain).astype(f32), 2, -1)
            return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1).astype(h.dtype)

        q, k, v = jnp.split((x @ w).reshape(b, s, 3 * heads, size), 3, 2)
        return rotate(q), rotate(k), v

    angles = normal(3, s, 1, size // 2, dtype=f32)
    args = normal(0, b, s, d), weight(1, d, 3 * heads * size), normal(2, size), jnp.cos(angles), jnp.sin(angles)
    return beside(fn, bare=lambda x, w, *_: x @ w), args


@program
def linear_cross_entropy_train(tiny=False):
    t, d, vocab = (72, 64, 1000) if tiny else (16384, 1024, 128256)

    def loss(x, table, labels):
        logp = jax.nn.log_softmax((x @ table.T).astype(f32))
        return -jnp.take_along_axis(logp, labels[:, None], 1).mean()

    def bare(x, table, labels):
        z = jax.lax.optimization_barrier(x @ table.T)
        return z @ table, z.T @ x

    args = normal(0, t, d), normal(1, vocab, d, scale=d**-0.5), integers(2, (t,), 0, vocab)
    return beside(jax.value_and_grad(loss, (0, 1)), bare=bare), args


@program
def pointwise_conv_batch_norm(tiny=False):
    n, side, c_in, c_out = (2, 9, 64, 128) if tiny else (128, 56, 64, 256)

    def conv(x, w):
        return jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))

    def fn(x, scale, shift, w):
        y = conv(jax.nn.relu(x * scale + shift), w)
        return y, y.astype(f32).mean((0, 1, 2)), jnp.square(y.astype(f32)).mean((0, 1, 2))

    args = normal(0, n, side, side, c_in), normal(1, c_in), normal(2, c_in), weight(3, c_in, c_out)[None, None]
    return beside(fn, bare=lambda x, scale, shift, w: conv(x, w)), args


@program
def int8_decode_mlp(tiny=False):
    t, d, h = (3, 128, 256) if tiny else (16, 8192, 28672)

    def fn(x, gate, up, down, s_gate, s_up, s_down):
        dense = lambda x, w, s: x @ (w.astype(bf16) * s)
        return x + dense(jax.nn.silu(dense(x, gate, s_gate)) * dense(x, up, s_up), down, s_down)

    weights = [integers(i, shape, -127, 128, jnp.int8) for i, shape in enumerate([(d, h), (d, h), (h, d)])]
    scales = [normal(3 + i, w.shape[1], scale=w.shape[0] ** -0.5 / 73) for i, w in enumerate(weights)]
    return fn, (normal(9, t, d), *weights, *scales)


@program
def int4_grouped_decode(tiny=False):
    t, d, h, group = (1, 256, 128, 128) if tiny else (4, 8192, 57344, 128)

    def fn(x, packed, scales):
        nibbles = (packed[:, None, :] >> jnp.arange(0, 32, 4, dtype=jnp.int32)[:, None]) & 15
        w = (nibbles.reshape(-1, group, h) - 8).astype(bf16) * scales[:, None, :]
        return x @ w.reshape(d, h)

    packed = jax.random.bits(jax.random.key(1), (d // 8, h)).view(jnp.int32)
    return fn, (normal(0, t, d), packed, normal(2, d // group, h, scale=d**-0.5 / 4))


# Products that are reduced at once, so that their results need never be stored.


@program
def nearest_centroid(tiny=False):
    n, k, d = (300, 70, 16) if tiny else (262144, 4096, 64)

    def fn(x, centroids):
        distances = (x * x).sum(1)[:, None] - 2 * x @ centroids.T + (centroids * centroids).sum(1)
        return distances.argmin(1), distances.min(1)

    return fn, (normal(0, n, d, dtype=f32), normal(1, k, d, dtype=f32))


@program
def gaussian_kernel_matvec(tiny=False):
    n, d, columns = (200, 3, 2) if tiny else (32768, 3, 4)

    def fn(x, y, v):
        return jnp.exp(-((x[:, None] - y) ** 2).sum(-1)) @ v

    return fn, (normal(0, n, d, dtype=f32), normal(1, n, d, dtype=f32), normal(2, n, columns, dtype=f32))


# Attention.


def attend(q, k, v, adjust):
    """Softmax attention over [batch, position, head, feature]. Several query heads may share a key head."""
    b, s, heads, d = q.shape
    q = q.reshape(b, s, k.shape[2], -1, d)
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", q, k, preferred_element_type=f32) * d**-0.5
    weights = jax.nn.softmax(adjust(scores, jnp.arange(s)[:, None], jnp.arange(k.shape[1])))
    return jnp.einsum("bhgqk,bkhd->bqhgd", weights.astype(v.dtype), v).reshape(b, s, heads, d)


def qkv(b, s, heads, shared_heads, d):
    return normal(0, b, s, heads, d), normal(1, b, s, shared_heads, d), normal(2, b, s, shared_heads, d)


def train(build, tiny):
    fn, args = build(tiny)
    peers = {name: training(peer) for name, peer in getattr(fn, "peers", {}).items()}
    return beside(training(fn), **peers), (normal(9, *args[0].shape), *args)


cudnn = partial(jax.nn.dot_product_attention, implementation="cudnn")


@program
def causal_d64(tiny=False):
    fn = lambda q, k, v: jax.nn.dot_product_attention(q, k, v, is_causal=True)
    return beside(fn, cudnn=partial(cudnn, is_causal=True)), qkv(
        *(1, 200, 2, 2, 64) if tiny else (16, 1024, 12, 12, 64)
    )


@program
def causal_d64_train(tiny=False):
    return train(causal_d64, tiny)


@program
def grouped_d128(tiny=False):
    fn = lambda q, k, v: attend(q, k, v, lambda s, i, j: jnp.where(i >= j, s, -jnp.inf))
    return beside(fn, cudnn=partial(cudnn, is_causal=True)), qkv(
        *(1, 200, 4, 2, 128) if tiny else (1, 4096, 32, 8, 128)
    )


@program
def grouped_d128_train(tiny=False):
    return train(grouped_d128, tiny)


@program
def vit_197_train(tiny=False):
    fn = lambda q, k, v: attend(q, k, v, lambda s, i, j: s)
    args = qkv(*(1, 197, 2, 2, 64) if tiny else (256, 197, 12, 12, 64))
    return beside(training(fn), cudnn=training(cudnn)), (normal(9, *args[0].shape), *args)


@program
def capped_window_train(tiny=False):
    window = 64 if tiny else 1024

    def fn(q, k, v):
        return attend(q, k, v, lambda s, i, j: jnp.where((i >= j) & (i - j < window), 50 * jnp.tanh(s / 50), -1e30))

    args = qkv(*(1, 264, 2, 1, 128) if tiny else (1, 8192, 8, 4, 128))
    uncapped = partial(cudnn, is_causal=True, local_window_size=(window - 1, 0))  # JAX's cuDNN call has no cap.
    return beside(training(fn), cudnn=training(uncapped)), (normal(9, *args[0].shape), *args)


@program
def packed_documents_train(tiny=False):
    b, s, heads, documents = (1, 264, 2, 3) if tiny else (2, 4096, 16, 6)

    def fn(q, k, v, document):
        same = (document[:, :, None] == document[:, None, :])[:, None, None]
        return attend(q, k, v, lambda s, i, j: jnp.where(same & (i >= j), s, jnp.finfo(f32).min))

    def masked(q, k, v, document):
        return cudnn(q, k, v, mask=(document[:, :, None] == document[:, None, :])[:, None], is_causal=True)

    args = (*qkv(b, s, heads, heads, 64), jnp.sort(integers(3, (b, s), 0, documents)))
    return beside(training(fn), cudnn=training(masked)), (normal(9, *args[0].shape), *args)


@program
def learned_bias_train(tiny=False):
    b, s, heads = (2, 136, 2) if tiny else (32, 512, 16)
    fn = lambda q, k, v, bias: attend(q, k, v, lambda s, i, j: s + bias[:, :, None])
    args = (*qkv(b, s, heads, heads, 64), normal(3, 1, heads, s, s))
    return beside(training(fn), cudnn=training(cudnn)), (normal(9, *args[0].shape), *args)


@program
def decode_attention(tiny=False):
    b, s, heads, shared_heads = (2, 300, 4, 2) if tiny else (16, 16384, 32, 8)

    def fn(q, k, v, lengths):
        return attend(q, k, v, lambda s, i, j: jnp.where(j < lengths[:, None, None, None, None], s, -1e30))

    _, k, v = qkv(b, s, 1, shared_heads, 128)
    args = normal(0, b, 1, heads, 128), k, v, integers(3, (b,), s // 8, s + 1)
    return beside(fn, cudnn=lambda q, k, v, lengths: cudnn(q, k, v, key_value_seq_lengths=lengths)), args
