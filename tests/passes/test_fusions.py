"""Programs near the workloads read their data once too, and are right."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fusetrace as ft
from fusetrace.ir.nodes import Reduce
from fusetrace.runtime import nvrtc
from fusetrace.runtime.backends import resolve_backend, target_for
from fusetrace.testing import check

BF16, F32 = jnp.bfloat16, jnp.float32


def losses(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(F32), labels)


def masked_loss(logits, labels):
    return (losses(logits, labels) * (labels > 0)).sum() / (labels > 0).sum()


def padded_rows(x):
    inner = x[:, 1:].astype(F32)
    return jnp.pad(jax.nn.softmax(inner), ((0, 0), (1, 0), (0, 0))), inner.max(2), inner.sum()


def tokens(batch, length, vocabulary):
    return [((batch, length, vocabulary), BF16), ((batch, length), jnp.int32)]


# (function, its arguments on a GPU, and on the emulator)
PROGRAMS = {
    "next-token loss": (
        jax.value_and_grad(lambda logits, labels: losses(logits[:, :-1], labels[:, 1:]).mean()),
        tokens(8, 1024, 32_000),
        tokens(2, 9, 40),
    ),
    "masked loss": (jax.value_and_grad(masked_loss), tokens(8, 1024, 32_000), tokens(2, 9, 600)),
    "rows padded in front": (padded_rows, [((8, 1024, 4096), BF16)], [((3, 8, 40), BF16)]),
    "six pieces": (
        lambda *xs: jax.nn.softmax(jnp.concatenate(xs, 1)),
        [((100_000, 64), F32)] * 6,
        [((5, 32), F32)] * 6,
    ),
    "a count beside a variance": (
        lambda x: (x.max(0), x.var(0), jnp.isnan(x).sum(0)),
        [((1 << 20, 128), F32)],
        [((300, 8), F32)],
    ),
    "colours to planes": (
        lambda x: (x / 255).transpose(0, 3, 1, 2).astype(BF16),
        [((512, 224, 224, 3), jnp.uint8)],
        [((2, 7, 16, 3), jnp.uint8)],
    ),
    "planes to reversed colours": (
        lambda x: x.transpose(0, 2, 3, 1)[..., ::-1],
        [((512, 3, 224, 224), BF16)],
        [((2, 3, 7, 9), BF16)],
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_reads_its_data_once_in_whole_vectors(name):
    fn, types, _ = PROGRAMS[name]
    args = [jax.ShapeDtypeStruct(*each) for each in types]
    low = ft.jit(fn, fallback="error").lower(*args, target="sm_90")
    arrays = jax.tree.leaves((args, jax.eval_shape(fn, *args)))
    least = sum(math.prod(each.shape) * each.dtype.itemsize for each in arrays)
    assert sum(kernel.bytes_read + kernel.bytes_written for kernel in low.kernels) < 1.01 * least
    heaviest = max((segment.work for segment in low.stages["index"].segments()), key=lambda w: w.scheduled.microseconds)
    large = [window for window in heaviest.vectors if window.buffer.size > 1e6 and len(window.elements) > 0]
    if name == "planes to reversed colours":
        # If a thread wrote more than one vector of the interleaved array, each store would fill only parts of sectors.
        assert max(window.span * window.buffer.dtype.bits for window in large) == 96
    else:
        assert large and all(window.width * window.buffer.dtype.bits == 128 for window in large)


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_is_right(name, rng):
    fn, _, types = PROGRAMS[name]
    check(fn, *(jnp.asarray(rng.uniform(0, 5, shape), dtype) for shape, dtype in types))


@pytest.mark.parametrize("l2_bytes, order", [(1 << 21, ["a1", "a0"]), (1 << 30, ["a0", "a1"])])
def test_rows_that_share_a_large_table_run_together_if_it_would_leave_the_cache(l2_bytes, order, rng):
    def fn(x, table):
        return jax.nn.softmax(x + table)

    args = [jnp.asarray(rng.standard_normal(shape), F32) for shape in ((5, 300, 1000), (300, 1000))]
    target = replace(target_for(resolve_backend("auto")), l2_bytes=l2_bytes)
    (schedule,) = ft.jit(fn).lower(*args, target=target).schedules
    assert [axis.name for axis in schedule.tilings[1].axes] == order
    check(fn, *args, target=target)


def test_a_reduction_is_left_in_parts_beside_a_result_with_more_axes(rng):
    def fn(wide, x):
        return x - wide, x * (x * x).sum((0, 1), keepdims=True)

    args = [jnp.asarray(rng.standard_normal(shape), F32) for shape in ((3, 8, 4, 8, 2), (8, 4, 8, 1))]
    check(fn, *args, target=replace(target_for(resolve_backend("auto")), bytes_per_us=300.0))


def test_the_scheduler_finds_what_the_segmenter_counted_on(rng):
    def fn(x, scale):
        return jnp.square((scale * jax.lax.pad(x.argmin(0), 1, [(1, 1, 1)])).astype(F32)).sum()

    small = {"sm_count": 1, "threads_per_sm": 512, "threads_per_block": 256, "cluster_size": 2, "l2_bytes": 65536}
    target = replace(target_for(resolve_backend("auto")), shared_bytes_per_block=4096, **small)
    check(fn, jnp.asarray(rng.standard_normal((16, 64)), F32), jnp.int32(3), target=target)


def test_a_constant_that_many_kernels_need_gets_none_of_its_own():
    def fn(x, w):
        for _ in range(10):
            x = (x - x.mean(-1, keepdims=True)) @ w
        return x

    specs = jax.ShapeDtypeStruct((4096, 768), F32), jax.ShapeDtypeStruct((768, 768), F32)
    assert len(ft.jit(fn).lower(*specs, target="sm_90").kernels) == 10


def test_long_rows_of_pairwise_terms_are_computed_once_for_their_log_sum_exp(rng):
    def fn(x, y):
        return jax.nn.logsumexp(-jnp.square(x[:, None] - y).sum(-1), axis=1)

    x, y = (rng.standard_normal((count, 3), np.float32) for count in (5, 1100))
    check(fn, x, y)
    reducers = {
        node.reducer.name for node in ft.jit(fn).lower(x, y).stages["reductions"].nodes if isinstance(node, Reduce)
    }
    assert "max_and_sum_exp" in reducers and "max" not in reducers


@pytest.mark.nvrtc
def test_a_prefetch_leaves_room_for_what_a_row_shares():
    specs = jax.ShapeDtypeStruct((8, 200_000), F32), jax.ShapeDtypeStruct((200_000, 64), F32)
    for kernel in ft.jit(jnp.dot).lower(*specs, target=ft.Target(bytes_per_us=4.37e6)).kernels:
        assert not nvrtc.resources(kernel.source, "sm_90")[kernel.name].spill_store_bytes
