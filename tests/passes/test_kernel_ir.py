"""The kernel IR: what lowering leaves open, what each later pass settles, and what the verifier refuses."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusetrace as ft
from fusetrace.ir.dtypes import I32
from fusetrace.ir.kernel import ops
from fusetrace.ir.kernel.values import Layout, Space
from fusetrace.ir.kernel.verifier import verify_routine
from fusetrace.ir.plan import PRELUDE_END
from fusetrace.ir.verifier import VerificationError
from fusetrace.passes.verify import verify_synchronised

TARGET = ft.Target()


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def routines(fn, shape, tilings, **settings):
    """By stage, the routine of a one-kernel function whose tilings have these pieces."""
    low = ft.jit(fn).lower(f32(*shape), target=TARGET)
    (schedule,) = low.schedules
    tiled = tuple(ft.Tiling(old.axes, **pieces) for old, pieces in zip(schedule.tilings, tilings, strict=True))
    stages = low.reschedule({0: replace(schedule, tilings=tiled, **settings)}).stages
    return {name: next(stages[name].segments()).work for name in ("lower", "prefetch", "shared_memory", "barriers")}


def of_kind(routine, kind):
    return [op for op in ops.walk(routine.body) if isinstance(op, kind)]


def scopes(routine):
    return [barrier.scope.value for barrier in of_kind(routine, ops.BarrierOp)]


def centred(x):
    return x - x.max(1, keepdims=True)


def rows_of(threads, **pieces):
    return routines(centred, (8, 1024), [{"thread": threads, "lane": 4, **pieces}, {"block": 8}])


def test_a_fold_within_a_warp_needs_no_shared_memory():
    routine = rows_of(32, rep=8)["barriers"]
    assert (routine.shared_bytes, scopes(routine)) == (0, [])


def test_each_pass_settles_one_thing_about_a_fold_across_warps():
    stages = rows_of(256)
    assert [op.via for op in of_kind(stages["lower"], ops.ReduceOp)] == [None] and not stages["lower"].allocations
    assert [op.via for op in of_kind(stages["shared_memory"], ops.ReduceOp)] == [ops.Via.SHUFFLES, ops.Via.SLOTS]
    assert (stages["shared_memory"].shared_bytes, scopes(stages["shared_memory"])) == (8 * 4, [])
    assert scopes(stages["barriers"]) == ["block"]


def test_a_block_stores_to_its_cluster_only_after_the_others_have_started():
    routine = rows_of(64, rank=4)["barriers"]
    assert scopes(routine) == ["cluster arrive", "cluster wait", "cluster"]
    assert [value.space for value, _ in routine.allocations] == [Space.CLUSTER]


def test_independent_folds_share_a_barrier():
    def scaled(x):
        return x / (x.max(1, keepdims=True) - x.min(1, keepdims=True))

    assert scopes(routines(scaled, (8, 1024), [{"thread": 256, "lane": 4}, {"block": 8}])["barriers"]) == ["block"]


@pytest.mark.parametrize(("fn", "barriers"), [(centred, 2), (lambda x: centred(jnp.sin(centred(x))), 2)])
def test_a_loop_ends_with_a_barrier_only_if_its_next_trip_could_overtake(fn, barriers):
    assert len(scopes(routines(fn, (8, 1024), [{"thread": 256, "lane": 4}, {"step": 8}])["barriers"])) == barriers


def test_prefetched_loads_become_carries():
    stages = routines(centred, (8, 1024), [{"thread": 256, "lane": 4}, {"step": 8}], prefetch=True)
    (before,), (after,) = (of_kind(stages[name], ops.LoopOp) for name in ("lower", "prefetch"))
    assert (before.depth, before.carries) == (2, ())
    assert (after.depth, after.carries) == (1, (of_kind(stages["lower"], ops.LoadOp)[0].result,))
    assert len(of_kind(stages["prefetch"], ops.LoadOp)) == 2


def test_it_prints_its_types_its_layouts_and_its_spaces():
    text = str(rows_of(256)["barriers"])
    assert "packed f32[y_block<8, x_thread<256, element<4] = load %in0[" in text
    assert "state<max>[address<8] in shared at byte 0" in text and "barrier block" in text


def changed(routine, kind, change):
    def in_body(body):
        for op in body:
            op = replace(op, body=tuple(in_body(op.body))) if isinstance(op, ops.RegionOp) else op
            yield from change(op) if isinstance(op, kind) else [op]

    return replace(routine, body=tuple(in_body(routine.body)))


@pytest.mark.parametrize(
    ("kind", "change", "complaint"),
    [
        (ops.LoadOp, lambda op: [], "is not defined here"),
        (ops.LoadOp, lambda op: [op, op], "defined twice"),
        (ops.LoadOp, lambda op: [replace(op, index=op.index + 1)], "not aligned"),
        (ops.MapOp, lambda op: [replace(op, results=(replace(op.result, element=I32),))], "another type"),
        (ops.MapOp, lambda op: [replace(op, results=(replace(op.result, layout=Layout()),))], "lacks the digit"),
        (ops.MapOp, lambda op: [replace(op, operands=op.operands[:1])], "does not take"),
        (ops.MapOp, lambda op: [op, ops.BarrierOp(scope=ops.Scope.BLOCK)], "straight-line"),
        (ops.UnrolledOp, lambda op: op.body, "no loop runs over"),
    ],
)
def test_the_verifier_refuses(kind, change, complaint):
    with pytest.raises(VerificationError, match=complaint):
        verify_routine(changed(rows_of(256)["lower"], kind, change))


def test_a_missing_barrier_is_refused():
    with pytest.raises(VerificationError, match="a barrier is missing"):
        verify_synchronised(changed(rows_of(256)["barriers"], ops.BarrierOp, lambda op: []), TARGET)


def shuffled(steps):
    def fn(x):
        for step in range(steps):
            x = x.reshape([(6, 35), (14, 15), (10, 21)][step % 3]).T
        return x.ravel() + 1

    return fn


def test_a_chain_of_reshapes_and_transposes_grows_linearly():
    short, long = (ft.jit(shuffled(steps)).lower(f32(210), target=TARGET).kernels for steps in (12, 48))
    lengths = [sum(len(kernel.source.partition(PRELUDE_END)[2]) for kernel in kernels) for kernels in (short, long)]
    assert lengths[1] < 6 * lengths[0]
    x = np.arange(210, dtype=np.float32)
    np.testing.assert_array_equal(ft.jit(shuffled(24))(x), shuffled(24)(x))  # XLA takes too long to compile it.


def test_a_cluster_loads_its_weights_before_it_waits():
    def fn(x, weight):
        return centred(x) * weight

    x, weight = np.arange(8 * 1024, dtype=np.float32).reshape(8, 1024), np.arange(1024, dtype=np.float32)
    low = ft.jit(fn).lower(x, weight, target=TARGET)
    (schedule,) = low.schedules
    row, rows = (tiling.axes for tiling in schedule.tilings)
    tilings = ft.Tiling(row, rank=4, thread=64, lane=4), ft.Tiling(rows, block=8)
    low = low.reschedule({0: replace(schedule, tilings=tilings)})
    (segment,) = low.stages["barriers"].segments()
    kinds = [type(op) for op in ops.walk(segment.work.body)]
    last_barrier = max(number for number, kind in enumerate(kinds) if kind is ops.BarrierOp)
    assert kinds[:last_barrier].count(ops.LoadOp) >= 2
    assert all(op.operands[0].space is not Space.GLOBAL for op in of_kind(segment.work, ops.LoadOp)[2:])
    np.testing.assert_array_equal(low.compile()(x, weight), fn(x, weight))
