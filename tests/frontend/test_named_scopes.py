"""`jax.named_scope` labels our kernels and library calls, in the compiled program and in `explain()`."""

import re

import jax
import jax.numpy as jnp
import pytest

import fusetrace as ft

X = jnp.ones((128, 128))


def op_names(low, instruction):
    lines = [line for line in low.compile().as_text().splitlines() if instruction in line]
    return [match[1] for line in lines if (match := re.search(r'op_name="([^"]*)"', line))]


def launch_names(low):
    return op_names(low, 'custom_call_target="fusetrace')


def test_kernels_and_library_calls_keep_their_own_scopes():
    def fn(x):
        with jax.named_scope("model"):
            with jax.named_scope("scores"):
                x = x @ x
            with jax.named_scope("weights"):
                return jax.nn.softmax(x)

    low = ft.jit(fn).lower(X)
    (launch,) = launch_names(low)
    assert "model/weights" in launch and "scores" not in launch
    assert "model/scores/dot_general" in low.compile().as_text()
    assert re.search(r"dot_general at \S+ in model/scores:", low.explain()) and "  in model/weights\n" in low.explain()


@pytest.mark.parametrize("jit", [jax.jit, ft.jit])
def test_layers_that_share_code_are_told_apart(jit):
    layer = jit(jax.named_call(lambda x: jnp.tanh(x @ x), name="dense"))

    def fn(x):
        for number in range(3):
            with jax.named_scope(f"layer{number}"):
                x = layer(x)
        return x

    low = ft.jit(fn).lower(X)
    expected = [f"layer{number}/dense" for number in range(3)]
    assert [re.search(r"layer\d/dense", name)[0] for name in launch_names(low)] == expected
    assert re.findall(r"^  in (.*)", low.explain(), re.MULTILINE) == expected
    assert len({kernel.source for kernel in low.kernels}) == 1


def two_scopes(x):
    with jax.named_scope("first"):
        x = jnp.tanh(x) @ x
    with jax.named_scope("second"):
        return jnp.exp(x)


def test_a_fused_kernel_has_every_scope():
    fn = jax.named_call(jnp.sin, name="sine"), jax.named_call(jnp.exp, name="growth")
    low = ft.jit(lambda x: fn[1](fn[0](x))).lower(X)
    assert "sine;growth" in launch_names(low)[0] and "  in sine, growth\n" in low.explain()


def test_scopes_in_a_loop_body():
    low = ft.jit(lambda x: jax.lax.fori_loop(0, 3, lambda _, x: two_scopes(x), x)).lower(X)
    assert "second" in low.explain() and "first/second" not in low.compile().as_text()
    assert any("second" in name for name in launch_names(low))


def test_scopes_in_a_backward_pass():
    text = ft.jit(jax.grad(lambda x: ft.jit(two_scopes)(x).sum())).lower(X).explain()
    assert "first" in text and "second" in text and "first/second" not in text
