"""JAX's transformations compose with `fusetrace.jit`, inside and outside, and the result still runs our kernels."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import checkify

import fusetrace as ft
from fusetrace.testing import check

jit = functools.partial(ft.jit, fallback="error")
X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(4, 6)
W = np.cos(np.arange(36, dtype=np.float32)).reshape(6, 6)


def wave(x):
    return jnp.sin(x) * x


def total(f):
    return lambda x: f(x).sum()


@jax.custom_jvp
def with_jvp(x):
    return jnp.sin(x)


with_jvp.defjvp(lambda primals, tangents: (with_jvp(*primals), 3 * jnp.cos(*primals) * tangents[0]))


def with_vjp(f):
    """`f`, with a gradient that is not the true one, and that uses `f`."""
    g = jax.custom_vjp(f)
    g.defvjp(lambda x: (f(x), x), lambda x, cotangent: (f(x + cotangent),))
    return g


def scanned(f):
    return lambda x: lax.scan(lambda carry, row: (f(carry + row), carry), x[0], x)[1]


def looped(f):
    return lambda x: lax.while_loop(lambda state: state[0] < 3, lambda state: (state[0] + 1, f(state[1])), (0, x))[1]


def branched(f):
    return lambda x: lax.cond(x[0, 0] < 0, f, lambda x: x, x)


def gradient(f):
    return jax.grad(total(f))


def tangent(f):
    return lambda x: jax.jvp(f, (x,), (x,))[1]


TRANSFORMATIONS = {
    "jit": jax.jit,
    "fusetrace.jit": lambda f: jit(f) if isinstance(f, type(jit(wave))) else jax.jit(f),
    "grad": gradient,
    "third derivative": lambda f: gradient(gradient(gradient(f))),
    "jvp": tangent,
    "jvp of grad": lambda f: tangent(gradient(f)),
    "vjp": lambda f: lambda x: jax.vjp(f, x)[1](x)[0],
    "linearize": lambda f: lambda x: jax.linearize(f, x)[1](x),
    "vmap": lambda f: jax.vmap(f, 1, 1),
    "vmap of grad": lambda f: jax.vmap(gradient(f)),
    "grad of checkpoint": lambda f: gradient(jax.checkpoint(f)),
    "grad of custom_jvp": lambda f: gradient(lambda x: f(x) + jit(with_jvp)(x)),
    "grad of custom_vjp": lambda f: gradient(with_vjp(f)),
    "grad of scan": lambda f: gradient(scanned(f)),
    "jvp of while": lambda f: tangent(looped(f)),
    "grad of cond": lambda f: gradient(branched(f)),
}


def assert_ours_and_right(ours, theirs, *args):
    """Only the functions under test use sines and cosines, so XLA must be left with none."""
    lowered = jax.jit(ours).lower(*args)
    assert not re.findall(r"stablehlo\.(?:co)?sine", lowered.as_text())
    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)
    jax.tree.map(close, lowered.compile()(*args), jax.jit(theirs)(*args))


@pytest.mark.parametrize("transform", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS)
def test_outside(transform):
    assert_ours_and_right(transform(jit(wave)), transform(wave), X)


@pytest.mark.parametrize("transform", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS)
def test_inside(transform):
    assert_ours_and_right(jit(transform(wave)), transform(wave), X)


@pytest.mark.parametrize("wrap", [scanned, branched, with_vjp, jax.checkpoint])
def test_grad_outside_and_another_inside(wrap):
    assert_ours_and_right(gradient(jit(wrap(wave))), gradient(wrap(wave)), X)


@pytest.mark.parametrize("in_place", [False, True])
def test_one_launch_that_makes_every_carry_of_a_loop(in_place):
    """XLA takes such a loop for one that changes nothing, if the launch ends up as the root of its body."""

    def step(x, y):
        return (x.at[1].add(1), y.at[2].add(1)) if in_place else (x + 1, y * 2)

    def run(f):
        return lambda x: lax.while_loop(lambda carry: carry[0][1, 0] < 3, lambda carry: f(*carry), (x, -x))

    compiled = jax.jit(run(jit(step))).lower(X).compile()
    assert "custom-call" not in compiled.as_text().partition("\nENTRY")[2], "hoisted, so the loop would never end"
    np.testing.assert_array_equal(compiled(X), jax.jit(run(step))(X))


def test_without_an_outer_jit():
    for transform in (gradient, tangent, jax.vmap):
        np.testing.assert_allclose(transform(jit(wave))(X), transform(wave)(X), rtol=1e-5, atol=1e-6)


def test_integers_keys_and_unused_results_under_grad():
    def fn(x, n, key):
        return (wave(x) * n * jax.random.bernoulli(key, 0.5, x.shape)).sum(), (n + 1, key)

    def run(f):
        return lambda x, n: jax.grad(f, (0, 1), has_aux=True, allow_int=True)(x, n, jax.random.key(0))[0][0]

    assert_ours_and_right(run(jit(fn)), run(fn), X, 3)


def test_vmap_keeps_unbatched_results_unbatched_and_runs_collectives():
    def fn(x, y):
        return wave(x) - lax.pmean(x, "rows"), wave(y)

    def run(f):
        return jax.vmap(f, (0, None), (0, None), axis_name="rows")

    assert_ours_and_right(run(jit(fn)), run(fn), X, X[0])


def test_linear_transpose():
    def run(f):
        return lambda x: jax.linear_transpose(f, x)(x)[0]

    assert_ours_and_right(run(jit(lambda x: x[::-1] * jnp.sin(X))), run(lambda x: x[::-1] * jnp.sin(X)), X)


def test_an_effect_runs_once_under_grad():
    calls = []

    def fn(x):
        jax.debug.callback(calls.append, x[0, 0])
        return wave(x)

    gradient(jit(fn))(X)
    jax.effects_barrier()
    assert calls == [X[0, 0]]


def test_checkify_reaches_inside():
    def fn(x):
        checkify.check(x[0, 0] < 0, "starts at {}", x[0, 0])
        return jnp.sqrt(-x[0])

    checked = checkify.checkify(jit(fn), checkify.user_checks | checkify.nan_checks)
    assert checked(X)[0].get() is None
    assert "starts at 1" in checked(-X)[0].get()
    assert "nan generated by primitive: sqrt" in checked(X.reshape(1, 24))[0].get()


def test_grad_through_a_ref():
    def fn(x):
        ref = jax.new_ref(x)
        ref[...] = wave(ref[...])
        return ref[...]

    assert_ours_and_right(gradient(jit(fn)), gradient(fn), X)


def residual_shapes(f, *args):
    """Of what the backward pass keeps, other than the arguments themselves."""
    jaxpr = jax.make_jaxpr(lambda *args: jax.vjp(f, *args)[1])(*args).jaxpr
    return sorted(var.aval.shape for var in jaxpr.outvars if var not in jaxpr.invars and var.aval.shape)


def layer(x, w):
    hidden = jax.nn.gelu(x @ w)
    return hidden / jnp.sqrt((hidden**2).sum(-1, keepdims=True))


def test_only_library_results_and_reductions_are_saved():
    assert len(residual_shapes(jax.jit(layer), X, W)) > 5
    assert residual_shapes(jit(layer), X, W) == [(4,), (4, 6)]
    assert residual_shapes(jit(wave), X) == []


def test_a_loop_body_saves_as_little():
    def layers(x, ws):
        return lax.scan(lambda x, w: (layer(x, w), None), x, ws)[0]

    assert residual_shapes(jit(layers), X, np.stack([W] * 3)) == [(3, 4), (3, 4, 6), (3, 4, 6)]


def test_the_users_checkpoint_decides_for_itself():
    assert residual_shapes(jit(jax.checkpoint(layer)), X, W) == []

    def named(x, w):
        return layer(checkpoint_name(wave(x), "kept")[:2], w)

    policy = jax.checkpoint_policies.save_only_these_names("kept")
    assert residual_shapes(jax.checkpoint(jit(named), policy=policy), X, W) == [(4, 6)]


def test_the_saved_matmul_is_not_copied_or_run_again():
    def fn(x, w):
        return jnp.sin(x @ w)

    square = np.ones((32, 32), np.float32)  # A thinner product would be a sum in our kernels.
    forward = jax.jit(lambda x, w: jax.vjp(jit(fn), x, w)).lower(square, square).as_text()
    assert forward.count("custom_call @fusetrace") == 1
    both = jax.jit(jax.value_and_grad(lambda w: jit(fn)(square, w).sum())).lower(square).as_text()
    assert both.count("stablehlo.dot_general") == 2


def test_a_checkpoint_is_not_merged_back_into_the_forward_pass():
    def loss(w, x):
        return jax.checkpoint(lambda w, x: jnp.tanh(x @ w) @ w)(w, x).var()

    x = jnp.arange(64.0).reshape(8, 8) / 64
    texts = [jit(jax.grad(loss)).lower(x, x).as_text() for jit in (ft.jit, jax.jit)]
    assert texts[0].count("optimization_barrier") == texts[1].count("optimization_barrier") == 1
    check(jax.grad(loss), x, x)


def above_the_third(x):
    scores = jax.nn.softmax(x * 0.3)
    return (scores * (scores >= lax.top_k(scores, 3)[0][:, -1:])).sum()


SELECTIONS = {
    "a maximum of probabilities": lambda x: jax.nn.softmax(x * np.linspace(1, 3, 24, dtype=np.float32)).max(0).sum(),
    "a minimum of a shared product": lambda x: (np.float32(0.3) - x * x).min(0).sum() + 1e-3 * (x * x).sum(),
    "a threshold from top_k": above_the_third,
    "the root of a gap": lambda x: jnp.sqrt((z := x * 0.3 + x[0]) - lax.stop_gradient(z.min(1)[:, None]) + 1e-12).sum(),
    "distances from a median": lambda x: jnp.abs((z := x[1:] * 0.3 + x[0]) - lax.stop_gradient(jnp.median(z, 0))).sum(),
    "a softmax of huge logits": lambda x: jax.nn.logsumexp(x * 3.3e10, axis=1).sum(),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_the_backward_pass_recomputes_the_bits_that_the_forward_pass_selected(name, rng):
    x = jnp.asarray(rng.standard_normal((600, 24)), jnp.float32)
    ours, expected = jax.grad(jit(SELECTIONS[name]))(x), jax.grad(SELECTIONS[name])(x)
    assert jnp.linalg.norm(ours - expected) < 1e-5 * jnp.linalg.norm(expected)
