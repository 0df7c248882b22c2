"""What each pass guarantees: the graph passes keep the meaning, and the later ones find what they should."""

import copy
import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Spec
from jax import lax

import fusetrace as ft
from benchmarks.lowering import norms
from fusetrace.frontend.compilation.compiler import trace_graph
from fusetrace.frontend.options import Options
from fusetrace.ir.interpreter import interpret
from fusetrace.ir.nodes import Gather, Map, Pad, Partial, Reduce, Scatter, View
from fusetrace.passes.min_cut import cheapest_cut
from fusetrace.passes.planner import Planner
from fusetrace.passes.schedule.keep import ways_to_keep
from fusetrace.passes.segment.segmenter import segment as segment_graph
from fusetrace.pipeline import PIPELINE
from fusetrace.testing import check
from fusetrace.testing.checker.oracle import Oracle

BF16, F32 = jnp.bfloat16, jnp.float32
TINY = ft.Target(sm_count=4, threads_per_block=32, threads_per_sm=64, registers_per_sm=4096, cluster_size=1)


def lower(fn, *shapes, dtype=F32, target="sm_90"):
    args = [shape if isinstance(shape, Spec) else Spec(shape, dtype) for shape in shapes]
    return ft.jit(fn, fallback="error").lower(*args, target=target)


def nodes(graph, kind):
    return [node for node in graph.nodes if isinstance(node, kind)]


def ops(graph):
    return {node.op for node in nodes(graph, Map)}


def only_work(low, stage):
    (segment,) = low.stages[stage].segments()
    return segment.work


def cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1).mean()


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


MEANINGS = {
    "one-pass variance": lambda x: (x + 1000).var(),
    "online softmax": lambda x: jax.nn.softmax(x.ravel()),
    "masked online softmax": lambda x: jax.nn.logsumexp(jnp.where(x > 2, x, -jnp.inf).ravel()),
    "moved factors": jax.grad(lambda x: (layer_norm(x) * x[0]).sum()),
    "chunked scan": lambda x: (jnp.abs(x).ravel()[:-3].cumsum(), lax.cummax(x, 1)),
    "one-hot gradient": jax.grad(lambda x: cross_entropy(x, jnp.arange(len(x)) ** 2 - 3)),
    "fixed windows": lambda x: x.at[1:-1, ::3].mul(2.0).at[0].set(x[5]),
    "shared divisor": lambda x: x / x[:, :1],
    "safe norm": lambda x: ((x * 1e30 * (1 / jnp.abs(x * 1e30).max(1, keepdims=True))) ** 2).sum(1),
}


@pytest.mark.parametrize("name", MEANINGS)
def test_every_graph_stage_means_the_same(name, rng):
    fn, x = MEANINGS[name], rng.standard_normal((24, 300), dtype=np.float32)
    stages, oracle = lower(fn, x.shape, target=TINY).stages, Oracle(fn, [x])
    for graph in (stages["simplify"], stages["reductions"], stages["arithmetic"], stages["segment"].graph):
        with jax.default_device(jax.devices("cpu")[0]):
            assert oracle.objection_to_values(interpret(graph, [x])) is None
    check(fn, x, target=TINY)


def test_passes_leave_their_input_alone_and_stages_are_values():
    low = lower(jax.grad(lambda x: (layer_norm(x.T) ** 2).sum()), (96, 40))
    names = list(low.stages)
    for step, previous in zip(PIPELINE, names, strict=False):
        before = copy.deepcopy(low.stages[previous])
        assert step.run(low.stages[previous], ft.Target()) == low.stages[step.name]
        assert low.stages[previous] == before
    for stage in low.stages.values():
        assert pickle.loads(pickle.dumps(stage)) == stage
        assert hash(pickle.loads(pickle.dumps(stage))) == hash(stage)
        assert str(stage) and " at 0x" not in str(stage)


def test_views_compose_and_repeated_work_is_shared():
    graph = lower(lambda x: jnp.exp(x.T.reshape(6, 4, 5)[::-1].swapaxes(0, 2)) * 1, (10, 12)).stages["simplify"]
    assert len(nodes(graph, View)) == 1 and ops(graph) == {"exp"}
    graph = lower(lambda x, y: x * y - y * x, (8,), (8,)).stages["arithmetic"]
    assert [node.op for node in nodes(graph, Map)] == ["mul", "sub"]


