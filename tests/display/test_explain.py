"""`explain()` answers a user's questions in the user's terms."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Spec

import fusetrace as ft

F32 = jnp.float32
MATRIX = Spec((4096, 1024), F32)


def explained(fn, *args, **options):
    return ft.jit(fn, **options).lower(*args, target="sm_90").explain()


def test_it_names_arguments_and_counts_bytes_against_the_minimum():
    closed_over = jnp.arange(1024.0)

    def fn(unused, x, params):
        return jnp.tanh(x + params["bias"]) * closed_over

    text = explained(fn, MATRIX, MATRIX, {"bias": Spec((1024,), F32)})
    assert text.startswith("1 kernel, 0 library calls, 0 fallbacks. The kernels move 33.6 MB, which is 1.00 times")
    assert re.search(r"reads `x` \(in\d: f32\[4096,1024\]\), 16 bytes at a time\n", text)
    assert "reads `params['bias']`" in text and "writes result 0" in text


def test_it_says_why_there_are_several_kernels_and_what_that_costs():
    text = explained(lambda x: x / x.sum(), MATRIX)
    assert "1.50 times the minimum" in text
    assert "its reductions cross blocks" in text and "its result is read by kernel 1" in text
    assert "reads the partial results from kernel 0" in text


def test_it_says_what_xla_runs():
    def fn(x, w):
        return jax.lax.rng_uniform(x[0, 0], x[0, 1], (4,)), jnp.tanh(jnp.exp(x) @ w)

    text = explained(fn, MATRIX, Spec((1024, 64), F32), matmul="xla")
    assert "XLA runs the library call dot_general at" in text and "XLA runs rng_uniform at" in text
    assert "needs its result in memory" in text and "reads the result of dot_general at" in text


@pytest.mark.parametrize(
    ("fn", "args", "reason"),
    [
        (lambda x: x[:, ::16] + 1, [MATRIX], "the elements that it uses are 16 apart"),
        (lambda x, i: x[i] + 1, [Spec((2**20,), F32), Spec((2**20,), jnp.int32)], "comes from an array of indices"),
        (lambda x: x.T, [Spec((4097, 1023), F32)], "its rows start at multiples of 4 bytes"),
        (lambda x, i: x.at[i].add(x[:64] + 1), [MATRIX, Spec((64,), jnp.int32)], "a scatter stores each element"),
    ],
)
def test_it_says_why_an_access_is_not_vectorised(fn, args, reason):
    assert reason in explained(fn, *args)


def test_it_numbers_schedules_as_reschedule_does():
    low = ft.jit(lambda x: x / x.sum()).lower(MATRIX, target="sm_90")
    for number, schedule in enumerate(low.schedules):
        assert f"schedule {number}:\n    {str(schedule).splitlines()[0]}" in low.explain()


def test_the_minimum_counts_each_byte_once():
    def halves(x, w):
        return ((x[:1024] * 2) @ w) * x[1024:]

    assert "move 21.0 MB, which is 1.00 times" in explained(
        halves, Spec((2048, 1024), F32), Spec((1024, 1024), F32), matmul="xla"
    )
    assert "move 8.4 MB, which is 1.00 times" in explained(lambda x: x[:1024] + x[1:1025], MATRIX)


def test_it_tells_of_the_copy_before_an_update_in_place():
    args = MATRIX, Spec((3,), jnp.int32), Spec((3, 1024), F32)
    assert "updates `t` in place, so XLA first copies its 16.8 MB, unless it is donated" in explained(
        lambda t, i, u: t.at[i].set(u), *args
    )
    assert "old values are needed too" in explained(lambda t, i, u: (t.at[i].set(u), t), *args)
    text = explained(lambda t, i, u: jnp.exp(t).at[i].set(u), *args)
    assert "copies" not in text


def test_it_tells_when_rows_are_read_again():
    low = ft.jit(lambda x: x / x.sum(1, keepdims=True)).lower(MATRIX, target="sm_90")
    row, rows = (tiling.axes for tiling in low.schedules[0].tilings)
    looping = ft.Schedule((ft.Tiling(row, step=8, thread=32, lane=4), ft.Tiling(rows, block=4096)))
    text = low.reschedule({0: looping}).explain()
    assert "reads its rows again (16.8 MB of the above)" in text
    assert "reads 33.6 MB, writes 16.8 MB" in text
    assert "1.50 times the minimum" in text
    assert "reads its rows again" not in low.explain()


def test_a_small_array_that_is_read_one_element_at_a_time_has_a_reason_too():
    assert re.search(
        r"reads `b` .*, 4 bytes at a time: ", explained(lambda x, b: x + b, Spec((4096, 1001), F32), Spec((1001,), F32))
    )


def test_sections_are_numbered_as_in_the_source():
    low = ft.jit(lambda x: (x.sum(0), x.max())).lower(Spec((8192, 1024), F32), target="sm_90")
    told = re.findall(r"section (\d)\n(?:.*\n)*? +(x: .*)", low.explain())
    written = re.findall(r"// (x: .*)\n(?://.*\n)*DEVICE void section(\d)", low.kernels[-1].source)
    assert len(told) == 2 and told == [each[::-1] for each in written]


def test_a_solver_begins_with_its_loops_and_counts_their_trips():
    def solve(u):
        def step(_, u):
            return jax.lax.fori_loop(0, 30, lambda _, u: jnp.fft.fft(u).real * 0.1, u) + 1

        return jax.lax.fori_loop(0, 5, step, u)

    low = ft.jit(solve).lower(MATRIX, target="sm_90")
    brief = low.explain(details=False)
    assert low.explain().startswith(f"{len(low.kernels)} kernels, 3 library calls")
    assert re.search(r"test_explain.py:\d+: 30 trips; it is XLA's: the fft", brief)
    assert "5 trips" in brief
    launches = int(re.search(r"launched (\d+) times", brief)[1])
    assert launches == 150 * (len(low.kernels) - 1) + 5
    headings = re.findall(r"^kernel (\d+): (\w+)", low.explain(), re.MULTILINE)
    assert sorted(headings) == [(str(number), kernel.name) for number, kernel in enumerate(low.kernels)]


def test_a_model_gets_one_screen_with_the_users_own_lines_and_details_on_request():
    nnx = pytest.importorskip("flax.nnx")

    class Block(nnx.Module):
        def __init__(self, rngs):
            self.norm, self.linear = nnx.LayerNorm(1024, rngs=rngs), nnx.Linear(1024, 1024, rngs=rngs)

        def __call__(self, x):
            return self.linear(self.norm(x))

    model = nnx.eval_shape(lambda: nnx.Sequential(*(Block(nnx.Rngs(0)) for _ in range(8))))
    low = ft.jit(lambda model, x: model(x), matmul="xla").lower(model, MATRIX, target="sm_90")
    text = low.explain()
    assert len(text.splitlines()) < 30
    dearest = text.partition("The dearest lines:\n")[2].splitlines()
    assert re.search(r"XLA's dot_general \(8 calls\) at test_explain.py:\d+ in Block/Linear", dearest[0])
    assert dearest[1].strip() == "return self.linear(self.norm(x))"
    assert "site-packages" not in low.explain(details=True)
    assert re.findall(r"^kernel (\d+)", low.explain([1, 3]), re.MULTILINE) == ["1", "3"]
    with pytest.raises(ValueError, match="there is no kernel 99"):
        low.explain(99)
