"""Every kind of schedule gives the right values, whichever the cost model would have preferred."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusetrace as ft
from fusetrace.ir.program import Rejected
from fusetrace.ir.schedule import folded_by
from fusetrace.ir.section import FoldValue, Store
from fusetrace.passes.manager import run_passes
from fusetrace.passes.schedule.keep import row_values
from fusetrace.passes.schedule.legality import check_schedule
from fusetrace.passes.schedule.search import ranked_schedules
from fusetrace.pipeline import PIPELINE
from fusetrace.runtime.backends import resolve_backend, target_for
from fusetrace.runtime.execute import execute
from fusetrace.testing import check
from fusetrace.testing.checker.oracle import Oracle

BF16, F32 = jnp.bfloat16, jnp.float32


def small_target(**changes):
    """A GPU on which arrays of a few thousand elements are large."""
    real = target_for(resolve_backend("auto"))
    small = {
        "sm_count": 32,
        "cluster_size": 2,
        "threads_per_block": 128,
        "threads_per_sm": 256,
        "registers_per_sm": 16384,
    }
    return replace(real, **small | {"bytes_per_us": 3e3} | changes)


def softmax(x):
    return jax.nn.softmax(x.astype(F32)).astype(x.dtype)


def normalise(x, axes):
    x = x.astype(F32)
    return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)


def layer_norm_backward(dy, x, w):
    return jax.vjp(lambda x, w: (normalise(x, -1) * w).astype(x.dtype), x, w)[1](dy)


def quantise(x):
    blocks = normalise(x, -1).reshape(len(x), -1, 32)
    scale = jnp.abs(blocks).max(2)
    return (blocks / scale[..., None]).reshape(x.shape).astype(jnp.float8_e4m3fn), scale


def traits(scheduled):
    schedule = scheduled.schedule
    folds = [folded_by(schedule, fold) for _, fold in scheduled.section.of_kind(FoldValue)]
    folded = [schedule.tilings[number] for numbers in folds for number in numbers]
    present = {
        "cluster": schedule.cluster > 1,
        "serial": any(tiling.step > 1 for tiling in schedule.tilings),
        "shared": schedule.keep_in_shared,
        "staged": bool(schedule.staged),
        "shifted": schedule.align_to is not None,
        "prefetch": schedule.prefetch,
        "partial": any(tiling.block > 1 for tiling in folded),
        "register tile": sum(tiling.lane > 1 for tiling in schedule.tilings) > 1,
        "odd threads": any(tiling.thread & (tiling.thread - 1) for tiling in folded),
        "interleaved": any(set(numbers) == {0, 2} and schedule.tilings[1].thread > 1 for numbers in folds),
        "vectors": any(tiling.lane > 1 for tiling in schedule.tilings),
    }
    return frozenset(name for name, is_present in present.items() if is_present)


def one_of_each_kind(contiguity, target):
    kinds = {}
    for scheduled in ranked_schedules(contiguity, target, breadth=1000):
        if np.isfinite(scheduled.microseconds):
            kinds.setdefault(traits(scheduled), scheduled)
    return list(kinds.values())


# (function, shapes, dtype, the traits that some schedule must have)
PROGRAMS = {
    "softmax": (softmax, [(3, 4096)], BF16, {"cluster", "serial", "shared", "vectors"}),
    "odd softmax": (softmax, [(3, 4099)], BF16, {"cluster", "shifted", "shared"}),
    "short odd softmax": (softmax, [(301, 13)], BF16, {"staged"}),
    "layer norm backward": (layer_norm_backward, [(67, 512), (67, 512), (512,)], BF16, {"prefetch", "partial"}),
    "odd layer norm backward": (layer_norm_backward, [(130, 261), (130, 261), (261,)], BF16, {"prefetch", "partial"}),
    "batch norm": (lambda x: normalise(x, 0).astype(x.dtype), [(2500, 24)], BF16, {"serial", "vectors"}),
    "group norm": (lambda x: normalise(x, (1, 3)), [(2, 50, 3, 20)], F32, {"odd threads", "interleaved"}),
    "norm and quantise": (quantise, [(3, 2048)], BF16, {"cluster", "serial"}),
    "column sum": (lambda x: x.sum(0, dtype=F32), [(900, 77)], BF16, {"partial", "serial"}),
    "variance": (lambda x: x.var(), [(150_001,)], F32, {"partial"}),
    "argmax": (lambda x: x.argmax(1), [(5, 3001)], BF16, {"shifted", "serial"}),
    "transpose": (lambda x: x.T, [(72, 136)], BF16, {"staged", "register tile"}),
    "odd transpose": (lambda x: x.swapaxes(1, 2) + 1, [(2, 37, 91)], BF16, {"staged"}),
    "misaligned slices": (lambda x: x[:, 1:] - x[:, :-1], [(9, 203)], BF16, {"shifted", "vectors"}),
    "row scan": (lambda x: x.cumsum(1), [(6, 1501)], F32, {"serial", "prefetch", "shifted"}),
    "column scan": (lambda x: lax.cummax(x, 0, reverse=True), [(60, 132)], F32, {"serial"}),
}


SLOW_PROGRAMS = ("odd layer norm backward", "group norm", "batch norm")


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[pytest.mark.slow] * (each in SLOW_PROGRAMS)) for each in PROGRAMS]
)
def test_every_kind_of_schedule_gives_the_same_values(name, rng):
    fn, shapes, dtype, wanted = PROGRAMS[name]
    args = [jnp.asarray(rng.standard_normal(shape) + 0.5, dtype) for shape in shapes]
    target, oracle = small_target(), Oracle(fn, args)
    graph = ft.jit(fn, fallback="error").lower(*args, target=target).stages["trace"]
    tree = jax.tree.structure(jax.eval_shape(fn, *args))
    kinds = {}

    def run(choice):
        def pick(contiguity):
            options = kinds.setdefault(contiguity, None) or one_of_each_kind(contiguity, target)
            kinds[contiguity] = options
            return options[choice % len(options)]

        forced = lambda program, _: program.map(pick)  # noqa: E731
        passes = [replace(step, run=forced) if step.name == "schedule" else step for step in PIPELINE]
        stages = run_passes([step for step in passes if step.name != "bundle"], graph, target, verify=True)
        results = jax.jit(lambda *args: execute(stages["emit"], args, resolve_backend("auto")))(*args)
        assert oracle.objection(tree.unflatten(results)) is None, stages["schedule"]

    run(0)
    for choice in range(1, max(map(len, kinds.values()))):
        run(choice)
    assert wanted <= {trait for options in kinds.values() for each in options for trait in traits(each)}


def test_an_illegal_schedule_is_refused_with_the_reason():
    low = ft.jit(softmax).lower(jax.ShapeDtypeStruct((64, 4096), BF16), target="sm_90")
    (segment,) = low.stages["schedule"].segments()
    section, schedule = segment.work.section, segment.work.schedule
    row, *rest = schedule.tilings

    def refusal(**changes):
        return check_schedule(section, replace(schedule, tilings=(replace(row, **changes), *rest)), ft.Target())

    assert refusal() is None
    for changes, words in [
        ({"thread": 1, "rep": 1}, "cover only"),
        ({"thread": 2048}, "threads"),
        ({"step": 10**400}, "more steps than"),
        ({"rank": 16}, "cluster"),
        ({"block": 2}, "2 parts"),
    ]:
        rejected = refusal(**changes)
        assert isinstance(rejected, Rejected) and words in rejected.reason


@pytest.mark.parametrize("in_shared", [False, True])
def test_any_value_of_a_row_may_be_kept(in_shared, rng):
    def fn(table, positions):
        rows = jnp.tril(table.at[positions].get(mode="clip"), 60)
        return rows - rows.max(1, keepdims=True)

    args = jnp.asarray(rng.standard_normal(50), F32), jnp.asarray(rng.integers(0, 50, (3, 100)))
    low = ft.jit(fn).lower(*args)
    (segment,) = low.stages["schedule"].segments()
    columns, rows = (tiling.axes for tiling in low.schedules[0].tilings)
    tilings = ft.Tiling(columns, step=2 if in_shared else 1, rep=4, thread=32), ft.Tiling(rows, block=3)
    for value_id in row_values(segment.work.contiguity.broadcast):
        if not isinstance(segment.work.section.values[value_id], Store):
            schedule = ft.Schedule(tilings, kept=(value_id,), keep_in_shared=in_shared)
            np.testing.assert_array_equal(low.reschedule({0: schedule}).compile()(*args), fn(*args))


@pytest.mark.parametrize("piece", ["step", "block", "rep", "thread", "lane"])
def test_equal_updates_of_one_element_all_count(piece):
    def fn(counts, position, amount):
        return counts.at[jnp.broadcast_to(position, (8,))].add(amount)

    args = jnp.arange(5), jnp.int32(3), jnp.int32(10)
    low = ft.jit(fn).lower(*args)
    number, (tiling,) = len(low.schedules) - 1, low.schedules[-1].tilings
    assert tiling.extent == 8
    edited = low.reschedule({number: ft.Schedule((ft.Tiling(tiling.axes, **{piece: 8}),))})
    np.testing.assert_array_equal(edited.compile()(*args), [0, 1, 2, 83, 4])


def test_a_tile_is_read_no_further_than_it_is_written():
    x = jnp.arange(2)
    low = ft.jit(lambda x: x + 1).lower(x)
    overshooting = ft.Schedule((ft.Tiling(low.schedules[0].tilings[0].axes, rep=4),), staged=(0,))
    np.testing.assert_array_equal(low.reschedule({0: overshooting}).compile()(x), [1, 2])


@pytest.mark.parametrize("steps", [1000, 1024])
def test_a_long_serial_loop_keeps_its_sum_accurate(steps, rng):
    def fn(x):
        return jnp.square(x.astype(F32)).sum(1)

    x = jnp.asarray(rng.uniform(0.5, 1.5, (3, 32 * steps)), BF16)
    low = ft.jit(fn).lower(x, target=replace(small_target(), sm_count=1, bytes_per_us=3e6))
    row, rows = (tiling.axes for tiling in low.schedules[0].tilings)
    looping = ft.Schedule((ft.Tiling(row, step=steps, thread=32), ft.Tiling(rows, block=3)))
    results = low.reschedule({0: looping}).compile()(x)
    np.testing.assert_allclose(results, np.square(np.asarray(x, np.float64)).sum(1), rtol=5e-7)


def test_the_last_resort_keeps_a_long_sum_accurate(rng):
    x = jnp.asarray(rng.uniform(0, 1, (3, 2, 40_001)), F32)
    starved = replace(target_for(resolve_backend("auto")), registers_per_sm=1024)
    check(lambda x: (x * x).sum((1, 2)), x, target=starved)


def _in_a_loop(fn, x, steps):
    """The result of `fn` when one warp takes each row in that many steps."""
    low = ft.jit(fn).lower(x, target=replace(small_target(), sm_count=1, bytes_per_us=3e6))
    row, rows = (tiling.axes for tiling in low.schedules[0].tilings)
    looping = ft.Schedule((ft.Tiling(row, step=steps, thread=32), ft.Tiling(rows, block=len(x))))
    return low.reschedule({0: looping}).compile()(x)


@pytest.mark.parametrize("steps", [129, 256, 20_000])
def test_a_sum_of_equal_terms_does_not_drift(steps):
    x = np.full((2, 32 * steps), 0.1, np.float32)
    np.testing.assert_allclose(_in_a_loop(lambda x: x.sum(1), x, steps), x.sum(1, np.float64), rtol=8e-7)


@pytest.mark.parametrize(("shape", "axis"), [((1, 99_000), 1), ((3000, 32), 0)])
def test_a_cumulative_sum_of_equal_terms_does_not_drift(shape, axis):
    check(lambda x: x.cumsum(axis), np.full(shape, 0.1, np.float32), target=replace(small_target(), sm_count=2))


@pytest.mark.parametrize("fold", [np.sum, np.cumsum])
def test_compensation_keeps_infinities_and_nans(fold):
    x = np.ones((4, 32 * 200), np.float32)
    x[0, 100], x[1, 100], x[2, 100], x[2, 5000], x[3, 3000] = np.inf, -np.inf, np.inf, -np.inf, np.nan
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(_in_a_loop(lambda x: fold(x, 1), x, 200), fold(x, 1))