def test_fixed_indices_need_no_gather_or_scatter():
    graph = lower(lambda x: (x.at[1:-1].set(0.0), lax.dynamic_slice(x, (3,), (4,))), (9,)).stages["simplify"]
    assert nodes(graph, Pad) and not nodes(graph, Gather | Scatter)


def test_cross_entropy_and_its_gradient_read_the_logits_once():
    low = lower(jax.value_and_grad(cross_entropy), (512, 32000), Spec((512,), jnp.int32))
    assert not nodes(low.stages["simplify"], Scatter)
    assert sum(kernel.bytes_read for kernel in low.kernels) < 1.01 * 512 * 32000 * 4


def test_a_variance_is_one_pass_only_where_it_crosses_blocks():
    def reducers(shape, axis):
        return {node.reducer.name for node in nodes(lower(lambda x: x.var(axis), shape).stages["reductions"], Reduce)}

    assert reducers((4096, 4096), 1) == {"add"}
    assert "moments" in reducers((4096, 4096), None)


def test_cheap_functions_are_for_bfloat16_and_for_softmaxes():
    def chosen(fn, shape=(64,), **types):
        return ops(lower(fn, shape, **types).stages["arithmetic"])

    assert chosen(jnp.exp) == {"exp"}
    assert "fast_exp" in chosen(jnp.exp, dtype=BF16)
    assert "fast_exp" not in chosen(lambda x: jnp.exp(x - 1).astype(BF16))
    assert "fast_exp" in chosen(jax.nn.softmax) and "refine_quotient" not in chosen(jax.nn.softmax)
    assert "refine_quotient" in chosen(lambda x: (x / x[:, :1]).astype(jnp.int8), (64, 64))


def test_a_product_that_is_used_twice_is_rounded_once(rng):
    x = rng.standard_normal((16, 200), dtype=np.float32) * 1e8
    gap = check(lambda x: (y := x * 0.3) - y.max(1, keepdims=True), x)
    assert np.all(np.asarray(gap).max(1) == 0)


def test_a_reshape_splits_the_axis_and_the_rest_merge():
    def fn(x):
        blocks = x.reshape(8, 5, -1, 16)
        return (blocks / blocks.max(3, keepdims=True)).reshape(x.shape)

    assert [axis.extent for axis in only_work(lower(fn, (8, 5, 64)), "domain").axes] == [160, 16]


def test_factors_that_do_not_line_up_keep_their_axes(rng):
    check(lambda x: x.reshape(4, 6).T + 1, rng.standard_normal((4, 6), dtype=np.float32).T, exact=True)


def test_broadcast_and_contiguity_come_from_the_addresses():
    contiguity = only_work(lower(lambda x, b: x.T + b, (32, 48), (32,)), "contiguity")
    assert sorted(pattern.strides for pattern in contiguity.patterns) == [(0, 1), (1, 48), (32, 1)]
    assert sorted(len(contiguity.broadcast.varies[pattern.value]) for pattern in contiguity.patterns) == [1, 2, 2]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x + 1,
        lambda x: x[:, ::-1],
        lambda x: x[:, 8:] * 2,
        lambda x: x[:, 1:-7],
        lambda x: x.T,
        lambda x: jnp.stack([-x[:, 1::2], x[:, ::2]], -1),
        lambda x: jnp.concatenate([-x[:, 2048:], x[:, :2048]], 1),
        lambda x: jax.nn.softmax(x.ravel()[: 4000 * 4001].reshape(4000, 4001)),
    ],
)
def test_accesses_are_sixteen_bytes_wide(fn):
    addressed = only_work(lower(fn, (4096, 4096), dtype=BF16), "index")
    windows = [window for window in addressed.vectors if not window.buffer.is_tile]
    assert {window.width for window in (*windows, *(tile.outside for tile in addressed.copies))} == {8}


def test_a_reduction_across_blocks_is_finished_by_the_kernel_that_uses_it():
    low = lower(lambda x: jnp.sqrt(x.sum(0)).astype(BF16), (65536, 512))
    assert len(low.kernels) == 2 and len(nodes(low.stages["segment"].graph, Partial)) == 1


@pytest.mark.parametrize(("length", "launches"), [(2**10, 2), (2**24, 3)])
def test_a_long_section_stays_out_of_a_launch_that_needs_many_registers(length, launches):
    specs = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((8, 200_000), (200_000, 64), (length,)))
    low = ft.jit(lambda rows, matrix, other: (-other, rows @ matrix)).lower(*specs, target="sm_90")
    alone = [kernel for kernel in low.kernels if kernel.name == "fusetrace_neg"]
    assert (len(low.kernels), len(alone)) == (launches, launches - 2)


