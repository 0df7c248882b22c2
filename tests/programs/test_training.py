"""A small GPT with chained attention learns as it does under JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend.core import jaxpr_as_fun

import fusetrace as ft
from benchmarks.whole_programs.models import GPT

STEPS, VOCABULARY, HALF = 500, 32, 32
MODEL, OPTIMISER = GPT(VOCABULARY, 64, 2, 2, "xla", jnp.bfloat16), optax.adam(2e-3)


def step(params, state, tokens):
    def loss(params):
        logits = MODEL.apply(params, tokens[:, :-1]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])[:, HALF:].mean()

    value, gradients = jax.value_and_grad(loss)(params)
    updates, state = OPTIMISER.update(gradients, state)
    return optax.apply_updates(params, updates), state, value


def batches():
    """The second half of each sequence repeats the first, which only attention can learn."""
    return np.tile(np.random.default_rng(0).integers(0, VOCABULARY, (STEPS, 8, HALF), np.int32), 3)[..., : 2 * HALF + 1]


def losses(run):
    params = MODEL.init(jax.random.key(0), batches()[0, :, :-1])
    state, values = OPTIMISER.init(params), []
    for tokens in batches():
        params, state, value = run(params, state, tokens)
        values.append(value)
    return np.array(values)


def one_op_at_a_time(fn, *args):
    """Traced only once, since tracing the gradient would take most of each step."""
    jaxpr, results = jax.make_jaxpr(fn, return_shape=True)(*args)
    return lambda *args: jax.tree.unflatten(jax.tree.structure(results), jaxpr_as_fun(jaxpr)(*jax.tree.leaves(args)))


@pytest.mark.gpu
def test_the_loss_follows_jits_as_closely_as_op_by_op_jax_does():
    params = jax.eval_shape(MODEL.init, jax.random.key(0), batches()[0, :, :-1])
    args = params, jax.eval_shape(OPTIMISER.init, params), batches()[0]
    kernels = ft.jit(step).lower(*args).kernels
    assert sum(kernel.name.startswith("fusetrace_chain") for kernel in kernels) >= 6

    ours, jitted, op_by_op = losses(ft.jit(step)), losses(jax.jit(step)), losses(one_op_at_a_time(step, *args))
    assert ours[-20:].mean() < 0.1 * ours[0]
    assert np.abs(ours - jitted).mean() <= 2 * np.abs(op_by_op - jitted).mean()
