"""`jax.grad(ft.jit(f))` recomputes cheap values, but only where a checkpoint changes neither values nor effects."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.extend import core
from jax.interpreters import ad, mlir

import fusetrace as ft

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

X = np.arange(1, 7, dtype=np.float32)
DERIVATIVES = {
    "grad": lambda f: jax.grad(f)(X),
    "linearize": lambda f: jax.linearize(f, X)[1](X),
    "second": lambda f: jax.grad(lambda x: (jax.grad(f)(x) ** 2).sum())(X),
}


def assert_like_jax(use):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4), use(ft.jit), use(jax.jit))


def spectrum(x):
    return jnp.abs(jnp.fft.rfft(x)).sum()


@jax.custom_jvp
def complex_only_in_its_rule(x):
    return jnp.sin(x)


complex_only_in_its_rule.defjvps(lambda tangent, _, x: (jnp.fft.fft(x) * tangent).real)

COMPLEX = {
    "a transform": spectrum,
    "a product": lambda x: jnp.abs(jnp.outer(x, x + 1j) @ jnp.exp(1j * x)).sum(),
    "a sum": lambda x: jnp.abs(jnp.exp(1j * x).sum()),
    "in a loop": lambda x: lax.map(spectrum, jnp.stack([x, x * x])).sum(),
    "in a branch": lambda x: lax.cond(x[0] > 0, spectrum, jnp.sum, x),
    "in a rule": lambda x: (complex_only_in_its_rule(x) ** 2).sum(),
}


@pytest.mark.parametrize("derivative", DERIVATIVES.values(), ids=DERIVATIVES)
@pytest.mark.parametrize("fn", COMPLEX.values(), ids=COMPLEX)
def test_complex_residuals(fn, derivative):
    assert_like_jax(lambda jit: derivative(jit(fn)))


def test_a_float8_residual_keeps_its_largest_values():
    def fn(x):
        top = (x * 64).astype(jnp.float8_e4m3fn).reshape(2, 3).max(1).astype(jnp.float32)
        return (top * top).sum() / 1024

    np.testing.assert_array_equal(jax.grad(ft.jit(fn))(X), [0, 0, 24, 0, 0, 48])


def with_custom_jvp(slope):
    sine = jax.custom_jvp(jnp.sin)
    sine.defjvp(lambda primals, tangents: (sine(primals[0]), slope(primals[0]) * tangents[0]))
    return sine


def with_custom_vjp(slope):
    sine = jax.custom_vjp(jnp.sin)
    sine.defvjp(lambda x: (sine(x), slope(x)), lambda saved, cotangent: (saved * cotangent,))
    return sine


def as_primitive(slope):
    sine = core.Primitive("users_sine")
    sine.def_abstract_eval(lambda x: x)
    mlir.register_lowering(sine, mlir.lower_fun(jnp.sin, multiple_results=False))
    ad.defjvp(sine, lambda tangent, x: slope(x) * tangent)
    return sine.bind


@pytest.mark.parametrize("define", [with_custom_jvp, with_custom_vjp, as_primitive])
@pytest.mark.parametrize("effect", ["io", "debug"])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, lambda f: lambda x: lax.map(f, x)], ids=["bare", "jit", "loop"])
def test_an_effect_in_a_derivative_rule_runs_as_often_as_in_jax(define, effect, wrap):
    def use(jit):
        calls = []

        def slope(x):
            if effect == "io":
                return io_callback(lambda x: calls.append(x) or np.cos(x), x, x)
            jax.debug.callback(calls.append, x)
            return jnp.cos(x)

        sine = wrap(define(slope))
        gradient = jax.grad(jit(lambda x: (sine(x) ** 2).sum()))(X).block_until_ready()
        jax.effects_barrier()
        assert calls
        return gradient, len(calls)

    assert_like_jax(use)


def test_a_rule_without_effects_is_still_recomputed():
    pullback = jax.vjp(ft.jit(lambda x: jnp.tanh(jax.nn.relu(jnp.sin(x)))), X)[1]
    assert len(jax.tree.leaves(pullback)) == 1


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad, jax.hessian, lambda f: jax.grad(jax.checkpoint(f))])
def test_with_jaxs_checks_on(transform):
    def fn(x):
        return lax.scan(lambda total, row: (total + jnp.tanh(row * X).sum(), None), 0.0, jnp.outer(x, x))[0]

    with jax.enable_checks(True):
        assert_like_jax(lambda jit: transform(jit(fn))(X / 10))


def test_effects_in_a_second_derivative():
    cos, sin = jax.custom_jvp(jnp.cos), jax.custom_jvp(jnp.sin)
    sin.defjvp(lambda primals, tangents: (sin(*primals), cos(*primals) * tangents[0]))
    cos.defjvp(lambda primals, tangents: (cos(*primals), -io_callback(np.sin, primals[0], *primals) * tangents[0]))
    np.testing.assert_allclose(jax.grad(jax.grad(ft.jit(lambda x: sin(x) ** 2)))(1.0), 2 * np.cos(2), rtol=1e-5)


def test_the_weights_of_attention_are_not_saved():
    """From JAX 0.12 on, `softmax` has a rule of its own, which asks for its result."""
    x = jax.ShapeDtypeStruct((512, 64), jnp.bfloat16)
    _, pullback = jax.eval_shape(lambda x: jax.vjp(ft.jit(lambda x: jax.nn.softmax(x @ x.T) @ x), x), x)
    assert max(each.size for each in jax.tree.leaves(pullback)) < 512 * 512
