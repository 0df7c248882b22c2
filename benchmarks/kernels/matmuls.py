"""Matrix products over many shapes, named like matmul/bf16/nn/4096x4096x4096, which is M x N x K.

"nt" means that the right operand is stored transposed. The families other than "matmul" have work to fuse.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

bf16, f32 = jnp.bfloat16, jnp.float32
_DTYPES = {"bf16": bf16, "f16": jnp.float16, "f32": f32, "fp8": jnp.float8_e4m3fn, "i8": jnp.int8}
_RESULTS = {"fp8": bf16, "i8": jnp.int32}

Case = tuple[Callable[..., Any], list[jax.ShapeDtypeStruct]]


def _spec(*shape: int, dtype: Any = bf16) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def plain(dtype: str, order: str, m: int, n: int, k: int) -> Case:
    left, right = ("mk", "km")[order[0] == "t"], ("kn", "nk")[order[1] == "t"]
    extents = {"m": m, "n": n, "k": k}
    specs = [_spec(*map(extents.get, axes), dtype=_DTYPES[dtype]) for axes in (left, right)]
    return lambda x, y: jnp.einsum(f"{left},{right}->mn", x, y, preferred_element_type=_RESULTS.get(dtype)), specs


def bias_gelu(m: int, n: int, k: int) -> Case:
    return lambda x, w, b: jax.nn.gelu(x @ w + b), [_spec(m, k), _spec(k, n), _spec(n)]


def residual(m: int, n: int, k: int) -> Case:
    return lambda x, w, b, r: r + (x @ w + b), [_spec(m, k), _spec(k, n), _spec(n), _spec(m, n)]


def gelu_gradient(m: int, n: int, k: int) -> Case:
    def fn(dy: jax.Array, w: jax.Array, h: jax.Array) -> tuple[jax.Array, jax.Array]:
        (dh,) = jax.vjp(jax.nn.gelu, h)[1](dy @ w.T)
        return dh, dh.sum(0)

    return fn, [_spec(m, k), _spec(n, k), _spec(m, n)]


def gate(m: int, n: int, k: int) -> Case:
    return lambda x, u, v: jax.nn.silu(x @ u) * (x @ v), [_spec(m, k), _spec(k, n), _spec(k, n)]


def statistics(m: int, n: int, k: int) -> Case:
    def fn(x: jax.Array, scale: jax.Array, w: jax.Array) -> tuple[jax.Array, ...]:
        y = jax.nn.relu(x * scale) @ w
        return y, y.astype(f32).sum(0), jnp.square(y.astype(f32)).sum(0)

    return fn, [_spec(m, k), _spec(k), _spec(k, n)]


def row_minimum(m: int, n: int, k: int) -> Case:
    return lambda x, c, b: ((d := x @ c.T + b).min(1), d.argmin(1)), [
        _spec(*each, dtype=f32) for each in ((m, k), (n, k), (n,))
    ]


def log_sum_exp(m: int, n: int, k: int) -> Case:
    return lambda x, w: ((z := x @ w.T), jax.nn.logsumexp(z.astype(f32), 1)), [_spec(m, k), _spec(n, k)]


def rotated_heads(m: int, n: int, k: int) -> Case:
    def fn(x: jax.Array, w: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
        heads = (x @ w).reshape(m, -1, 128).astype(f32)
        low, high = jnp.split(heads * jax.lax.rsqrt(jnp.square(heads).mean(-1, keepdims=True)), 2, -1)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1).astype(bf16)

    return fn, [_spec(m, k), _spec(k, n), _spec(m, 1, 64, dtype=f32), _spec(m, 1, 64, dtype=f32)]


def int8_weights(m: int, n: int, k: int) -> Case:
    return lambda x, w, s: x @ (w.astype(bf16) * s), [_spec(m, k), _spec(k, n, dtype=jnp.int8), _spec(n)]


def int4_weights(m: int, n: int, k: int) -> Case:
    def fn(x: jax.Array, packed: jax.Array, scales: jax.Array) -> jax.Array:
        nibbles = (packed[:, None] >> jnp.arange(0, 32, 4)[:, None]) & 15
        return x @ ((nibbles.reshape(-1, 128, n) - 8).astype(bf16) * scales[:, None]).reshape(k, n)

    return fn, [_spec(m, k), _spec(k // 8, n, dtype=jnp.int32), _spec(k // 128, n)]


_ROWS = (1, 2, 4, 8, 16, 33, 64, 128, 255, 512, 1000, 2048, 4096, 8191, 16384)
_LARGE = (8192, 8192, 8192), (16384, 768, 3072), (16384, 768, 768), (401408, 256, 64)
_ODD = (3000, 4104, 328), (4097, 4099, 4095), (2048, 50257, 768), (1000, 1000, 1000)
_LONG_SUMS = (768, 768, 16384), (768, 3072, 16384), (2048, 5632, 8192), (64, 256, 401408)
_PLAIN = [
    *(("bf16", "nn", rows, 4096, 4096) for rows in _ROWS),
    *(("bf16", "nn", rows, 3072, 768) for rows in (1, 16, 197, 1024, 4096, 16384)),
    *(("bf16", order, 4096, 4096, 4096) for order in ("nt", "tn", "tt")),
    *(("bf16", "nn", *shape) for shape in (*_LARGE, *_ODD)),
    *(("bf16", "tn", *shape) for shape in _LONG_SUMS),
    ("f16", "nn", 4096, 4096, 4096),
    *((dtype, order, 4096, 4096, 4096) for dtype in ("f32", "fp8", "i8") for order in ("nt", "nn")),
]  # fmt: skip
_FUSED = {
    bias_gelu: [(16384, 3072, 768), (2048, 2048, 512), (65536, 512, 128)],
    residual: [(16384, 768, 3072), (16384, 768, 768), (100352, 512, 128)],
    gelu_gradient: [(16384, 3072, 768)],
    gate: [(8192, 5632, 2048), (32, 14336, 4096)],
    statistics: [(401408, 256, 64), (100352, 128, 512)],
    row_minimum: [(262144, 4096, 64)],
    log_sum_exp: [(8192, 32768, 1024)],
    rotated_heads: [(16384, 2048, 2048)],
    int8_weights: [(16, 28672, 8192), (16, 8192, 28672), (256, 8192, 8192)],
    int4_weights: [(4, 57344, 8192), (32, 14336, 4096)],
}

MATMULS: dict[str, Callable[[], Case]] = {
    f"matmul/{dtype}/{order}/{m}x{n}x{k}": functools.partial(plain, dtype, order, m, n, k)
    for dtype, order, m, n, k in _PLAIN
} | {
    f"{family.__name__}/{m}x{n}x{k}": functools.partial(family, m, n, k)
    for family, shapes in _FUSED.items()
    for m, n, k in shapes
}
