"""More cases for fusetrace, each shaped like a fault reported against another fusion compiler.

A case takes a ``numpy.random.Generator`` and returns ``(fn, args)``. ``fusetrace.jit(fn)(*args)``
must match ``jax.jit(fn)(*args)`` on CPU: integers and booleans exactly, float32 to rtol 1e-4,
bfloat16 and float16 to rtol 2e-2, with NaN equal to NaN. The layout of the arguments is part of
the case, so pass them as they are. ``.source`` links to the report.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

CASES: dict[str, Callable] = {}


def case(source):
    def register(build):
        build.source = source
        return CASES.setdefault(build.__name__, build)

    return register


def positive(rng, shape, dtype=np.float32):
    """Values in [0.5, 1.5): sums of them never cancel."""
    return rng.uniform(0.5, 1.5, shape).astype(dtype)


@case("https://github.com/openxla/xla/issues/46897")
def row_bias_on_square_matmul(rng):
    """A square product's bias fits either axis, so only its broadcast says which one is meant."""
    a, b = positive(rng, (48, 37)), positive(rng, (37, 48))
    bias = 40 * positive(rng, (48,))
    stack = positive(rng, (48, 48, 37))

    def fn(a, b, bias, stack):
        per_row = a @ b + bias[:, None]
        turned = jax.nn.relu((a @ b).T + bias) * bias[:, None]
        per_batch = stack @ b + bias[:, None, None]
        return per_row, turned, per_batch

    return fn, (a, b, bias, stack)


@case("https://github.com/triton-lang/triton/issues/2630")
def half_matmul_with_long_odd_contraction(rng):
    """Parts of a long contraction are added in float32, and the epilogue runs once, on the total."""
    a, b = positive(rng, (5, 16411), np.float16), positive(rng, (7, 16411), np.float16)
    a[:, -27:] *= 60  # The tail that no tile divides is a tenth of the sum.
    bias = 3000 * positive(rng, (7,))

    def fn(a, b, bias):
        wide = jnp.matmul(a, b.T, preferred_element_type=jnp.float32)
        by_hand = (a[:, None, :].astype(jnp.float32) * b).sum(-1)
        return a @ b.T, jnp.sqrt(wide + bias), jnp.sqrt(by_hand + bias)

    return fn, (a, b, bias)


@case("https://github.com/pytorch/pytorch/issues/159469")
def grouped_attention_with_fully_masked_rows(rng):
    """Padding masks whole rows of grouped-query attention, whose NaNs must reach neither pass's results."""
    q = rng.standard_normal((2, 6, 69, 16)).astype(ml_dtypes.bfloat16)
    k = rng.standard_normal((2, 2, 69, 16)).astype(ml_dtypes.bfloat16)
    v = positive(rng, (2, 2, 69, 16), ml_dtypes.bfloat16)
    first_token = np.array([0, 35], np.int32)

    def fn(q, k, v, first_token):
        position = jnp.arange(69)
        visible = (position[:, None] >= position) & (position >= first_token[:, None, None, None])

        def attend(q, k, v):
            k, v = jnp.repeat(k, 3, axis=1), jnp.repeat(v, 3, axis=1)
            scores = jnp.einsum("bhqd,bhkd->bhqk", q, k, preferred_element_type=jnp.float32) / 4
            weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
            weights = jnp.where(visible.any(-1, keepdims=True), weights, 0)
            return weights.astype(v.dtype) @ v

        out, pull_back = jax.vjp(attend, q, k, v)
        dq, dk, dv = pull_back(jnp.ones_like(out))
        return out, dv, dq + 8, dk + 16  # These two cancel, so they are moved away from zero.

    return fn, (q, k, v, first_token)


@case("https://github.com/pytorch/pytorch/issues/97562")
def rotary_embedding_by_complex_product(rng):
    """Neighbouring features become complex numbers, are rotated, and become features again."""
    x = positive(rng, (2, 19, 3, 24), ml_dtypes.bfloat16)
    angle = rng.uniform(0, 0.25, (19, 1, 12)).astype(np.float32)

    def fn(x, angle):
        pairs = x.astype(jnp.float32).reshape(2, 19, 3, 12, 2)
        rotated = lax.complex(pairs[..., 0], pairs[..., 1]) * jnp.exp(1j * angle)
        return jnp.stack([rotated.real, rotated.imag], axis=-1).reshape(x.shape).astype(x.dtype)

    return fn, (x, angle)


@case("https://github.com/openxla/xla/issues/49176")
def update_by_shifted_slice_of_itself(rng):
    """An array is overwritten with a shifted part of itself, once and then in a loop's branches."""
    x = rng.integers(0, 1000, (301, 40), dtype=np.int32)
    steps = np.array(5, np.int32)

    def down(a):
        return lax.dynamic_update_slice(a, a[:-1], (1, 0))

    def left(a):
        return a.at[:, :-3].set(a[:, 3:] + 1)

    def fn(x, steps):
        looped = lax.fori_loop(0, steps, lambda i, a: lax.cond(i % 2 == 0, down, left, a), x)
        return down(x + 1), looped

    return fn, (x, steps)


@case("https://github.com/pytorch/pytorch/issues/186799")
def gradient_of_recomputed_extremum(rng):
    """The backward pass finds a minimum by equality, so a value computed twice must have the same bits."""
    y, x = positive(rng, (37, 131)), positive(rng, (37, 131))
    features = positive(rng, (3, 50, 8), np.float16)
    weight = positive(rng, (8, 8), np.float16)

    def least_angle(y, x):
        return jnp.arctan2(y, x).min(axis=1).sum()

    def pooled(features, weight):
        hidden = features + features @ weight
        return hidden.max(axis=1).astype(jnp.float32).sum()

    def fn(y, x, features, weight):
        angle_grads = jax.grad(jax.checkpoint(least_angle), argnums=(0, 1))(y, x)
        # Halves tie, and rounding may move a tie, but each maximum hands out a gradient of 1 in all.
        shares = jax.grad(jax.checkpoint(pooled))(features, weight).astype(jnp.float32).sum(axis=1)
        return *angle_grads, shares.astype(jnp.float16)

    return fn, (y, x, features, weight)


@case("https://github.com/openxla/xla/issues/48119")
def top_k_with_nans_of_both_signs(rng):
    """A NaN with its sign bit set ranks last and any other NaN first, also after a mask and a cast."""
    x = rng.permuted(np.tile(np.arange(1100, dtype=np.float32) % 250, (4, 1)), axis=1)
    x[0, 63::64] = np.copysign(np.nan, -1)
    x[1, [5, 700, 1099]] = np.nan, np.inf, np.copysign(np.nan, -1)
    x[2] = np.where(x[2] < 3, 0.0, -0.0)
    x[3, 9:] = -np.inf
    allowed = np.arange(1100) % 11 != 1

    def fn(x, halves, allowed):
        plain = lax.top_k(jnp.where(allowed, x, -jnp.inf), 12)
        widened = lax.top_k(jnp.where(allowed, halves.astype(jnp.float32), -jnp.inf), 12)
        return *plain, *widened

    return fn, (x, x.astype(ml_dtypes.bfloat16), allowed)
