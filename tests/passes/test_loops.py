"""Loops as one kernel: by threads, by blocks and by a resident grid."""

import functools
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusetrace as ft
from fusetrace.ir.plan import Launch
from fusetrace.ir.whole_kernels import LoopKernel, Worker
from fusetrace.passes.loops.fuse import fuse_loops
from fusetrace.testing.checker.checking import check_and_lower
from tests.passes.loop_cases import CASES

SMALL_GPU = ft.Target(sm_count=5, threads_per_block=64, shared_bytes_per_block=4096)


def run_by(*workers):
    return ft.Pipeline.default().replace(ft.Pass("loops", functools.partial(fuse_loops, forced=workers)))


def checked(case, **options):
    return check_and_lower(case.fn, case.arguments(), **options)


def workers_of(lowered):
    return {node.worker.value for node in lowered.stages["loops"].nodes if isinstance(node, LoopKernel)}


@pytest.mark.parametrize("name", CASES)
def test_the_cost_model_chooses_the_worker_and_the_values_are_right(name):
    case = CASES[name]
    lowered = checked(case)
    assert workers_of(lowered) == {case.worker}
    assert not {"scan", "while", "cond"} & set(lowered.library_calls)


@pytest.mark.parametrize(
    ("name", "worker"),
    [
        pytest.param(name, worker, marks=[pytest.mark.slow] * (worker is not Worker.GRID), id=f"{name}-{worker.value}")
        for name in CASES
        for worker in Worker
    ],
)
def test_any_worker_can_run_any_loop(name, worker):
    case = CASES[name]
    lowered = checked(case, pipeline=run_by(worker), target=SMALL_GPU)
    assert workers_of(lowered) == {worker.value}


def test_long_rows_of_a_grid_are_folded_in_parts():
    case = CASES["gradient_descent"]._replace(shapes=((9000, 12), (9000,)))
    assert workers_of(checked(case, pipeline=run_by(Worker.GRID))) == {"grid"}


def test_the_work_before_and_after_is_in_the_kernel():
    case = CASES["elementwise_in_reverse"]
    assert len(ft.jit(case.fn).lower(*case.arguments()).kernels) == 1


def test_the_gradient_of_shared_parameters_is_summed_after_the_loop():
    case = CASES["greeks"]
    assert ft.jit(case.fn).lower(*case.arguments()).explain().count("each of 200 independent members has a thread") == 2


@pytest.mark.parametrize(("name", "barriers"), [("jacobi_until_converged", 2), ("branch_on_any", 3)])
def test_a_grid_waits_only_where_threads_read_each_others_values(name, barriers):
    kernels = ft.jit(CASES[name].fn).lower(*CASES[name].arguments()).kernels
    assert sum(kernel.source.count("grid_sync(grid);") for kernel in kernels) <= barriers


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="it is the emulator that finds races")
def test_the_emulator_reports_a_missing_barrier_across_the_grid():
    def without_barriers(plan, _):
        def changed(kernel):
            return replace(kernel, source=kernel.source.replace("grid_sync(grid);", "__syncthreads();"))

        steps = (
            replace(step, kernel=changed(step.kernel)) if isinstance(step, Launch) else step for step in plan.steps
        )
        return replace(plan, steps=tuple(steps))

    pipeline = run_by(Worker.GRID).insert(ft.Pass("fault", without_barriers), after="emit")
    case = CASES["diffusions"]
    with pytest.raises(Exception, match=r"race: .* with no barrier between"):
        ft.jit(case.fn, pipeline=pipeline)(*case.arguments()).block_until_ready()


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda x: jnp.fft.fft(x).real, "the fft at .*test_loops.py.* is XLA's"),
        (lambda x: jnp.tanh(x @ x), "mostly matrix products"),
        (lambda x: x - x.T, "makes elements depend on each other; each trip has so much work"),
    ],
)
def test_explain_says_why_a_loop_is_xlas(step, reason):
    lowered = ft.jit(lambda x: lax.fori_loop(0, 9, lambda _, x: step(x), x)).lower(np.empty((4096, 4096), np.float32))
    assert lowered.library_calls[0] == "scan"
    assert re.search(reason, lowered.explain())


def test_a_users_pass_still_sees_the_bodies():
    seen = []
    pipeline = ft.Pipeline.default().insert(ft.Pass("mine", lambda graph, _: seen.append(1) or graph), after="simplify")
    case = CASES["scalar_recurrence"]
    assert "a pass of your own" in ft.jit(case.fn, pipeline=pipeline).lower(*case.arguments()).explain()
    assert len(seen) == 2


