"""Each family of rules against JAX. A case returns many results, since compiling takes most of the time."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusetrace as ft
from fusetrace.frontend.primitives.strided import strided_p
from fusetrace.ir.dtypes import F32, I64
from fusetrace.ir.nodes import Constant, Fold, Gather, Iota, Map, Reduce, Scatter
from tests.tracer.tracing import agrees, calls, graph_of, nodes, normal

MODES = ("clip", "fill")


def test_elementwise_ops_broadcast_scalars_and_unit_axes():
    def fn(x, row, n):
        return (
            (lax.sub(x, row), lax.clamp(-1.0, x, 2.0), lax.integer_pow(n, 3), lax.lt(row, x)),
            (lax.round(x), jnp.round(x), lax.reduce_precision(x, 5, 2), x.astype(jnp.float8_e4m3fn), x.astype(bool)),
            (lax.select_n(n, x, -x, 2 * x), lax.select_n(n[0, 0] > 0, x, -x), lax.select_n(n > 0, x)),
        )

    agrees(fn, normal(3, 4), normal(1, 4), np.arange(12, dtype=np.int32).reshape(3, 4) % 3)


def test_inexact_ops_and_their_gradients():
    def fn(x, n):
        return lax.pow(x, n), jax.nn.gelu(x, approximate=False), jax.grad(lambda x: (jnp.tanh(x) * x).sum())(x)

    agrees(fn, normal(9), np.arange(9, dtype=np.int32) % 4, exact=False)


@pytest.mark.skipif(not hasattr(lax, "sinpi"), reason="these primitives are new in JAX 0.12")
def test_functions_that_jax_defines_in_python():
    def fn(x):
        return lax.sinpi(x), lax.exp2m1(x), lax.atan2pi(x[0], x)

    agrees(fn, normal(5, dtype=np.float16), exact=False)


@pytest.mark.parametrize(
    ("wide", "narrow"), [(np.float32, np.int8), (np.int32, np.float16), (np.uint16, jnp.int4), (np.float64, np.uint16)]
)
def test_bitcasts_between_widths(wide, narrow, x64):
    def fn(x):
        pieces = lax.bitcast_convert_type(x, narrow)
        return pieces, lax.bitcast_convert_type(pieces[::-1], wide)

    agrees(fn, np.abs(normal(2, 3) * 500).astype(wide))


def movements(x):
    return (
        (x.reshape(6, 4), x.transpose(1, 2, 0), x[None].squeeze(0)),
        (lax.broadcast_in_dim(x[:, :1], (2, 5, 3, 4), (0, 2, 3)), lax.slice(x, (0, 1, 1), (2, 3, 4), (1, 1, 2))),
        (lax.rev(x, (0, 2)), lax.split(x, (1, 0, 3), 2), jnp.unstack(x, axis=1), jnp.stack([x, x[::-1]], 3)),
        (jnp.tile(x, (2, 1, 3)), lax.concatenate([x, x[:, :0], x[:, 1:]], 1), x[:0].reshape(0, 7)),
        (x[jnp.array([1, 0, 1]), 1:], lax.dynamic_slice(x, (1, 5, 1), (1, 2, 2)), x.at[jnp.array([1])].set(x[:1])),
        (lax.dynamic_update_slice(x, x[:1, :2], (1, 1, 0)), jnp.where(jnp.arange(4) < 2, x, x[::-1]), x == x[:1]),
    )


def test_data_movement():
    def fn(x):
        return (
            movements(x),
            lax.reshape(x, (4, 6), dimensions=(2, 0, 1)),
            lax.pad(x, x[0, 0, 0], [(1, 2, 0), (-1, 1, 2), (2, -3, 1)]),
            lax.pad(x[:0], x[1, 1, 1], [(1, 1, 1), (0, 0, 0), (-4, 5, 0)]),
        )

    agrees(fn, normal(2, 3, 4))


def test_data_movement_of_keys():
    agrees(movements, jax.random.split(jax.random.key(1), (2, 3, 4)))


def test_iota_and_strided_arrays():
    def fn(flat):
        strided = strided_p.bind(flat, shape=(3, 2, 4), strides=(-1, 0, 5), offset=2)
        return strided, lax.broadcasted_iota(jnp.bfloat16, (2, 300), 1), lax.iota(np.int8, 200)

    agrees(fn, normal(18))


def test_exact_reductions():
    def fn(x, n):
        return (
            (x.max((0, 2)), x.min(), x.argmax(1), x.argmin(2), (n > 0).argmax(0), lax.argmax(n, 1, np.uint8)),
            (n.sum(1), n.prod(2), (n > 0).any(0), (n > 0).all(), (n > 0).max(1), lax.reduce_xor(n, (1,))),
            (lax.reduce_and(n, (0,)), n[:0].sum(0), lax.reduce_max(n, ()), lax.cummax(x, 1, reverse=True)),
            (lax.cummin(n, 0), lax.cumsum(n, 2, reverse=True), lax.cumprod(n, 1)),
            jax.vmap(lambda v: (lax.psum(v, "i"), lax.pmax(v, "i"), lax.pmin(v, "i")), axis_name="i")(n),
        )

    x = normal(3, 4, 5).round()
    x[1, 2, 1] = x[1, 2, 3] = np.nan
    agrees(fn, x, normal(3, 4, 5, dtype=np.int32))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_float_reductions_accumulate_in_float32(dtype):
    def fn(x):
        masked = jnp.where(jnp.arange(40) < 3, -jnp.inf, x)
        return lax.reduce_sum(x, (1,)), lax.reduce_prod(x, (0,)), lax.cumsum(x, 1), lax.cumlogsumexp(masked, 1)

    assert {fold.dtype for fold in nodes(agrees(fn, normal(3, 40, dtype=dtype), exact=False), Fold)} == {F32}


def test_general_reductions_take_any_function_and_start():
    def smallest_with_tag(a, b):
        first = (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return lax.select(first, a[0], b[0]), lax.select(first, a[1], b[1])

    def fn(x, n, start):
        return (
            lax.reduce((x, n), (np.float32(-3), start), smallest_with_tag, (1,)),
            lax.reduce(n, start, lambda a, b: a + b + a * b, (0, 1)),
            lax.reduce(n[:0], start, lambda a, b: a + b + a * b, (0,)),
            lax.reduce(n, start, lax.add, (0,)),
        )

    graph = agrees(fn, normal(4, 6), normal(4, 6, dtype=np.int32), np.int32(7))
    assert {fold.reducer.name for fold in nodes(graph, Reduce)} == {"custom", "add"}


def test_a_combining_function_that_needs_arrays_falls_back():
    def fn(n):
        return lax.reduce(n, 0, lambda a, b: jnp.stack([a, b]).sum(), (0,))

    agrees(fn, np.arange(5, dtype=np.int32), fallbacks=["reduce"])


def test_window_reductions():
    def fn(n, start):
        layouts = [
            ((2, 3), (1, 2), "SAME"),
            ((1, 1), (2, 1), [(1, 0), (0, 2)]),
            ((2, 2), (2, 1), [(1, 2), (-1, 0)], (2, 3), (3, 2)),
            ((6, 1), (1, 1), "VALID"),
        ]
        monoids = [(0, lax.add), (np.iinfo(np.int32).min, lax.max), (1, lax.mul), (0, lambda a, b: a + b + a * b)]
        results = [lax.reduce_window(n, init, op, *layout) for layout in layouts for init, op in monoids]
        return results, lax.reduce_window(n, start, lax.min, (2, 2), (1, 1), "VALID")

    agrees(fn, normal(5, 7, dtype=np.int32), np.int32(-2))


@pytest.mark.parametrize(
    ("window", "stride", "padding"), [(3, 2, "SAME"), (2, 2, "VALID"), (2, 3, "SAME"), (1, 2, "VALID")]
)
def test_pooling_derivatives_need_no_scatter(window, stride, padding):
    def fn(tied, x, tangent):
        def derivatives(init, op):
            def pool(x):
                return lax.reduce_window(x, init, op, (1, window, window), (1, stride, stride), padding)

            # Only the reverse derivative says which of two tied elements is chosen.
            pushed = jax.jvp(pool, (x,), (tangent,))[1]
            return pushed, jax.vjp(pool, tied)[1](pushed)

        return derivatives(-np.inf, lax.max), derivatives(np.inf, lax.min)

    graph = agrees(fn, normal(2, 7, 8).round(), normal(2, 7, 8), np.arange(112, dtype=np.float32).reshape(2, 7, 8))
    assert not nodes(graph, Scatter)


def test_an_element_reads_only_the_windows_that_can_cover_it():
    gradient = jax.grad(lambda x: lax.reduce_window(x, -np.inf, lax.max, (3, 2), (2, 2), "SAME").sum())
    graph = graph_of(gradient, normal(8, 8))
    assert graph[graph[graph.outputs[0]].operands[0]].shape == (8, 8, 2)


@pytest.mark.parametrize("dtype", [np.int32, np.int8, np.uint32])
def test_gathers_and_scatters_at_any_index(dtype):
    windows = lax.GatherDimensionNumbers((0, 2), (), (1, 0))
    patches = lax.ScatterDimensionNumbers((0, 2), (), (1, 0))

    def fn(n, starts):
        results = [lax.dynamic_slice_p.bind(n, *start, slice_sizes=(2, 3)) for start in starts[:3]]
        results += [lax.dynamic_update_slice_p.bind(n, n[:2, :3], *start) for start in starts[:3]]
        for mode in MODES:
            taken = lax.gather(n, starts, windows, (2, 3), mode=mode, fill_value=9)
            results += [taken, lax.gather(n, starts, windows, (5, 3), mode=mode, fill_value=9)]
            for scatter in (lax.scatter_add, lax.scatter_sub, lax.scatter_mul, lax.scatter_min, lax.scatter_max):
                results.append(scatter(n, starts, taken, patches, mode=mode))
            results.append(lax.scatter(n, starts[:2], taken[:, :2] * 0, patches, mode=mode))
        return results

    agrees(fn, normal(5, 6, dtype=np.int32), np.array([[1, 2], [4, 0], [0, 100], [3, 3], [1, 1]], dtype))


def test_negative_starts_and_batched_indexing():
    def fn(x, ids):
        def per_row(row, at):
            options = [{"mode": mode, "wrap_negative_indices": False} for mode in MODES]
            return [(row.at[at].get(**o), row.at[at].add(1, **o), (row > 0).at[at].max(True, **o)) for o in options]

        return jax.vmap(per_row, (1, 0))(x, ids), x.at[ids[0]].apply(lambda v: 2 * v + 1), x.at[ids[:0, 0]].set(1.0)

    agrees(fn, normal(5, 3).round(), np.array([[0, -1, 0, 4], [7, 2, 2, -9], [1, 1, 1, 1]], np.int32))


def test_wide_indices_are_not_truncated(x64):
    def fn(x, signed, unsigned):
        numbers = lax.GatherDimensionNumbers((), (0,), (0,))
        return [lax.gather(x, at, numbers, (1,), mode="clip") for at in (signed, unsigned)]

    graph = agrees(fn, normal(5), np.array([[2**32 + 1], [-(2**32) + 2]]), np.array([[2**32 + 1], [1]], np.uint64))
    assert {graph[gather.operands[1]].dtype for gather in nodes(graph, Gather)} == {I64}


@pytest.mark.parametrize(("mode", "promised", "count"), list(itertools.product(MODES, (False, True), (1, 2))))
def test_a_scatter_is_unique_only_if_its_updates_cannot_collide(mode, promised, count):
    graph = graph_of(lambda x, at: x.at[at].add(1, mode=mode, unique_indices=promised), normal(4), np.arange(count))
    assert nodes(graph, Scatter)[0].unique == (count == 1 or (promised and mode != "clip"))


@pytest.mark.parametrize("partitionable", [True, False])
def test_random_bits_in_both_layouts(partitionable):
    def fn(seed):
        with jax.threefry_partitionable(partitionable):
            keys = jax.random.split(jax.random.key(seed), 3)
            folded = jax.vmap(jax.random.fold_in)(keys, jnp.arange(3))
            return folded, jax.vmap(lambda key: jax.random.bits(key, (3, 5), np.uint8))(jax.random.clone(folded))

    agrees(fn, np.int32(5))


def test_threefry_runs_eagerly_with_x64_off():
    agrees(lambda key: jax.random.uniform(key, (7,)), jax.random.key(3), eager=True)


@pytest.mark.parametrize(("rows", "high_word"), [(2**16, Constant), (2**16 + 1, Map)])
def test_counters_have_a_high_word_only_when_they_need_one(rows, high_word):
    graph = graph_of(lambda key: jax.random.bits(key, (rows, 2**16)), jax.random.key(0))
    (hashed,) = [node for node in nodes(graph, Map) if node.op == "threefry"]
    assert isinstance(graph[hashed.operands[2]], high_word)
    assert [iota.index.high for iota in nodes(graph, Iota)] == [rows * 2**16 - 1]


def test_samplers_with_loops():
    agrees(
        lambda key, a: (jax.random.gamma(key, a), jax.random.poisson(key, a)),
        jax.random.key(0),
        np.array([0.5, 12], np.float32),
        exact=False,
    )


def test_the_gamma_samplers_gradient_has_no_fallback():
    gradient = jax.grad(lambda a, key: jax.random.gamma(key, a).sum())
    assert not calls(graph_of(gradient, normal(2), jax.random.key(0)), "fallback")


def test_other_generators_fall_back():
    def fn(key):
        return jax.random.bits(jax.random.split(key)[1], (3,))

    agrees(fn, jax.random.key(0, impl="rbg"), fallbacks=["random_split", "random_bits"])


def test_the_gradient_of_a_pooled_nan_goes_to_the_first_nan():
    gradient = jax.grad(lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (4,), (1,), "VALID").sum())
    np.testing.assert_array_equal(ft.jit(gradient)(np.float32([1, np.nan, np.nan, 2])), [0, 1, 0, 0])
