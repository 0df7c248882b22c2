"""The planner answers each question once, and no decision depends on where a program was written."""

import pickle

import jax
import jax.numpy as jnp
import pytest

import fusetrace as ft
from fusetrace.passes import planner

VECTORS = [jax.ShapeDtypeStruct((1000,), jnp.float32)] * 60


def on_separate_lines():
    scope = {}
    exec("def fn(xs):\n    return [\n" + "".join(f"        xs[{at}] * 2 + 1,\n" for at in range(60)) + "    ]", scope)
    return scope["fn"]


def test_equal_programs_get_equal_launches():
    functions = on_separate_lines(), lambda xs: [x * 2 + 1 for x in xs]
    (apart,), (together,) = (ft.jit(fn).lower(VECTORS, target="sm_90").kernels for fn in functions)
    assert (apart.grid, apart.block, apart.source.count("DEVICE void section")) == (together.grid, together.block, 1)


def test_equal_segments_each_quote_their_own_line():
    def fn(x, w):
        x = jnp.tanh(x @ w)  # first
        return jnp.tanh(x @ w)  # second

    square = jax.ShapeDtypeStruct((64, 64), jnp.float32)
    first, second = ft.jit(fn).lower(square, square, target="sm_90").kernels
    assert "# first" in first.source and "# second" in second.source


def test_a_stage_that_was_pickled_gives_the_same_kernels():
    low = ft.jit(lambda xs: [jnp.sin(x) for x in xs]).lower(VECTORS, target="sm_90")
    assert low.resume("contiguity", pickle.loads(pickle.dumps(low.stages["contiguity"]))).kernels == low.kernels


def test_the_passes_after_the_segmenter_only_look_its_answers_up(monkeypatch):
    low = ft.jit(jax.grad(lambda x: jax.nn.softmax(x).var(0).sum())).lower(jnp.ones((512, 512)), target="sm_90")
    for name in ("find_domain", "Search"):
        monkeypatch.setattr(planner, name, lambda *args: pytest.fail("it was asked again"))
    stage = low.stages["segment"]
    for name in ("domain", "broadcast", "contiguity", "schedule"):
        stage = low.pipeline[name].run(stage, low.target)
    assert stage == low.stages["schedule"]


def test_a_chain_of_small_normalisations_repeats_its_kernels():
    def fn(x):
        for layer in range(40):
            x = jax.nn.log_softmax(x, layer % 2)
        return x

    low = ft.jit(fn).lower(jax.ShapeDtypeStruct((512, 512), jnp.float32), target="sm_90")
    assert max(kernel.buffer_count for kernel in low.kernels) < 20 and len(set(low.kernels)) < len(low.kernels) / 2
