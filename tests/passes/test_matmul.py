"""Matrix products on tensor cores: their values, on both instruction sets."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusetrace as ft
from fusetrace.passes.matmul.search import ranked_matmuls
from tests.passes.matmul_cases import CASES, TARGETS, f32, small_integers, wide


def assert_exact(got, wanted):
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_array_equal(np.asarray(ours, np.float64), np.asarray(theirs, np.float64))


def on_the_cpu(fn, arguments):
    return jax.jit(fn, compiler_options={"xla_allow_excess_precision": False})(
        *jax.device_put(arguments, jax.devices("cpu")[0])
    )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CASES)
def test_products_of_small_integers_are_exact(name, target):
    case = CASES[name]
    arguments = case.arguments()
    # The two products of a gradient would otherwise be one chain.
    pipeline = ft.Pipeline.default().replace(ft.Pass("chains", lambda graph, target: graph))
    jitted = ft.jit(case.fn, pipeline=pipeline, matmul="fusetrace", target=TARGETS[target], fallback="error")
    lowered = jitted.lower(*arguments)
    assert set(lowered.library_calls) <= {"scan"}
    assert any("matmul" in kernel.name for kernel in lowered.kernels)
    assert_exact(jitted(*arguments), on_the_cpu(case.fn, arguments))
    if target == "wgmma" and case.kernels:
        assert len(lowered.kernels) == case.kernels


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["residual", "column_sums", "int8_weights", "nibbles_along_the_sum", "f32_tn"])
def test_other_tiles_give_the_same_values(name, target):
    case, gpu = CASES[name], TARGETS[target]
    arguments = case.arguments()
    lowered, wanted = ft.jit(case.fn, matmul="fusetrace", target=gpu).lower(*arguments), on_the_cpu(case.fn, arguments)
    number, segment = next(
        pair for pair in enumerate(lowered.stages["schedule"].segments()) if pair[1].work.schedule.tiles
    )
    ranked = ranked_matmuls(segment.work.contiguity, gpu, margin=4)
    kinds = {(each.schedule.tiles.is_swapped, each.schedule.tiles.warps): each.schedule for each in ranked}
    assert len(kinds) > 1
    for schedule in list(kinds.values())[:4]:
        assert_exact(lowered.reschedule({number: schedule}).compile()(*arguments), wanted)


def test_a_fold_over_the_batch_fetches_both_operands_for_each_of_its_products(rng):
    """Stages that hold whole tiles may keep an operand, but only along an axis that it lacks."""

    def fn(x, y):
        product = wide(x, y)
        return lax.reduce((product, ~product), (0, 0), lambda a, b: (a[0] ^ b[0], a[1] | b[1]), (0,))

    arguments = [small_integers(rng, shape, jnp.int8) for shape in ((8, 9, 1024), (8, 1024, 12))]
    target = ft.Target(sm_count=16, shared_bytes_per_block=101376, bytes_per_us=300.0)
    jitted = ft.jit(fn, matmul="fusetrace", target=target)
    (segment,) = jitted.lower(*arguments).stages["schedule"].segments()
    schedule = segment.work.schedule
    assert schedule.tiles.stages % schedule.tilings[-1].step == 0
    assert_exact(jitted(*arguments), on_the_cpu(fn, arguments))


def test_an_epilogue_that_crosses_tiles_takes_each_only_once(rng):
    """The minimum of the padding ends before the loop over tiles, and the gradient's counts then need another loop."""

    def loss(x, u, v):
        padded = lax.pad(wide(x, u.T) - wide(x, v.T), jnp.ones((), f32), [(-1, 0, 0), (0, -1, 1)])
        return jnp.square(padded.min(0)).sum()

    arguments = [small_integers(rng, (rows, 64), f32) for rows in (64, 192, 192)]
    target = ft.Target(sm_count=3, shared_bytes_per_block=101376, bytes_per_us=3e4, warpgroup_products=False)
    fn = jax.value_and_grad(loss, (0, 1, 2))
    got = ft.jit(fn, matmul="fusetrace", target=target, fallback="error")(*arguments)
    assert got[0] == on_the_cpu(fn, arguments)[0]
