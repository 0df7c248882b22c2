"""A new leading extent gives the same CUDA text, which is right at every extent."""

import jax
import jax.numpy as jnp
import pytest

import fusetrace as ft
from benchmarks.kernels.workloads import backward, layer_norm, softmax
from fusetrace.testing import check

ROWS = (4096, 5000, 7001, 12_288)


def bias_gelu(x, bias):
    return jax.nn.gelu(x + bias)


# (function, which arguments have rows)
PROGRAMS = {
    "softmax": (softmax, (True,)),
    "bias gelu": (bias_gelu, (True, False)),
    "layer norm backward": (backward(layer_norm), (True, True, False, False)),
    "bias gelu backward": (backward(bias_gelu), (True, True, False)),
    "add": (jnp.add, (True, True)),
    "two sections": (lambda x, y: (x.sum(1), y * 2), (True, True)),
}


def shapes(name, rows, length):
    return [(rows, length) if has_rows else (length,) for has_rows in PROGRAMS[name][1]]


@pytest.mark.parametrize(
    ("name", "length"),
    [*((name, 1024) for name in PROGRAMS), ("layer norm backward", 768), ("softmax", 197), ("softmax", 50_257)],
)
def test_the_text_does_not_depend_on_the_number_of_rows(name, length):
    def kernels(rows):
        args = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes(name, rows, length))
        return ft.jit(PROGRAMS[name][0]).lower(*args, target="sm_90").kernels

    launches = list(map(kernels, ROWS))
    assert len({tuple(kernel.source for kernel in each) for each in launches}) == 1
    assert len({each[0].sizes for each in launches}) == len(ROWS)


@pytest.mark.parametrize(
    ("name", "length"), [("softmax", 13), ("layer norm backward", 16), ("add", 13), ("two sections", 16)]
)
def test_the_values_are_right_whether_or_not_the_rows_fill_the_last_block(name, length, rng):
    for rows in (1024, 3071):
        args = [jnp.asarray(rng.standard_normal(shape), jnp.bfloat16) for shape in shapes(name, rows, length)]
        check(PROGRAMS[name][0], *args)


@pytest.mark.parametrize("fn", [lambda x: x[:, 1:9], lambda x: jax.nn.softmax(x * 2), lambda x: x.cumsum(1)])
def test_a_last_block_that_steps_back_needs_no_guard(fn, rng):
    x = jnp.asarray(rng.standard_normal((1031, 16)), jnp.float32)
    (kernel,) = ft.jit(fn).lower(x, target="sm_90").kernels
    assert "_start = " in kernel.source and "< size" not in kernel.source.partition("_start = ")[2].partition("\n")[2]
    check(fn, x)
