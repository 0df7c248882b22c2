"""The functions whose winners are in `tuning_v1_arithmetic.json`, which commit 2a31119 wrote."""

import jax
import jax.numpy as jnp

F32, BF16 = (jax.ShapeDtypeStruct((2048, 1024), dtype) for dtype in (jnp.float32, jnp.bfloat16))
ODD = jax.ShapeDtypeStruct((2048, 197), jnp.float32)
WEIGHT = jax.ShapeDtypeStruct((1024,), jnp.float32)


def in_float32(fn):
    return lambda x, *rest: fn(x.astype(jnp.float32), *rest).astype(x.dtype)


def rms_norm(x, weight):
    return x * jax.lax.rsqrt((x * x).mean(1, keepdims=True) + 1e-6) * weight


def layer_norm(x, weight, bias):
    return (x - x.mean(1, keepdims=True)) / jnp.sqrt(x.var(1, keepdims=True) + 1e-5) * weight + bias


def causal_softmax(x):
    return jax.nn.softmax(jnp.where(jnp.arange(1024) <= jnp.arange(2048)[:, None], x * 0.125, -1e9))


PROGRAMS = {
    "scale and shift": (lambda x: x * 2 + 1, F32),
    "difference of products": (lambda x, y: x * y - y * 3, F32, F32),
    "transpose": (lambda x: x.T * 2 + 1, F32),
    "sum of squares": (lambda x: (x * x).sum(1), F32),
    "mean": (lambda x: x.mean(1), F32),
    "gelu": (jax.nn.gelu, F32),
    "bfloat16 gelu": (in_float32(jax.nn.gelu), BF16),
    "bfloat16 silu": (in_float32(jax.nn.silu), BF16),
    "softmax": (jax.nn.softmax, F32),
    "odd softmax": (jax.nn.softmax, ODD),
    "bfloat16 softmax": (in_float32(jax.nn.softmax), BF16),
    "narrow softmax": (jax.nn.softmax, BF16),
    "causal softmax": (causal_softmax, F32),
    "log softmax": (jax.nn.log_softmax, F32),
    "rms norm": (rms_norm, F32, WEIGHT),
    "bfloat16 rms norm": (in_float32(rms_norm), BF16, WEIGHT),
    "layer norm": (layer_norm, F32, WEIGHT, WEIGHT),
    "bfloat16 layer norm": (in_float32(layer_norm), BF16, WEIGHT, WEIGHT),
}
