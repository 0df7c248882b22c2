"""`check` passes right programs, and names the pass or kernel in which a bug has been planted."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusetrace as ft
from fusetrace.ir.nodes import Map
from fusetrace.ir.plan import Launch
from fusetrace.testing import MismatchError, RandomArray, check
from tests.pipelines import WITH_XLAS_LOOPS

X = np.random.default_rng(0).standard_normal((12, 20), dtype=np.float32)


def two_kernels(x):
    return jnp.tanh(jnp.tanh(x) @ x.T)


def test_it_returns_the_results():
    np.testing.assert_array_equal(check(lambda tree: {"y": tree["x"] * 2}, {"x": X})["y"], X * 2)


@pytest.mark.parametrize("options", [{"static_argnums": -1}, {"static_argnames": ["axis"]}])
def test_static_and_donated_arguments(options):
    x = jnp.asarray(X)
    check(lambda x, axis: x - x.max(axis), x, 0, donate_argnums=0, **options)
    assert x.is_deleted()


def test_a_fallback_is_an_error_unless_allowed():
    def through_two_bits(x):
        return (x > 0).astype(jnp.int2).astype(jnp.int32)

    with pytest.raises(ft.UnsupportedError):
        check(through_two_bits, X)
    check(through_two_bits, X, fallback="allow")


def swap_ops(graph, target):
    nodes = (replace(n, op="sin") if isinstance(n, Map) and n.op == "tanh" else n for n in graph.nodes)
    return replace(graph, nodes=tuple(nodes))


FAULTY = ft.Pipeline.default().insert(ft.Pass("planted", swap_ops), after="simplify")


def pooled(x):
    return jnp.tanh(lax.reduce_window(x, -jnp.inf, lax.max, (2, 3), (1, 2), "SAME"))


@pytest.mark.parametrize(
    ("fn", "x"), [(two_kernels, X[::-1, ::2]), (pooled, np.tile(np.where(X > 2, np.float32("nan"), X), (8, 8)))]
)
def test_it_names_a_faulty_pass(fn, x):
    with pytest.raises(MismatchError, match='The pass "planted" is the first to go wrong'):
        check(fn, x, pipeline=FAULTY)


def test_it_names_a_faulty_pass_behind_a_complex_result():
    z = RandomArray((12, 20), "complex64").make()
    with pytest.raises(MismatchError, match='The pass "planted" is the first to go wrong'):
        check(lambda z: (z * jnp.tanh(z.imag)).sum(), z, pipeline=FAULTY)


def test_a_jitted_function_brings_its_options():
    class Model:
        @ft.jit(static_argnames=("self", "axis"), pipeline=FAULTY)
        def step(self, x, axis):
            return jnp.tanh(x).sum(axis)

    with pytest.raises(MismatchError, match='"planted"'):
        check(Model().step, X, 1)
    np.testing.assert_allclose(check(Model().step, X, 1, pipeline=None), np.tanh(X).sum(1), atol=1e-5)


def tanh_of_cotangent():
    """Linear in name only, so that the op to be spoilt is in the backward pass."""
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (jnp.tanh(g),))
    return identity


def in_a_loop(inner):
    return lambda x: lax.map(inner, x)


def traced_earlier(_):
    return jax.vjp(ft.jit(tanh_of_cotangent(), pipeline=FAULTY), X)[1]


@pytest.mark.parametrize("around", [lambda inner: lambda x: -inner(x), jax.jit, in_a_loop, traced_earlier])
@pytest.mark.parametrize("exact", [False, True])
def test_kernels_are_never_their_own_reference(around, exact):
    fn = around(ft.jit(jnp.tanh, pipeline=FAULTY))
    spoilt = jax.tree.leaves(fn(X))[0]  # This also fills JAX's caches with the kernels.
    np.testing.assert_allclose(abs(spoilt), abs(np.sin(X)), atol=1e-6)
    with pytest.raises(MismatchError):
        check(fn, X, exact=exact, pipeline=FAULTY)
    if not exact:
        np.testing.assert_allclose(abs(jax.tree.leaves(check(fn, X))[0]), abs(np.tanh(X)), atol=1e-6)
    np.testing.assert_array_equal(jax.tree.leaves(fn(X))[0], spoilt)


@pytest.mark.parametrize("number", [1, 2])
def test_it_names_a_faulty_kernel(number):
    emit = ft.Pipeline.default()["emit"]

    def emit_with_a_fault(stage, target):
        plan = emit.run(stage, target)
        launch = [step for step in plan.steps if isinstance(step, Launch)][number - 1]
        prelude, name, body = launch.kernel.source.rpartition(f" {launch.kernel.name}(")
        faulty = replace(launch, kernel=replace(launch.kernel, source=prelude + name + body.replace("tanhf(", "sinf(")))
        return replace(plan, steps=tuple(faulty if step is launch else step for step in plan.steps))

    pipeline = ft.Pipeline.default().replace(ft.Pass("emit", emit_with_a_fault))
    with pytest.raises(MismatchError, match=rf"\(launch {number} of 2\) is the first to go wrong"):
        check(two_kernels, X, pipeline=pipeline)


@pytest.mark.parametrize("kind", ["loop", "branch"])
def test_it_names_a_loop_or_a_branch_with_a_faulty_kernel(kind):
    emit = ft.Pipeline.default()["emit"]

    def with_sines(step):
        if not isinstance(step, Launch):
            return step
        prelude, name, body = step.kernel.source.rpartition(f" {step.kernel.name}(")
        return replace(step, kernel=replace(step.kernel, source=prelude + name + body.replace("tanhf(", "sinf(")))

    def emit_with_a_fault(stage, target):
        plan = emit.run(stage, target)
        return replace(plan, steps=tuple(map(with_sines, plan.steps)))

    def fn(x, count):
        if kind == "loop":
            return -lax.fori_loop(0, count, lambda _, c: jnp.tanh(c)[::-1], x * 2)
        return -lax.cond(count > 0, jnp.tanh, jnp.sort, x * 2)

    pipeline = WITH_XLAS_LOOPS.replace(ft.Pass("emit", emit_with_a_fault))
    with pytest.raises(MismatchError, match=rf"The {kind} at .*test_check.py.* is the first to go wrong"):
        check(fn, X, 3, pipeline=pipeline)
