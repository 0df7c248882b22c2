"""Primitives that other libraries define."""

import functools

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

import fusetrace as ft

X = np.arange(12, dtype=np.float32).reshape(3, 4)


def primitive(lowering, name="library_op", **by_platform):
    made = Primitive(name)
    made.def_abstract_eval(lambda x, *others, **params: x)
    mlir.register_lowering(made, lowering)
    for platform, special in by_platform.items():
        mlir.register_lowering(made, special, platform=platform)
    return made


def by_function(function):
    return mlir.lower_fun(function, multiple_results=False)


@pytest.mark.parametrize(
    ("lowering", "expected"),
    [
        (by_function(lambda x, y, *, by: x * by + y), 3 * (X + 1) + X),
        (by_function(lambda x, y, *, by: x + X[0]), X + 1 + X[0]),
        (functools.partial(by_function(lambda x, y, *, by, more: x + by + more), more=2), X + 6),
        (lambda context, x, y, *, by: [x], X + 1),
        (lambda context, *operands, by: operands[1:], X),
    ],
    ids=["function", "closure", "partial", "identity", "second operand"],
)
def test_a_definition_is_fused(lowering, expected):
    op = primitive(lowering)
    f = ft.jit(lambda x: 2 * op.bind(x + 1, x, by=3), fallback="error")
    np.testing.assert_array_equal(f(X), 2 * expected)
    assert len(f.lower(X).kernels) == 1


def test_a_name_that_jax_also_uses_keeps_the_librarys_meaning():
    op = primitive(by_function(lambda x, y: x - y), "add")
    np.testing.assert_array_equal(ft.jit(lambda x: op.bind(x, 3 * x), fallback="error")(X), -2 * X)


def test_a_lowering_for_one_platform_keeps_its_meaning():
    special = by_function(lambda x: x + 100)
    op = primitive(by_function(lambda x: x), cpu=special, cuda=special)
    f = ft.jit(op.bind)
    np.testing.assert_array_equal(f(X), X + 100)
    assert f.lower(X).fallbacks == ["library_op"]


@pytest.mark.parametrize(
    "lowering",
    [
        lambda context, x: [stablehlo.negate(x)],
        lambda context, x: [x] if "tpu" in context.module_context.platforms else [stablehlo.negate(x)],
    ],
    ids=["StableHLO", "asks for the platform"],
)
def test_a_handwritten_lowering_stays_with_xla(lowering):
    op = primitive(lowering)
    f = ft.jit(op.bind)
    np.testing.assert_array_equal(f(X), -X)
    assert f.lower(X).fallbacks == ["library_op"]


def test_an_error_in_a_lowering_is_the_librarys_own():
    def refuse(x):
        raise NotImplementedError("only for integers")

    op = primitive(by_function(refuse))
    with pytest.raises(NotImplementedError, match="only for integers"):
        ft.jit(op.bind)(X)


def test_equinox_loops_and_errors():
    def halvings(x):
        x = eqx.error_if(x, x < 0, "negative")
        return eqxi.while_loop(lambda s: s[0] > 1, lambda s: (s[0] / 2, s[1] + 1), (x, 0), max_steps=8, kind="lax")[1]

    f = ft.jit(jax.vmap(halvings), fallback="error")
    np.testing.assert_array_equal(f(jnp.array([1.0, 5, 16, 1000])), [0, 3, 4, 8])
