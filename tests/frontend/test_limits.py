"""Functions at the stated limits compile, those past them are refused, and the GPU's own limits are handled."""

import functools
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Spec
from jax import lax

import fusetrace as ft
from fusetrace.frontend.compilation import limits
from fusetrace.runtime import nvrtc
from fusetrace.testing import check

X = np.float32([-1, 2, 3])


def nested(wrap, depth):
    return functools.reduce(lambda fn, _: wrap(fn), range(depth), lambda x: x * 2)


def in_a_loop(fn):
    return lambda x: lax.fori_loop(0, 1, lambda _, carry: fn(carry), x)


def in_a_branch(fn):
    return lambda x: lax.cond(x[0] < 0, fn, lambda x: x, x)


def in_a_call(fn):
    return jax.jit(lambda x: fn(x))  # noqa: PLW0108 - JAX would see through a function that is jitted twice.


def of_rank(rank):
    return lambda x: (x.reshape((3,) + (1,) * (rank - 1)) * 2).ravel()


def test_at_a_limit_we_compile_and_past_it_xla_does():
    most = limits.MOST_RANK
    np.testing.assert_array_equal(ft.jit(of_rank(most), fallback="error")(X), X * 2)
    with pytest.raises(ft.UnsupportedError, match=rf"axes.*test_limits\.py:\d+, and the limit is {most}\b"):
        ft.jit(of_rank(most + 1), fallback="error")(X)
    with pytest.warns(RuntimeWarning, match=r"XLA runs.*axes"):
        np.testing.assert_array_equal(ft.jit(of_rank(most + 1))(X), X * 2)


DEPTHS = {
    "loops": (in_a_loop, limits.MOST_NESTED_LOOPS),
    "loops and branches": (in_a_branch, limits.MOST_NESTED_BODIES),
    "calls": (in_a_call, limits.MOST_NESTED_CALLS),
}


@pytest.mark.parametrize("what", DEPTHS)
def test_at_the_greatest_depth_we_compile_and_past_it_is_an_error(what):
    wrap, most = DEPTHS[what]
    np.testing.assert_array_equal(ft.jit(nested(wrap, most), fallback="error").lower(X).compile()(X), X * 2)
    with pytest.raises(
        ft.UnsupportedError, match=rf"{what} are nested.*test_limits\.py:\d+, and the limit is {most}\b"
    ):
        ft.jit(nested(wrap, most + 1)).lower(X)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("use", "depth"),
    [(lambda f: f(1.0), 110), (lambda f: f.lower(1.0).compile()(1.0), 110), (lambda f: jax.grad(f)(1.0), 85)],
)
def test_jitted_functions_nest_about_as_deep_as_jaxs(use, depth):
    limit = sys.getrecursionlimit()
    assert use(nested(lambda fn: ft.jit(lambda x: fn(x) * 1), depth)) == 2
    assert sys.getrecursionlimit() == limit


def test_endless_recursion_is_still_an_error():
    limit = sys.getrecursionlimit()
    endless = ft.jit(lambda x: endless(x) + 1)
    with pytest.raises(RecursionError):
        endless(1.0)
    assert sys.getrecursionlimit() == limit


def test_lowering_past_a_limit_lists_everything_as_a_fallback():
    with pytest.warns(RuntimeWarning, match="65 axes"):
        low = ft.jit(of_rank(65)).lower(X)
        np.testing.assert_array_equal(low.compile()(X), X * 2)
    assert not low.kernels and "mul" in low.fallbacks and low.explain() is not None


def test_a_huge_graph_is_refused_without_being_inlined():
    doubled = nested(lambda fn: jax.jit(lambda x: fn(fn(x))), 40)
    with pytest.raises(ft.UnsupportedError, match="equations, and the limit is 500,000"):
        ft.jit(doubled, fallback="error").lower(X)


def test_too_many_elements_are_refused():
    with pytest.raises(ft.UnsupportedError, match="elements, and the limit is"):
        ft.jit(jnp.negative, fallback="error").lower(Spec((2**24, 2**24 + 1), jnp.int8))


@pytest.mark.parametrize(
    ("name", "fn", "words"),
    [("MOST_ARGUMENTS", sum, "takes 3 arrays"), ("MOST_RESULTS", lambda xs: [-x for x in xs], "returns 3 arrays")],
)
def test_too_many_arguments_or_results_are_refused(name, fn, words, monkeypatch):
    monkeypatch.setattr(limits, name, 2)
    with pytest.raises(ft.UnsupportedError, match=words):
        ft.jit(fn, fallback="error")([X, X, X])


def test_the_manual_states_each_limit():
    manual = (Path(__file__).parents[2] / "docs" / "limits.md").read_text().replace("2^48", f"{2**48:,}")
    stated = re.findall(r"^\| [^|]+ \| ([\d,]+) \|", manual, re.MULTILINE)
    assert stated == [f"{most:,}" for name, most in vars(limits).items() if name.startswith("MOST_")]


def test_more_buffers_than_a_launch_takes_are_spread_over_several():
    def fn(*xs):
        return sum(xs), [-x for x in xs]

    args, target = [X + number for number in range(24)], ft.Target(buffers_per_launch=16)
    check(fn, *args, exact=True, target=target)
    assert max(kernel.buffer_count for kernel in ft.jit(fn).lower(*args, target=target).kernels) <= 16


def test_a_split_argmax_counts_the_buffer_of_its_values():
    low = ft.jit(lambda xs: jnp.argmax(sum(xs), -1), fallback="error")
    for count in (14, 15):
        kernels = low.lower([Spec((7, 10**6), jnp.float32)] * count, target=ft.Target(buffers_per_launch=16)).kernels
        assert len(kernels) > 1 and max(kernel.buffer_count for kernel in kernels) <= 16


@pytest.mark.nvrtc
def test_the_most_buffers_fit_in_a_kernels_parameters():
    (kernel,) = ft.jit(lambda x: x + 1).lower(X).kernels
    assert nvrtc.compile(kernel.source.replace("Buffers<2", f"Buffers<{ft.Target().buffers_per_launch}"), "sm_90")
    with pytest.raises(ft.CompileError, match="parameter"):
        nvrtc.compile(kernel.source.replace("Buffers<2", "Buffers<4200"), "sm_90")


HUGE = {
    "pointwise": lambda x: x + 1,
    "transpose": lambda x: x.T,
    "reductions": lambda x: (x.max(0), x.sum(dtype=x.dtype)),
    "scan": lambda x: lax.cummax(x.ravel()),
}


@pytest.mark.parametrize("fn", HUGE.values(), ids=HUGE)
def test_the_most_elements_fit_in_a_grid(fn):
    for kernel in ft.jit(fn, fallback="error").lower(Spec((2**24 - 1, 2**24), jnp.int8)).kernels:
        assert kernel.grid[0] < 2**31 and kernel.grid[1:] == (1, 1)


@pytest.mark.nvrtc
@pytest.mark.parametrize("name", ["pointwise", "transpose", "reductions"])
def test_nvrtc_compiles_kernels_for_more_than_2_to_the_32_elements(name):
    for kernel in ft.jit(HUGE[name], fallback="error").lower(Spec((65_543, 65_552), jnp.int8)).kernels:
        assert nvrtc.compile(kernel.source, "sm_90")