# Callbacks


def test_a_periodic_callback_only_interrupts_the_kernel():
    seen = []

    def fn(x):
        def step(x, i):
            lax.cond(i % 10 == 3, lambda: jax.debug.callback(lambda *v: seen.append(v), i, x[0]), lambda: None)
            return x * 0.5 + i, x.copy()

        return lax.scan(step, x, jnp.arange(35))

    x = np.arange(40, dtype=np.float32)
    ours, theirs = jax.block_until_ready((ft.jit(fn)(x), jax.jit(fn)(x)))
    jax.effects_barrier()
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)
    assert sorted((int(i), float(x)) for i, x in seen) == sorted([(i, ours[1][i, 0]) for i in (3, 13, 23, 33)] * 2)
    assert "those between are one kernel" in ft.jit(fn).lower(x).explain()
    assert any("loop" in kernel.name for kernel in ft.jit(fn).lower(x).kernels)


@pytest.mark.parametrize("worker", Worker, ids=lambda each: each.value)
@pytest.mark.parametrize("limit", [1e9, 50.0])
def test_a_callback_that_depends_on_the_data_runs_only_if_it_is_reached(limit, worker):
    seen = []

    def halved(x):
        seen.append(float(x.max()))
        return x / 2

    def fn(x, limit):
        def step(_, x):
            return lax.cond((x > limit).any(), lambda: jax.pure_callback(halved, x, x), lambda: x) + 7

        return lax.fori_loop(0, 4, step, x)

    x, jitted = np.arange(40, dtype=np.float32), ft.jit(fn, pipeline=run_by(worker))
    assert workers_of(jitted.lower(x, limit)) == {worker.value}
    ours = np.asarray(jitted(x, limit))
    assert seen == ([53.0] if limit == 50 else [])
    np.testing.assert_array_equal(ours, (x + 14) / 2 + 14 if limit == 50 else x + 28)


@pytest.mark.parametrize(
    "step",
    [lambda c, s: c * 1.5 + s, lambda c, s: c + c + s, lambda c, s: (c + 1) / s],
    ids=["scaled", "doubled", "divided"],
)
def test_a_sum_that_cancels_is_taken_before_the_carry_grows(step):
    transfers = np.tile(np.arange(32, dtype=np.float32) * 2 - 31, (300, 1))

    def balance(transfers):
        return lax.scan(lambda c, row: (step(c, row.sum()), None), 0.0, transfers)[0]

    np.testing.assert_array_equal(ft.jit(balance, fallback="error")(transfers), jax.jit(balance)(transfers))


@pytest.mark.parametrize("worker", [Worker.BLOCK, Worker.GRID])
def test_one_thread_sets_a_few_elements_whose_indices_may_repeat(worker):
    def relax(x, fixed):
        return lax.fori_loop(0, 9, lambda _, x: (x + jnp.roll(x, 1)).at[fixed].set(0.0), x)

    x, fixed = np.arange(100, dtype=np.float32), np.arange(24) * 7 % 20
    assert workers_of(check_and_lower(relax, (x, fixed), pipeline=run_by(worker))) == {worker.value}


@pytest.mark.parametrize("length", [37, 40])
def test_atomics_on_bytes_stay_within_their_array(length):
    def search(seen, edges):
        return lax.fori_loop(0, 9, lambda _, seen: seen.at[edges].max(seen[::-1]), seen)

    check_and_lower(search, (np.arange(length) == 3, np.arange(length) * 5 % 31))


def test_a_branch_in_an_arm_may_overwrite_what_was_stored_before_both():
    def loss(x, mask, number, flag, arm):
        rest, signs, everywhere = number % 4, mask.astype(jnp.float32), number.astype(jnp.float32)

        def nested(x):
            return lax.cond(rest % 2 == 0, lambda y: jnp.where(mask, y, x + 1), lambda y: y.at[1:].set(y[:-1]), x)

        arms = [nested, lambda own: x * jnp.sign(signs) - own, lambda own: everywhere + own * (flag == 1)]
        return jnp.square(lax.pad(lax.switch(arm, arms, x), rest.astype(jnp.float32), [(4, -1, 0), (0, 0, 0)])).sum()

    x = np.broadcast_to(np.arange(384, dtype=np.float32)[:, None] % 7, (384, 32))
    target = ft.Target(sm_count=2, threads_per_sm=128, threads_per_block=64, l2_bytes=65536, bytes_per_us=300.0)
    check_and_lower(jax.value_and_grad(loss), (x, x > 2, *np.int32([5, 1, 0])), target=target)
