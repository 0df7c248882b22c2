"""The benchmark workloads: plain JAX, written as a user would write it.

`WORKLOADS[name]()` gives `(fn, specs)`.
The families follow nvFuser's benchmark suite. Sizes are those of real models.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct as Spec

f16, bf16, f32, i32, u32 = jnp.float16, jnp.bfloat16, jnp.float32, jnp.int32, jnp.uint32
WORKLOADS: dict[str, Callable] = {}


def workload(build: Callable) -> Callable:
    WORKLOADS[build.__name__] = build
    return build


def floor_bytes(fn, specs) -> int:
    """Every input read once and every output written once."""
    leaves = jax.tree.leaves((specs, jax.eval_shape(fn, *specs)))
    return sum(s.size * jax.dtypes.itemsize_bits(s.dtype) for s in leaves) // 8


def backward(fn):
    """The gradients of `fn` for a cotangent that is passed first."""
    return lambda dy, *args: jax.vjp(fn, *args)[1](dy)


def normalize(x, axes):
    x = x.astype(f32)
    return (x - x.mean(axes, keepdims=True)) * jax.lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)


def layer_norm(x, w, b):
    return (normalize(x, -1) * w + b).astype(x.dtype)


def rms_norm(x, w):
    h = x.astype(f32)
    return (h * jax.lax.rsqrt((h * h).mean(-1, keepdims=True) + 1e-6) * w).astype(x.dtype)


def batch_norm_relu(x, w, b):
    return jax.nn.relu(normalize(x, (0, 1, 2)) * w + b).astype(x.dtype)


def softmax(x):
    return jax.nn.softmax(x.astype(f32)).astype(x.dtype)


def bias_gelu(x, b):
    return jax.nn.gelu(x.astype(f32) + b).astype(x.dtype)


def cross_entropy(logits, labels):
    logp = jax.nn.log_softmax(logits.astype(f32))
    return -jnp.take_along_axis(logp, labels[:, None], axis=1).mean()


# The three founding cases.


@workload
def block_quantize_fp4():
    def fn(x):
        blocks = x.reshape(x.shape[0], -1, 16)
        scale = jnp.abs(blocks).max(2)
        scaled = (blocks / scale[..., None]).reshape(x.shape)
        return scaled.astype(jnp.float4_e2m1fn), scale.astype(jnp.float4_e2m1fn)

    return fn, (Spec((1024, 16384), f32),)


@workload
def expand_and_squeeze():
    def fn(x, v, mean):
        return x - jnp.broadcast_to(mean, x.shape), mean.sum(3).sum(2).sum(0) + v

    return fn, (Spec((32, 32, 112, 112), f32), Spec((32,), f32), Spec((1, 32, 1, 1), f32))


@workload
def transposed_broadcast_add():
    def fn(a, b):
        return a.swapaxes(-1, -2) + b.swapaxes(-1, -2)

    return fn, (Spec((4, 32, 16, 112, 112), f16), Spec((32, 1, 112, 1), f16))


# Pointwise and data movement.


@workload
def bias_gelu_fwd():
    return bias_gelu, (Spec((16384, 8192), bf16), Spec((8192,), bf16))


@workload
def swiglu_bwd():
    def swiglu(x):
        gate, up = jnp.split(x.astype(f32), 2, axis=-1)
        return (jax.nn.silu(gate) * up).astype(x.dtype)

    return backward(swiglu), (Spec((8192, 14336), bf16), Spec((8192, 28672), bf16))


@workload
def rope_qkv():
    def fn(qkv, cos, sin):
        q, k, v = jnp.split(qkv.transpose(0, 2, 1, 3), (32, 40), axis=1)

        def rotate(x):
            lo, hi = jnp.split(x, 2, axis=-1)
            return (x * cos + jnp.concatenate([-hi, lo], -1) * sin).astype(x.dtype)

        return rotate(q), rotate(k), v

    return fn, (Spec((2, 8192, 48, 128), bf16), Spec((8192, 128), f32), Spec((8192, 128), f32))


@workload
def nchw_to_nhwc_add():
    def fn(x, y):
        return jax.nn.relu(x.transpose(0, 2, 3, 1) + y)

    return fn, (Spec((128, 256, 56, 56), bf16), Spec((128, 56, 56, 256), bf16))


@workload
def stencil_3d():
    def fn(u):
        p = jnp.pad(u, 1)
        around = p[2:, 1:-1, 1:-1] + p[:-2, 1:-1, 1:-1] + p[1:-1, 2:, 1:-1]
        around += p[1:-1, :-2, 1:-1] + p[1:-1, 1:-1, 2:] + p[1:-1, 1:-1, :-2]
        return u + 0.1 * (around - 6 * u)

    return fn, (Spec((384, 384, 384), f32),)


@workload
def clipped_adamw():
    def fn(params, grads, ms, vs):
        clip = jnp.minimum(1.0, jax.lax.rsqrt(sum((g * g).sum() for g in grads)))
        out = []
        for p, g, m, v in zip(params, grads, ms, vs, strict=True):
            m, v = 0.9 * m + 0.1 * g * clip, 0.99 * jnp.abs(v) + 0.01 * (g * clip) ** 2
            out.append((p - 1e-3 * (m / (jnp.sqrt(v) + 1e-8) + 0.1 * p), m, v))
        return out

    layer = [(768, 2304), (2304,), (768, 768), (768,), (768, 3072), (3072,), (3072, 768), (768,)]
    return fn, ([Spec(shape, f32) for shape in layer * 6],) * 4


# Reductions.


@workload
def row_sum():
    return (lambda x: x.sum(1, dtype=f32)), (Spec((16384, 8192), bf16),)


@workload
def column_sum():
    return (lambda x: x.sum(0, dtype=f32)), (Spec((65536, 2048), bf16),)


@workload
def full_mean_var():
    return (lambda x: (x.mean(), x.var())), (Spec((8192, 8192), f32),)


@workload
def vocab_argmax():
    return (lambda x: x.argmax(1)), (Spec((512, 151936), bf16),)


@workload
def bias_gelu_bwd():
    x = Spec((16384, 8192), bf16)
    return backward(bias_gelu), (x, x, Spec((8192,), bf16))


@workload
def row_cumsum():
    return (lambda x: x.cumsum(1)), (Spec((8192, 8192), f32),)


# Normalisations.


@workload
def softmax_4k():
    return softmax, (Spec((32768, 4096), bf16),)


@workload
def softmax_128k():
    return softmax, (Spec((1024, 131072), bf16),)


@workload
def softmax_197():
    return softmax, (Spec((256, 12, 197, 197), bf16),)


@workload
def causal_softmax_bwd():
    def probs(s):
        return softmax(jnp.where(jnp.tri(s.shape[-1], dtype=bool), s * 0.125, -jnp.inf))

    s = Spec((8, 12, 1024, 1024), bf16)
    return backward(probs), (s, s)


@workload
def layer_norm_fwd():
    return layer_norm, (Spec((32768, 4096), bf16), Spec((4096,), bf16), Spec((4096,), bf16))


@workload
def layer_norm_bwd():
    x, w = Spec((32768, 4096), bf16), Spec((4096,), bf16)
    return backward(layer_norm), (x, x, w, w)


@workload
def add_rms_norm_fwd():
    x = Spec((16384, 8192), bf16)
    return (lambda x, r, w: (rms_norm(x + r, w), x + r)), (x, x, Spec((8192,), bf16))


@workload
def rms_norm_bwd():
    x = Spec((16384, 8192), bf16)
    return backward(rms_norm), (x, x, Spec((8192,), bf16))


@workload
def rms_norm_quantize_fp8():
    def fn(x, w):
        blocks = rms_norm(x.astype(f32), w).reshape(x.shape[0], -1, 128)
        scale = jnp.abs(blocks).max(2) / 448
        return (blocks / scale[..., None]).reshape(x.shape).astype(jnp.float8_e4m3fn), scale

    return fn, (Spec((16384, 7168), bf16), Spec((7168,), bf16))


@workload
def dropout_add_layer_norm():
    def fn(x, r, w, b, key):
        keep = jax.random.bernoulli(jax.random.wrap_key_data(key), 0.9, x.shape)
        h = r + jnp.where(keep, x / 0.9, 0)
        return layer_norm(h, w, b), h

    x, w = Spec((32768, 2048), bf16), Spec((2048,), bf16)
    return fn, (x, x, w, w, Spec((2,), u32))


@workload
def embed_layer_norm():
    def fn(table, ids, pos, w, b):
        return layer_norm(table[ids] + pos, w, b)

    w = Spec((2048,), bf16)
    return fn, (Spec((32000, 2048), bf16), Spec((32, 2048), i32), Spec((2048, 2048), bf16), w, w)


@workload
def cross_entropy_50k():
    return jax.value_and_grad(cross_entropy), (Spec((4096, 50257), bf16), Spec((4096,), i32))


@workload
def cross_entropy_128k():
    return jax.value_and_grad(cross_entropy), (Spec((2048, 128256), bf16), Spec((2048,), i32))


@workload
def batch_norm_fwd():
    return batch_norm_relu, (Spec((256, 28, 28, 512), bf16), Spec((512,), f32), Spec((512,), f32))


@workload
def batch_norm_bwd():
    x, w = Spec((128, 14, 14, 256), bf16), Spec((256,), f32)
    return backward(batch_norm_relu), (x, x, w, w)


@workload
def group_norm_silu():
    def fn(x, w, b):
        groups = normalize(x.reshape(*x.shape[:3], 32, -1), (1, 2, 4))
        return jax.nn.silu(groups.reshape(x.shape) * w + b).astype(x.dtype)

    return fn, (Spec((64, 32, 32, 1280), bf16), Spec((1280,), f32), Spec((1280,), f32))
