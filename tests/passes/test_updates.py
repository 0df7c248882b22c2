"""Updates in place, and scatters: their values, and how much they move."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Spec
from jax import lax

import fusetrace as ft
from fusetrace.ir.nodes import Scatter
from fusetrace.passes import in_place
from fusetrace.testing import check


def paged(cache, slots, rows):
    return cache.reshape(-1, cache.shape[-1]).at[slots].set(rows).reshape(cache.shape)


def paged_and_read(cache, slots, rows):
    flat = cache.reshape(-1, cache.shape[-1]).at[slots].set(rows)
    return flat.reshape(cache.shape), flat[slots + 1]


def one_layer(cache, slots, rows):
    layer = cache[2].at[slots % 8].set(rows[:1])
    return cache.at[2].set(layer), layer[:2].sum(0)


def layer_in_a_loop(cache, slots, rows):
    def write(i, cache):
        layer = lax.dynamic_update_slice(lax.dynamic_index_in_dim(cache, i, keepdims=False), rows, (slots[i], 0))
        return lax.dynamic_update_index_in_dim(cache, layer, i, 0)

    return lax.fori_loop(0, 3, write, cache)


def boundaries(grid, slots, rows):
    def step(_, u):
        return u.at[0, 0].set(u[0, 1]).at[-1, -1].set(u[-1, -2]).at[1, 2, :8].add(u[0, 0, :8])

    return lax.fori_loop(0, 3, step, grid)


def old_value_afterwards(x, slots, rows):
    old, new = x[1, slots[0] % 8], x.at[1, slots[0] % 8].set(rows[0])
    return new, new[1, 0] - old


UPDATES = {
    "a constant index": lambda x, slots, rows: x.at[0, 3].set(rows[0]),
    "a carry": lambda x, slots, rows: lax.scan(lambda c, _: (c.at[0, 0, 0].add(1), None), x, length=9)[0],
    "a constant index of a reshape": lambda x, slots, rows: x.ravel().at[5:9].mul(3).reshape(x.shape),
    "a masked update": lambda x, slots, rows: jnp.where(slots[0] > 2, x.at[slots[1] % 4, 1].set(rows[1]), x),
    "a layer at a run-time index": lambda x, slots, rows: x.at[slots[0]].set(x[slots[0]].at[slots[1] % 8].add(rows[0])),
    **{fn.__name__: fn for fn in (paged, paged_and_read, one_layer, layer_in_a_loop, boundaries, old_value_afterwards)},
}


@pytest.mark.parametrize("name", UPDATES)
def test_an_update_moves_only_what_it_changes(name, rng):
    specs = Spec((64, 4096, 1024), jnp.float32), Spec((4,), jnp.int32), Spec((4, 1024), jnp.float32)
    low = ft.jit(UPDATES[name], donate_argnums=0).lower(*specs, target="sm_90")
    assert sum(kernel.bytes_read + kernel.bytes_written for kernel in low.kernels) < 1e6
    assert "old values are needed too" not in low.explain()
    x, rows = (rng.integers(-9, 9, shape).astype(np.float32) for shape in ((4, 16, 1024), (4, 1024)))
    check(UPDATES[name], x, np.int32([3, 9, 1, 12]), rows, exact=True)


def test_an_update_that_is_read_whole_at_once_is_fused_instead():
    low = ft.jit(lambda x: x.at[0].set(0) * 2).lower(Spec((1024, 1024), jnp.float32))
    assert len(low.kernels) == 1 and not any(isinstance(node, Scatter) for node in low.stages["updates"].nodes)


@pytest.mark.parametrize("width", [6, 40])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int32", "uint8"])
def test_rows_are_scattered_a_vector_at_a_time(dtype, width, rng):
    def fn(x, repeated, distinct, rows):
        alone = x.at[distinct]
        return (
            x.at[repeated].add(rows),
            x.at[repeated].max(rows),
            alone.set(rows, unique_indices=True),
            alone.multiply(rows, unique_indices=True),
        )

    x, rows = (rng.integers(0, 5, (count, width)).astype(jnp.dtype(dtype)) for count in (50, 33))
    check(fn, x, rng.integers(-3, 55, 33, np.int32), rng.permutation(53)[:33].astype(np.int32), rows, exact=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_large_scatter_add_has_full_width(dtype):
    specs = Spec((100_000, 128), dtype), Spec((100_000,), jnp.int32)
    low = ft.jit(lambda rows, ids: jax.ops.segment_sum(rows, ids, 50_000)).lower(*specs, target="sm_90")
    assert f"atomic_add<{16 // jnp.dtype(dtype).itemsize}>" in low.kernels[-1].source


def test_a_histogram_is_spread_over_copies(rng):
    def fn(ids, weights):
        return jnp.bincount(ids, length=7), jax.ops.segment_max(weights, ids, 9)

    ids, weights = rng.integers(-1, 8, 40_000, np.int32), rng.standard_normal(40_000, np.float32)
    check(fn, ids, weights, exact=True)
    scatters = [node for node in ft.jit(fn).lower(ids, weights).stages["updates"].nodes if isinstance(node, Scatter)]
    assert [node.shape for node in scatters] == [(256, 7), (256, 9)]


@pytest.mark.parametrize(("segments", "replicas"), [(30, 8), (1000, 1)])
def test_the_members_of_a_vmap_add_to_neighbouring_elements(segments, replicas, rng):
    def fn(start, rows, ids):
        return jax.vmap(lambda start, row: start.at[ids].add(row))(start, rows)

    start, rows = (rng.integers(-4, 5, (8, count)).astype(np.float32) for count in (segments, 5000))
    ids = rng.integers(-2, segments + 2, 5000, np.int32)
    check(fn, start, rows, ids, exact=True)
    graph = ft.jit(fn).lower(start, rows, ids).stages["updates"]
    assert [node.shape for node in graph.nodes if isinstance(node, Scatter)] == [(replicas, segments, 8)]


def test_the_gradient_of_setting_rows_numbers_only_the_rows(rng):
    def loss(rows, ids, weights):
        return (jnp.zeros_like(weights).at[ids].set(rows) * weights).sum()

    rows, weights = (rng.integers(-4, 5, (count, 32)).astype(np.float32) for count in (10, 14))
    ids = rng.permutation(16)[:10].astype(np.int32)
    check(jax.value_and_grad(loss), rows, ids, weights, exact=True)
    graph = ft.jit(jax.grad(loss)).lower(rows, ids, weights).stages["updates"]
    assert [node.shape for node in graph.nodes if isinstance(node, Scatter)] == [(14,)]
    # Of rows that collide, exactly one gets the gradient, and all of it.
    gradient = np.asarray(ft.jit(jax.grad(loss))(rows, np.full(10, 3, np.int32), weights))
    assert gradient.any(1).sum() == 1 and (gradient.sum(0) == weights[3]).all()


def test_a_normalisation_is_written_over_a_product(rng, monkeypatch):
    def fn(queries, keys):
        scores = jnp.einsum("bhtd,bhsd->bhts", queries, keys)
        return scores - scores.max(-1, keepdims=True), (scores > 0) - scores.sum(-1, keepdims=True)

    monkeypatch.setattr(in_place, "_LEAST_BYTES_WORTH_SHARING", 1 << 16)
    args = [rng.integers(-4, 5, (2, 3, 64, 32)).astype(np.float32) for _ in range(2)]
    assert len(ft.jit(fn).lower(*args).stages["emit"].steps[-1].aliases) == 1
    check(fn, *args, exact=True)


def test_a_large_result_takes_the_memory_of_a_gradient(rng, monkeypatch):
    def step(table, ids):
        gradient = jax.grad(lambda table: (table[ids] ** 2).sum())(table)
        return table - gradient, 2 * gradient

    monkeypatch.setattr(in_place, "_LEAST_BYTES_WORTH_SHARING", 1 << 16)
    table, ids = rng.integers(-4, 5, (1024, 64)).astype(np.float32), rng.integers(0, 1024, 50, np.int32)
    low = ft.jit(step).lower(table, ids)
    assert low.stages["emit"].steps[-1].aliases
    assert low.compile().memory_analysis().temp_size_in_bytes < table.nbytes / 4
    check(step, table, ids, exact=True)


def test_equal_updates_of_one_element_all_count():
    def fn(table, row, x):
        rows = jnp.broadcast_to(row, (5,))
        return table.at[rows].add(jnp.concatenate([-x[None], jnp.broadcast_to(x, (4,))]))

    np.testing.assert_array_equal(ft.jit(fn)(jnp.zeros(3), 1, jnp.float32(2)), [0, 6, 0])


def test_a_gradient_is_written_over_a_product_beside_the_sum_for_a_bias(rng, monkeypatch):
    def fn(queries, keys, bias):
        scores = jnp.einsum("btd,bsd->bts", queries, keys) + bias
        centred = scores - scores.max(-1, keepdims=True)
        return centred, centred.sum(0)

    monkeypatch.setattr(in_place, "_LEAST_BYTES_WORTH_SHARING", 1 << 16)
    args = [rng.integers(-4, 5, shape).astype(np.float32) for shape in ((16, 64, 32), (16, 128, 32), (64, 128))]
    assert any(getattr(step, "aliases", ()) for step in ft.jit(fn).lower(*args).stages["emit"].steps)
    check(fn, *args, exact=True)
