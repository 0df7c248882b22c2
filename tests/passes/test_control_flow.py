"""Loops and branches that XLA runs: their values, and what the passes move across their edges."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Spec
from jax import lax

import fusetrace as ft
from fusetrace import testing
from fusetrace.ir.nodes import Branch, Call, Loop, all_nodes
from fusetrace.ir.plan import Launch
from tests.pipelines import WITH_XLAS_LOOPS

F32 = jnp.float32
check = functools.partial(testing.check, pipeline=WITH_XLAS_LOOPS)


def lower(fn, *shapes, **options):
    return ft.jit(fn, pipeline=WITH_XLAS_LOOPS, **options).lower(
        *(Spec(shape, F32) for shape in shapes), target="sm_90"
    )


def megabytes(low):
    return sum(kernel.bytes_read + kernel.bytes_written for kernel in low.kernels) / 1e6


def loops(low, kind=Loop):
    return [node for node in all_nodes(low.stages["control_flow"]) if isinstance(node, kind)]


def body_plan(low):
    ((plan,),) = low.stages["emit"].bodies.values()
    return plan


def whole_numbers(rng, *shape):
    return rng.integers(-4, 5, shape).astype(np.float32)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("length", "unroll"), [(0, 1), (1, 1), (37, 1), (7, 3), (5, True)])
def test_a_scan_reads_and_writes_each_row_once(length, unroll, reverse, rng):
    def step(state, x):
        first, second = state
        return (second, first + x), (first * x, jnp.roll(second, 1).sum())

    def fn(first, xs):
        return lax.scan(step, (first, -first), xs, reverse=reverse, unroll=unroll)

    check(fn, whole_numbers(rng, 12), whole_numbers(rng, length, 12), exact=True)


def test_a_scan_is_one_launch_a_trip_that_overwrites_its_carries():
    def fn(h, xs):
        return lax.scan(lambda h, x: (new := jnp.tanh(h + x), (new, new * x)), h, xs)

    low = lower(fn, (512, 2048), (100, 512, 2048))
    (launch,) = (step for step in body_plan(low).steps if isinstance(step, Launch))
    assert low.library_calls == ["scan"] and len(low.kernels) == 1
    assert len(launch.aliases) >= 3 and megabytes(low) < 21
    assert "4 bytes at a time" not in "".join(line for line in low.explain().splitlines() if "[100,512,2048]" in line)


@pytest.mark.parametrize("extent", [1000, 5003])
def test_a_carry_that_is_read_at_other_places_is_not_overwritten(extent, rng):
    def step(_, state):
        same, shifted, spread = state
        return same + shifted, jnp.roll(shifted, 1) + same, spread + spread[0]

    args = rng.integers(0, 9, (3, extent), np.int32)
    check(lambda *state: lax.fori_loop(0, 5, step, state), *args)
    check(lambda n, *state: lax.fori_loop(0, n, step, state), 3, *args)


def test_a_carry_is_overwritten_a_vector_at_a_time(rng):
    def fn(carry, xs):
        return lax.scan(lambda carry, x: (carry + x, None), carry, xs)[0]

    args = whole_numbers(rng, 1 << 18), whole_numbers(rng, 2, 1 << 18)
    plan = body_plan(ft.jit(fn, pipeline=WITH_XLAS_LOOPS).lower(*args))
    assert plan.steps[-1].aliases and "store<4>" in plan.steps[-1].kernel.source
    check(fn, *args, exact=True)


def test_cheap_invariants_sink_and_dear_ones_rise():
    def loss(scales, x):
        def layer(x, s):
            return jnp.where(jnp.tri(2048, dtype=bool), x[:, :, None] * x[:, None] * s, -1e30).max(-1), None

        return lax.scan(jax.checkpoint(layer), x, scales)[0].sum()

    assert megabytes(lower(jax.grad(loss), (4,), (64, 2048))) < 100

    def repeated(x, w):
        return lax.fori_loop(0, 9, lambda _, x: x * jnp.log(w) + (w @ w).sum(), x)

    (loop,) = loops(lower(repeated, (64, 64), (64, 64)))
    assert {getattr(node, "op", "") for node in loop.body.nodes} == {"", "mul", "add"}


def test_dead_and_constant_carries_go():
    def fn(x):
        return lax.fori_loop(0, 9, lambda i, s: (s[0] * s[1], s[1], jnp.sin(s[2])), (x, x + 1, x))[:2]

    (loop,) = loops(lower(fn, (8,)))
    assert loop.carry_count == 1
    check(fn, np.float32([0.5, 1, -2]))


@pytest.mark.parametrize(
    ("first", "goes_on", "step", "trips"),
    [
        (0, lambda i: i < 10, 3, 4),
        (0, lambda i: i <= 9, 3, 4),
        (9, lambda i: i > 0, -2, 5),
        (9, lambda i: i >= 1, -2, 5),
        (1, lambda i: i != 7, 2, 3),
        (2**31 - 80, lambda i: i > 0, 3, None),
    ],
)
def test_a_while_loop_that_counts_needs_no_wait(first, goes_on, step, trips):
    def fn(x):
        return lax.while_loop(lambda s: goes_on(s[0]), lambda s: (s[0] + step, s[1] * 2), (first, x))

    assert [loop.trips for loop in loops(lower(fn, (3,)))] == [trips]
    check(fn, np.float32([1, 2, 3]), exact=True)


@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize("width", [0, 40])
def test_the_stages_of_a_step_are_written_out(skips, width, rng):
    def fn(y, skips, weights):
        def stage(state):
            count, number, slopes = state
            slope = y + slopes.sum(0) % 5 - number
            return count + 1, number + 1, slopes.at[number].set(slope @ weights % 3 if width else slope)

        first = 0, jnp.where(skips, 1, 0), jnp.ones((5, *y.shape))
        return lax.while_loop(lambda state: (state[0] < 7) & (state[1] < 5), stage, first)

    args = whole_numbers(rng, 48, 40), np.bool_(skips), whole_numbers(rng, 40, 40)
    assert not loops(ft.jit(fn).lower(*args))
    check(fn, *args, exact=True)


def test_the_selects_of_a_batched_while_loop_are_ours():
    def collatz(n):
        def step(state):
            n, count, seen = state
            return jnp.where(n % 2, 3 * n + 1, n // 2), count + 1, seen.at[count % 6].set(n)

        return lax.while_loop(lambda state: state[0] != 1, step, (n, 0, jnp.zeros(6, int)))

    starts = np.arange(1, 20, dtype=np.int32)
    check(jax.vmap(collatz), starts)
    assert "stablehlo.select" not in ft.jit(jax.vmap(collatz)).lower(starts).as_text()


def test_a_recurrent_weights_gradient_is_one_product_after_the_loop(rng):
    def loss(w, bias, xs):
        return lax.scan(lambda h, x: (jnp.tanh(h @ w + x + bias),) * 2, xs[0], xs)[1].var()

    grad = jax.grad(loss, (0, 1))
    low = lower(grad, (256, 256), (256,), (50, 16, 256))
    for (plan,) in low.stages["emit"].bodies.values():
        assert sum(isinstance(node, Call) for node in plan.graph.nodes) == 1
    check(grad, *(0.2 * rng.standard_normal(shape, np.float32) for shape in ((40, 40), (40,), (6, 9, 40))))


def test_a_branch_that_cannot_run_is_not_compiled():
    assert megabytes(lower(jnp.diagonal, (16384, 16384))) < 1
    low = lower(lambda x: lax.switch(jnp.int32(3) - 2, [jnp.sort, jnp.exp, jnp.sort], x), (64,))
    assert not low.library_calls and len(low.kernels) == 1
    chosen = functools.partial(lax.platform_dependent, cpu=lambda x: x + 1, cuda=lambda x: x + 2, default=jnp.sort)
    assert ft.jit(chosen)(jnp.zeros(2))[0] == jax.jit(chosen)(jnp.zeros(2))[0]


@pytest.mark.parametrize("index", [-1, 0, 1, 2, 7])
def test_small_branches_are_selects_and_others_stay(index, rng):
    def cheap(i, x):
        return lax.switch(i, [lambda x: (x, x / 0), lambda x: (x, x.sum() + x), lambda x: (x, 2 * x)], x)

    def dear(i, x):
        return lax.cond(i > 0, lambda: (x, jnp.sort(x * 2)), lambda: (x, x + jnp.ones(9)))

    x = whole_numbers(rng, 9)
    for fn, count in ((cheap, 0), (dear, 1)):
        check(fn, index, x)
        assert len(loops(ft.jit(fn).lower(index, x), Branch)) == count


def test_effects_run_once_a_trip_and_in_order():
    seen = []

    def goes_on(i):
        jax.debug.callback(lambda i: seen.append(("test", int(i))), i, ordered=True)
        return i < 2

    def step(i):
        lax.cond(i > 0, lambda: jax.debug.callback(lambda: seen.append("second"), ordered=True), lambda: None)
        return i + 1

    ft.jit(lambda: lax.while_loop(goes_on, step, 0))().block_until_ready()
    jax.effects_barrier()
    assert seen == [("test", 0), ("test", 1), "second", ("test", 2)]


def test_complex_carries_and_keys(rng):
    def step(state, x):
        z, key = state
        key, own = jax.random.split(key)
        z = lax.cond(x.real[0] > 0, jnp.fft.fft, jnp.conj, z * x) / 3 + jax.random.uniform(own, (4,))
        return (z, key), z

    z = rng.standard_normal((6, 4)).astype(np.complex64) * (1 + 0.5j)
    fn = lambda z: lax.scan(step, (z[0], jax.random.key(0)), z)[1]  # noqa: E731
    np.testing.assert_allclose(ft.jit(fn, fallback="error")(z), jax.jit(fn)(z), rtol=1e-5)


def test_a_sum_over_the_trips_keeps_the_precision_of_its_carry():
    def fn(xs):
        return lax.scan(
            lambda total, x: (total + x.sum(0).astype(jnp.float16).astype(jnp.float32), None), xs[0, 0] * 0, xs
        )[0]

    np.testing.assert_array_equal(ft.jit(fn)(jnp.full((100, 16, 4), 80.0)), [128_000] * 4)


def test_a_counter_that_wraps_numbers_no_rows():
    def step(carry, _):
        count, rows, total = carry
        return (count + 1, rows + 1, total + rows.T @ rows), None

    def fn(rows):
        return lax.scan(step, (jnp.uint8(0), rows, jnp.zeros((16, 16))), length=300)[0]

    check(fn, jnp.zeros((1, 16)), exact=True)


def test_a_huge_invariant_stays_in_its_loop():
    def fn(points, best):
        return lax.fori_loop(0, 20, lambda _, best: (jnp.sqrt(jnp.abs(points[:, None] - points)) + best).min(1), best)

    vector = jax.ShapeDtypeStruct((50_000,), jnp.float32)
    assert sum(kernel.bytes_written for kernel in ft.jit(fn).lower(vector, vector, target="sm_90").kernels) < 1e8
