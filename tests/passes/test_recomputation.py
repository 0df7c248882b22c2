"""A value that is computed again has the bits that it had, whatever else uses it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusetrace as ft

SCALE = 96**-0.5

# Each gives its intermediate values, and last its result.
EXPRESSIONS = {
    "multiply and add": lambda x, y: (p := x * y, p + x),
    "scale and shift": lambda x, y: (s := x * SCALE, s - y[:, :1]),
    "softmax": lambda x, y: (g := x - y[:, :1], e := jnp.exp(g), p := e / y[:, 1:2], p.astype(jnp.bfloat16)),
    "gelu": lambda x, y: (t := jnp.tanh(x * 0.8), h := x * (1 + t), h.astype(jnp.float16)),
    "gate": lambda x, y: (g := jax.nn.sigmoid(x), q := g / y, q.astype(jnp.bfloat16)),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_other_uses_change_no_bit(name, rng):
    expression = EXPRESSIONS[name]
    x, y = 3 * rng.standard_normal((2, 128, 1024), np.float32)
    alone = ft.jit(lambda x, y: expression(x, y)[-1])(x, y)
    *_, beside_all = ft.jit(expression)(x, y)
    beside_a_maximum, _ = ft.jit(lambda x, y: ((values := expression(x, y))[-1], values[-2].max(1)))(x, y)
    assert np.asarray(alone).tobytes() == np.asarray(beside_all).tobytes() == np.asarray(beside_a_maximum).tobytes()


def attention_that_saves_its_maximum(shift):
    def scores(q, k, bias):
        return (q @ k.T + bias) * SCALE

    def forward(q, k, v, bias):
        top = scores(q, k, bias).max(-1, keepdims=True)
        weights = jnp.exp(shift(scores(q, k, bias), top))
        total = weights.sum(-1, keepdims=True)
        return (weights / total) @ v, (q, k, v, bias, top, total)

    def backward(saved, dy):
        q, k, v, bias, top, total = saved
        p, dp = jnp.exp(shift(scores(q, k, bias), top)) / total, dy @ v.T
        ds = p * (dp - (dp * p).sum(-1, keepdims=True)) * SCALE
        return ds @ k, ds.T @ q, p.T @ dy, jnp.zeros_like(bias)

    attention = jax.custom_vjp(lambda *args: forward(*args)[0])
    attention.defvjp(forward, backward)
    return lambda *args: (attention(*args) ** 2).sum()


def in_a_loop(loss):
    return lambda q, *rest: lax.scan(lambda _, q: (None, loss(q, *rest)), None, jnp.stack([q, -q]))[1].sum()


@pytest.mark.parametrize("shift", [lambda s, top: s - top, lambda s, top: -top + s], ids=["minus", "plus"])
@pytest.mark.parametrize(
    "gradient",
    [lambda f: ft.jit(jax.grad(f)), lambda f: jax.grad(ft.jit(f))],
    ids=["inside", "outside"],
)
@pytest.mark.parametrize("wrap", [lambda f: f, in_a_loop], ids=["plain", "loop"])
def test_scores_recomputed_against_a_saved_maximum(shift, gradient, wrap, rng):
    """The first row is wholly masked, so its scores are near -1e8, where one ulp is 8."""
    loss = wrap(attention_that_saves_its_maximum(shift))
    args = *rng.standard_normal((3, 16, 96), np.float32), np.where(np.tri(16, k=-1), 0, -1e9).astype(np.float32)
    with jax.default_matmul_precision("highest"):
        with jax.disable_jit():
            expected = jax.grad(loss)(*map(jnp.asarray, args))
        np.testing.assert_allclose(gradient(loss)(*args), expected, atol=1e-3)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jnp.exp(jax.checkpoint(jax.nn.log_softmax)(x)).max(-1).sum(),
        lambda x: jnp.exp(x - x.mean(-1, keepdims=True) @ jnp.ones((1, 16))).max(-1).sum(),
        lambda x: in_a_loop(lambda t, logs: (jnp.exp(logs) * t).max(-1).sum())(1.0, jax.nn.log_softmax(x)),
    ],
    ids=["checkpoint", "product", "loop"],
)
def test_the_gradient_of_a_maximum_finds_its_element(fn, rng):
    x = 2 * rng.standard_normal((32, 16), np.float32)
    np.testing.assert_allclose(jax.grad(ft.jit(fn))(x), jax.grad(fn)(x), rtol=1e-3, atol=1e-4)


def test_a_large_array_made_from_two_small_ones_is_not_stored():
    def fn(steps, rates):
        decay = jnp.exp(jax.nn.softplus(steps)[:, None] * jnp.exp(rates))
        return decay[:-2] * decay[1:-1] * decay[2:]

    low = ft.jit(fn).lower(*(jax.ShapeDtypeStruct((size,), jnp.float32) for size in (8192, 4096)), target="sm_90")
    assert sum(kernel.bytes_written for kernel in low.kernels) < 1.1 * 4 * 8192 * 4096


@pytest.mark.parametrize("bytes_per_us", [3.04e6, 4.37e6], ids=["H100", "H200"])
def test_an_exponential_of_two_small_arrays_is_not_stored(bytes_per_us):
    def selective_scan(steps, rates, drive):
        pairs = jnp.exp(steps[..., None] * rates), drive[..., None] * rates
        return lax.associative_scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), pairs)[1].sum(-1)

    steps, rates = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((64, 2**16), (2**16, 16)))
    low = ft.jit(selective_scan).lower(steps, rates, steps, target=ft.Target(bytes_per_us=bytes_per_us))
    program = low.stages["segment"]
    assert max(program.graph[each].size for segment in program.segments() for each in segment.outputs) < 64 * rates.size


@pytest.mark.parametrize(("dtype", "computed"), [(jnp.float32, 2), (jnp.bfloat16, 1)])
def test_a_narrow_value_is_stored_sooner_than_a_wide_one(dtype, computed):
    def normalised(x):
        y = lax.erfc(x)
        return y * y.sum((0, 1), dtype=jnp.float32).astype(dtype)

    low = ft.jit(normalised).lower(jax.ShapeDtypeStruct((1024, 512, 128), dtype), target="sm_90")
    assert sum("erfc" in kernel.name for kernel in low.kernels) == computed