def test_independent_work_shares_a_launch_and_its_code():
    low = lower(lambda *xs: [x * 2 for x in xs], *[(300, 70)] * 40, *[(129,)] * 40)
    (kernel,) = low.kernels
    assert kernel.source.count("DEVICE void section") == 2


def test_a_wide_intermediate_is_computed_again_rather_than_stored():
    def loss(x, w):
        return (jax.nn.softmax(x.astype(F32)).astype(BF16) @ w @ w @ w @ w @ w).astype(F32).var()

    low = lower(jax.grad(loss), (4096, 1024), (1024, 1024), dtype=BF16)
    assert max(kernel.bytes_written for kernel in low.kernels) < 4096 * 1024 * 3


def test_views_casts_and_bias_adds_beside_a_matmul_are_delegated():
    low = lower(lambda x, w, b: x @ w.T.astype(BF16) + b, Spec((64, 32), BF16), (48, 32), Spec((48,), BF16))
    assert not low.kernels and {"transpose", "convert_element_type", "add"} <= set(low.delegated)


def test_a_scatter_never_reads_what_it_has_overwritten(rng):
    x, order = rng.standard_normal(5000, dtype=np.float32), rng.permutation(5000).astype(np.int32)
    check(lambda x, order: (x.at[order].set(x), x.at[order].add(x[::-1] * 2, unique_indices=True)), x, order)


def test_a_long_chain_needs_no_recursion():
    length = sys.getrecursionlimit() + 500

    def chain(x):
        for step in range(length):
            x = x * 0.5 if step % 2 else jnp.abs(x)
        return x

    assert 1 <= len(lower(chain, (1000,)).kernels) <= 1 + length // 500


def test_an_iterated_stencil_does_not_blow_up(rng):
    def smooth(u):
        for _ in range(12):
            padded = jnp.pad(u, 1)
            u = (padded[2:, 1:-1] + padded[:-2, 1:-1] + padded[1:-1, 2:] + padded[1:-1, :-2]) / 4
        return u

    check(smooth, rng.uniform(1, 2, (30, 36)).astype(np.float32))
    assert max(len(kernel.source) for kernel in lower(smooth, (2048, 2048)).kernels) < 100_000


def test_the_cheapest_cut_is_found_and_ties_go_to_less_computing():
    operands = {2: [0, 1], 3: [2], 4: [3]}
    assert cheapest_cut(operands, {0: 2, 1: 2, 2: 8, 3: 3}, [4]) == {3}
    assert cheapest_cut(operands, {0: 2, 1: 2, 2: 8, 3: 5}, [4]) == {0, 1}
    assert cheapest_cut(operands, {0: 2, 1: 2, 2: 4, 3: 4}, [4]) == {3}


def test_the_users_text_stays_in_its_comment(tmp_path, rng):
    path = tmp_path / "odd *" / " name\n#error.py"
    path.parent.mkdir()
    text = "def fn(x):\n    return x * 3 + 1  # \u00e9 */ \f ??/ \\\n"
    path.write_text(text)
    namespace = {}
    exec(compile(text, str(path), "exec"), namespace)
    check(namespace["fn"], rng.standard_normal(9, dtype=np.float32))
    (kernel,) = lower(namespace["fn"], (9,)).kernels
    lines = [line for line in kernel.source.splitlines() if "#error" in line]
    assert lines and all(line.lstrip().startswith("//") and line.endswith("`") and line.isascii() for line in lines)


@pytest.mark.parametrize("scale", [1e10, 1e-12])
def test_a_normalising_factor_is_not_moved_out_of_a_power(scale, rng):
    check(lambda x: (layer_norm(x / scale * scale) ** 2 * layer_norm(x) * layer_norm(x)).mean(1), _data(rng, scale))
    check(lambda w: (w * (1 / w.sum(1, keepdims=True)) * w).sum(1), np.abs(_data(rng, scale**2)))


def _data(rng, scale):
    return rng.standard_normal((4, 100), dtype=np.float32) * np.float32(scale)


def test_squares_about_another_centre_keep_their_infinity(rng):
    x, y = rng.standard_normal((2, 2, 9000), dtype=np.float32)
    x[0, 0] = np.inf
    assert check(lambda x, y: ((x - y.mean(1, keepdims=True)) ** 2).sum(1), x, y, target=TINY)[0] == np.inf


@pytest.mark.parametrize(("axis", "dtype"), [(0, BF16), (1, F32), (1, jnp.int4), (0, jnp.int4)])
def test_each_piece_of_a_long_concatenation_is_written_by_its_own_section(axis, dtype, rng):
    shapes = [(40 + 3 * number, 33) if axis == 0 else (70, 25 + 7 * number) for number in range(9)]
    pieces = [rng.integers(-7, 7, shape).astype(dtype) for shape in shapes]

    def fn(*pieces):
        return jnp.concatenate([-pieces[0], jnp.ones_like(pieces[1]), *pieces, pieces[2]], axis)

    slow = ft.Target(sm_count=1, bytes_per_us=3e4, cycles_per_us=50)
    check(fn, *pieces, exact=True, target=slow)
    (kernel,) = ft.jit(fn).lower(*pieces, target=slow).kernels
    assert kernel.source.count("DEVICE void section") == 12


def test_a_loss_that_lies_between_a_softmax_and_its_gradient_joins_them():
    def loss(logits, labels):
        logits = logits.astype(F32)
        picked = jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]
        return (jax.nn.logsumexp(logits, -1) - picked).mean()

    low = lower(jax.value_and_grad(loss), (4, 1024, 128256), Spec((4, 1024), jnp.int32), dtype=BF16)
    assert sum(kernel.bytes_read for kernel in low.kernels) < 1.01 * 4096 * 128256 * 2


def test_a_long_scan_is_written_once():
    assert sum(kernel.bytes_written for kernel in lower(jnp.cumsum, (1 << 26,)).kernels) < 1.01 * (4 << 26)


def test_reductions_over_different_axes_can_both_be_left_in_parts(rng, x64):
    def loss(x):
        weights = jax.nn.softmax(x, 3)
        return jnp.square((weights / jnp.abs(weights).max((0, 2), keepdims=True)).astype(float)).sum()

    x = rng.standard_normal((7, 2, 9, 257), dtype=np.float32)
    check(jax.value_and_grad(loss), x, target=ft.Target(threads_per_block=32))


def test_a_staged_tile_is_whole_where_its_side_is_not_a_multiple_of_the_lanes(rng, x64):
    def fn(x):
        pairs = jnp.stack([x, x], 3)
        return jnp.where(jax.random.bernoulli(jax.random.key(7), 0.7, pairs.shape), pairs, 0)

    x = rng.standard_normal((384, 4, 7)).astype(BF16).transpose(1, 2, 0)
    check(fn, x, exact=True, target=ft.Target(sm_count=1))


def test_the_padding_of_densely_copied_tiles_counts_against_shared_memory(rng):
    def fn(x):
        both = jnp.stack([x + 1.5, x], 2)
        return (x + 1.5).transpose(1, 2, 0), both * both, both.prod(1), jnp.roll(both, 1, 0).max(3), x * 2

    target = ft.Target(sm_count=3, registers_per_sm=32768, shared_bytes_per_block=49152, bytes_per_us=300.0)
    check(fn, rng.standard_normal((2, 4, 4096), dtype=np.float32), target=target)


def test_a_view_of_a_thousand_nested_concatenations_needs_no_recursion():
    def fn(x):
        for _ in range(1000):
            x = jnp.concatenate([x, x[:1] + 1])
        return x[:3]

    assert len(ft.jit(fn, fallback="error").lower(jnp.ones(210)).stages["simplify"].nodes) == 2


@pytest.mark.parametrize(
    "fn", [lambda a, b, c: (a + 1, b * 2, c - 3), lambda a, b, c: jnp.concatenate([a + 1, b * 2, c[1:]])]
)
def test_sections_share_a_launch_only_while_its_grid_fits(fn):
    low = ft.jit(fn, fallback="error").lower(*[jax.ShapeDtypeStruct((2**44,), jnp.int8)] * 3)
    assert max(kernel.grid[0] for kernel in low.kernels) < 2**31


def test_no_merged_kernel_has_more_buffers_than_a_launch_takes():
    def fn(xs):
        return jnp.concatenate(xs[:12]), [-x for x in xs], sum(xs)

    low = ft.jit(fn, fallback="error").lower([jnp.ones(70)] * 24, target=ft.Target(buffers_per_launch=16))
    assert max(kernel.buffer_count for kernel in low.kernels) <= 16


def test_a_dear_op_is_not_repeated_in_any_later_phase_of_a_row():
    def fn(key, x):
        h = x + jax.random.bernoulli(key, 0.9, x.shape)
        return (h - h.mean(1, keepdims=True)) * jax.lax.rsqrt(h.var(1, keepdims=True))

    low = ft.jit(fn).lower(jax.random.key(0), jax.ShapeDtypeStruct((4096, 2048), jnp.float32))
    (segment,) = low.stages["broadcast"].segments()
    for keep in ways_to_keep(segment.work, ft.Target()):
        assert "threefry" not in [getattr(segment.work.section.values[each], "op", "") for each in keep.repeated]


def test_ten_times_the_layers_take_at_most_twelve_times_the_analysis():
    def values_analysed(layers):
        fn, args = norms(layers)
        graph = (
            ft.Pipeline.default()
            .until("arithmetic")
            .run(trace_graph(jax.make_jaxpr(fn)(*args), Options()), ft.Target())
        )
        sizes = []

        class Counting(Planner):
            def schedule(self, contiguity, **options):
                sizes.append(len(contiguity.section.values))
                return super().schedule(contiguity, **options)

        segment_graph(graph["arithmetic"], ft.Target(), Counting(ft.Target()))
        return sum(sizes)

    assert values_analysed(40) <= 12 * values_analysed(4)


def _variance(x):
    return x.var(1, keepdims=True)


INFINITE_FACTORS = {
    "any terms": lambda x, y: (x * y.sum(1, keepdims=True)).sum(1),
    "centred terms": lambda x, y: ((x - x.mean(1, keepdims=True)) * (_variance(x) * y).sum(1, keepdims=True)).sum(1),
    "terms off centre": lambda x, y: ((x - x.sum(1, keepdims=True) / 9) * (_variance(x) * y).sum(1)[:, None]).sum(1),
    "a variance of zero": lambda x, y: (x * lax.rsqrt(_variance(jnp.nan_to_num(y, posinf=1)))).sum(1),
    "an epsilon that cancels": lambda x, y: (x * lax.rsqrt(_variance(x * 0) + 1 - 1)).sum(1),
}


@pytest.mark.parametrize("fn", INFINITE_FACTORS.values(), ids=INFINITE_FACTORS)
def test_an_infinite_factor_of_a_sum_gives_nan_unless_its_terms_have_one_sign(fn):
    x = jnp.array([[4, 5, 6, 7], [-4, -5, -6, -7], [3, -1, 2, 4], [0, 1, 2, 3], [1, 2, 3, 5]], jnp.float32)
    y = jnp.ones_like(x).at[:4, 0].set(jnp.inf)
    results = check(fn, x, y)
    assert not np.isfinite(results[:4]).any() and np.isnan(results[2])


LOWEST = np.finfo(np.float32).min


@pytest.mark.parametrize("x, weights", [([1e38] * 8, 1), ([LOWEST, LOWEST, *range(6)], 1), ([LOWEST] * 8, np.inf)])
def test_a_sum_whose_factor_was_moved_out_does_not_overflow(x, weights):
    assert np.isfinite(check(lambda x, w: (x * (1 / w.sum())).sum(), np.float32(x), np.full(8, weights, np.float32)))


EXTREMES = {
    "exponentials about the mean": (lambda x: jnp.exp(x - x.mean()).sum(), [-np.inf], np.nan),
    "exponentials about the minimum": (lambda x: jnp.exp(x - x.min()).sum(), [-np.inf], np.nan),
    "squares about another centre": (lambda x: jnp.square(x - -0.5 * x.mean()).sum(), [np.inf], np.inf),
    "a variance that overflows": (jnp.var, [3e38, -3e38], np.inf),
}


@pytest.mark.parametrize("fn, first, expected", EXTREMES.values(), ids=EXTREMES)
def test_one_pass_forms_keep_nan_and_infinity_apart(fn, first, expected):
    x = jnp.zeros(5000).at[: len(first)].set(jnp.array(first))
    np.testing.assert_array_equal(check(fn, x, target=TINY), expected)


def test_a_large_exponential_is_accurate_enough_to_cancel(rng):
    x = rng.uniform(20, 60, 4096).astype(np.float32)
    y = (np.exp(-x.astype(np.float64)) * (1 + 1e-5)).astype(np.float32)
    check(lambda x, y: (jnp.exp(x) * y - 1).astype(jnp.bfloat16), x, y)
