"""Chains of products: attention, its gradient, and their like, on both instruction sets."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusetrace as ft
from fusetrace.frontend.compilation.compiler import plan_of
from fusetrace.ir.chain import Chain
from fusetrace.ir.interpreter import interpret
from fusetrace.ir.nodes import Graph, Map
from fusetrace.ir.plan import Launch
from fusetrace.passes.chains.form import form_chains
from fusetrace.passes.control_flow.carries import input_count
from tests.passes.chain_cases import CASES, Case, bf16, causal, f16, f32, jax_causal, left_padded, qkv, with_dropout
from tests.passes.matmul_cases import TARGETS

ON_MMA_SYNC = ("causal", "causal_float32", "cross_with_other_widths", "transposed_keys", "learned_bias", "decode")
VARIATIONS = """causal_float16 head_of_32 head_of_96 unmasked equinox softmax_written_out alibi misaligned_bias sigmoid
    added_mask_from_data decode_of_several_tokens narrow_mlp sinks_and_two_maxima fully_masked_rows transposed_keys
    learned_bias decode cross_with_other_widths small_fill softmax_where log_sum_exp misaligned_heads"""
"""These differ little from another case, or are run by another test too."""
ONLY_FORWARD = ("decode_of_single_heads",)
"""For one query, the gradient of the keys is an outer product, which is as large as the cache."""


def error(got, truth):
    """In L2, over the numbers. NaNs must be in the same places."""
    got, truth = np.asarray(got, np.float64), np.asarray(truth, np.float64)
    np.testing.assert_array_equal(np.isnan(got), np.isnan(truth))
    return np.linalg.norm(np.nan_to_num(got - truth))


def on_the_cpu(fn, others, floats, dtype):
    with jax.default_device(cpu := jax.devices("cpu")[0]):
        return jax.tree.leaves(jax.jit(fn)(*jax.device_put((others, *(each.astype(dtype) for each in floats)), cpu)))


def interpreted(graph, arguments):
    """On the CPU, like the references, since XLA's own kernels can crash compute-sanitizer."""
    with jax.default_device(jax.devices("cpu")[0]):
        return interpret(graph, [np.asarray(each) for each in arguments])


def assert_as_accurate_as_jax(got, fn, case):
    """In float32, where nothing is cast to 16 bits, JAX is far nearer the truth. For tf32, float16 has as many bits."""
    floats = case.arguments()
    truth = on_the_cpu(fn, case.others, floats, f32)
    peers = on_the_cpu(fn, case.others, floats, f16 if case.dtype == f32 else case.dtype)
    for ours, theirs, true in zip(jax.tree.leaves(got), peers, truth, strict=True):
        assert error(ours, true) <= 2 * error(theirs, true) + 1e-6 * np.linalg.norm(np.nan_to_num(true))


def chains(lowered):
    return [kernel for kernel in lowered.kernels if kernel.name.startswith("fusetrace_chain")]


def largest_array(lowered):
    plans = plan_of(lowered.stages).with_nested()
    made = ((plan, step.outputs if isinstance(step, Launch) else [step.node]) for plan in plans for step in plan.steps)
    return max(plan.graph[node].size for plan, nodes in made for node in nodes)


def with_tiles(prefers):
    return ft.Pipeline.default().replace(ft.Pass("chains", functools.partial(form_chains, prefers=prefers)))


@pytest.mark.parametrize(
    ("name", "target"),
    [pytest.param(each, "wgmma", marks=[pytest.mark.slow] * (each in VARIATIONS.split())) for each in CASES]
    + [(each, "mma_sync") for each in ON_MMA_SYNC],
)
def test_results_and_gradients_are_as_accurate_as_jax(name, target):
    case = CASES[name]
    fn, arguments = case.forward if name in ONLY_FORWARD else case.training, (case.others, *case.arguments())
    jitted = ft.jit(fn, matmul="fusetrace", target=TARGETS[target], fallback="error")
    lowered = jitted.lower(*arguments)
    assert chains(lowered)
    assert not lowered.library_calls
    assert not any("matmul" in kernel.name for kernel in lowered.kernels)
    assert_as_accurate_as_jax(jitted(*arguments), fn, case)


@pytest.mark.parametrize("tile", [(64, 16, 4), (192, 48, 1), (128, 64, 2)])
def test_other_tiles_and_split_sums_are_as_accurate(tile):
    case = CASES["fully_masked_rows"]
    pipeline = with_tiles(lambda geometry: (geometry.rows, geometry.columns, geometry.split) == tile)
    jitted = ft.jit(case.training, pipeline=pipeline, matmul="fusetrace")
    sections = [
        node.section
        for node in jitted.lower(case.others, *case.arguments()).stages["chains"].nodes
        if isinstance(node, Chain)
    ]
    assert (*sections[0].tile, sections[0].parts) == tile
    assert_as_accurate_as_jax(jitted(case.others, *case.arguments()), case.training, case)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("capped_window", "forward"),
        ("contrastive", "training"),
        pytest.param("packed_documents", "forward", marks=pytest.mark.slow),
        pytest.param("decode", "forward", marks=pytest.mark.slow),
    ],
)
def test_the_interpreter_gives_a_chain_its_meaning(name, mode):
    case = CASES[name]
    fn = getattr(case, mode)
    graph = ft.jit(fn, matmul="fusetrace").lower(case.others, *case.arguments()).stages["chains"]
    constants = jax.make_jaxpr(fn)(case.others, *case.arguments()).consts
    assert_as_accurate_as_jax(interpreted(graph, [*constants, *case.others, *case.arguments()]), fn, case)


def tiles_walked(fn, *arguments):
    """The share of the forward kernel's tiles that its spans hold."""
    graph = (
        ft.jit(fn, pipeline=with_tiles(lambda each: (each.rows, each.columns, each.split) == (64, 64, 1)))
        .lower(*arguments)
        .stages["chains"]
    )
    (chain,) = (node for node in graph.nodes if isinstance(node, Chain))
    section = chain.section
    if not section.masks:
        return 1.0
    lengths = chain.operands[section.inputs.index(section.values[section.span.length].buffer)]
    (walked,) = interpreted(Graph(graph.nodes[: lengths + 1], (lengths,)), arguments[: input_count(graph)])
    return float(np.mean(walked)) * 64 / section.columns.extent


def masked(mask, fill=-1e30):
    def fn(q, k, v, data):
        i, j = jnp.arange(512)[:, None], jnp.arange(512)
        return jax.nn.softmax(jnp.where(mask(i, j, data), (q @ k.T).astype(f32), fill)).astype(bf16) @ v

    return fn


@pytest.mark.parametrize(
    ("fn", "share"),
    [
        (masked(lambda i, j, _: i >= j), 36 / 64),
        (masked(lambda i, j, _: i >= j, fill=-1e4), 1.0),
        (masked(lambda i, j, _: i > j), 43 / 64),  # The first row has only fills, so it is the mean of all values.
        (masked(lambda i, j, _: jnp.abs(i - j) < 10), 22 / 64),
        (masked(lambda i, j, ids: ids[:, None] == ids), 16 / 64),
        (masked(lambda i, j, ids: j < 100 + ids[0]), 16 / 64),
    ],
)
def test_wholly_masked_tiles_are_skipped_where_that_changes_nothing(fn, share):
    x = jnp.zeros((512, 64), bf16)
    assert tiles_walked(fn, x, x, x, jnp.arange(512) // 128) == share


def layer(x, w):
    return x + jax_causal(*jnp.split((x @ w).reshape(1, -1, 6, 32), 3, 2)).reshape(x.shape)


def scanned(layer):
    return lambda x, w: jnp.square(lax.scan(lambda x, w: (layer(x, w), None), x, w)[0].astype(f32)).sum()


def two_layers(rng):
    return jnp.asarray(rng.normal(size=(1, 300, 64)), bf16), jnp.asarray(rng.normal(size=(2, 64, 192)) / 8, bf16)


def assert_near(got, fn, arguments):
    truth, peers = (on_the_cpu(lambda _, *floats: fn(*floats), (), arguments, dtype) for dtype in (f32, bf16))
    for ours, theirs, true in zip(got, peers, truth, strict=True):
        assert error(ours, true) <= 2 * error(theirs, true)


@pytest.mark.parametrize("loss", [scanned(layer), scanned(jax.checkpoint(layer))], ids=["plain", "checkpoint"])
def test_a_scan_over_layers_stacks_no_square(loss, rng):
    arguments, gradient = two_layers(rng), jax.grad(loss, (0, 1))
    assert largest_array(ft.jit(gradient).lower(*arguments)) < 2 * 300 * 300
    assert_near(ft.jit(gradient)(*arguments), gradient, arguments)


def test_a_scan_stacks_no_mask_even_if_it_is_smaller_than_the_operands():
    def step(x, w):
        q, k, v = jnp.einsum("blhd,nde->nblhe", x, w)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(f32)
        weights = jax.nn.softmax(jnp.where(jnp.tri(2048, dtype=bool), scores, jnp.finfo(f32).min))
        return x + jnp.einsum("bhqk,bkhd->bqhd", weights.astype(bf16), v), None

    gradient = jax.grad(lambda x, w: lax.scan(step, x, w, reverse=True)[0].astype(f32).sum(), (0, 1))
    specs = (jax.ShapeDtypeStruct(shape, bf16) for shape in [(4, 2048, 8, 64), (3, 3, 64, 64)])
    assert "pred[3,2048,2048]" not in ft.jit(gradient).lower(*specs, target="sm_90").explain()


def test_the_gradient_of_a_jitted_function_saves_no_square(rng):
    x, w = two_layers(rng)
    result, pullback = jax.vjp(ft.jit(layer), x, w[0])
    assert max(each.size for each in jax.tree.leaves(pullback)) < 300 * 300
    assert_near(pullback(result), lambda x, w, dy: jax.vjp(layer, x, w)[1](dy), (x, w[0], result))


def test_long_sequences_need_no_more_than_their_operands():
    def loss(q, k, v):
        return jax_causal(q, k, v).astype(f32).sum()

    spec = jax.ShapeDtypeStruct((1, 131072, 8, 128), bf16)
    lowered = ft.jit(jax.grad(loss, (0, 1, 2))).lower(spec, spec, spec, target="sm_90")
    assert len(chains(lowered)) == 3
    assert largest_array(lowered) == spec.size


@pytest.mark.parametrize("pick", [jnp.diag, lambda x: x[jnp.arange(len(x)), jnp.arange(len(x))]])
def test_the_gradient_of_a_diagonal_is_no_square_in_memory(pick):
    def loss(x, y):
        logits = jnp.dot(x, y.T, preferred_element_type=f32)
        return sum(pick(jax.nn.log_softmax(each)).sum() for each in (logits, logits.T))

    spec = jax.ShapeDtypeStruct((8192, 64), bf16)
    assert largest_array(ft.jit(jax.grad(loss, (0, 1))).lower(spec, spec, target="sm_90")) < 8192 * 8192 // 8


def test_a_cache_is_read_where_it_lies_and_split_over_the_gpu():
    def fn(q, caches, layer, lengths):
        return CASES["decode"].fn(q, caches[layer, 0], caches[layer, 1], lengths)

    shapes = ((4, 1, 8, 128), bf16), ((3, 2, 4, 8192, 2, 128), bf16), ((), jnp.int32), ((4,), jnp.int32)
    lowered = ft.jit(fn).lower(*(jax.ShapeDtypeStruct(*each) for each in shapes), target="sm_90")
    (kernel,) = chains(lowered)
    assert kernel.grid[0] > 100
    assert sum(each.bytes_written for each in lowered.kernels) < 2**20


def test_a_slice_of_a_stacked_cache_has_the_right_values(rng):
    case = CASES["decode"]
    q, k, v = case.arguments()
    caches = jnp.stack([jnp.stack([v, k]), jnp.stack([k, v])])
    fn = ft.jit(
        lambda q, caches, layer: case.fn(q, caches[layer, 0], caches[layer, 1], *case.others), matmul="fusetrace"
    )
    assert_as_accurate_as_jax(fn(q, caches, 1), case.forward, case)


@pytest.mark.parametrize(
    ("between", "precision", "reason"),
    [
        (lambda s: jnp.cumsum(s, -1), None, "needs the elements between the products in memory"),
        (lambda s: s + s.T, None, "pairs each element"),
        (lambda s: s.astype(f32) * 1.1, "highest", "at the precision that it asks for"),
    ],
)
def test_explain_says_which_line_stopped_a_chain(between, precision, reason):
    def fn(q, k, v):
        return jnp.dot(between(q @ k.T), v, precision=precision)

    spec = jax.ShapeDtypeStruct((1024, 64), bf16)
    lowered = ft.jit(fn).lower(spec, spec, spec, target="sm_90")
    assert not chains(lowered)
    (line,) = (each for each in lowered.explain().splitlines() if "is not chained" in each)
    assert reason in line
    assert line.count("test_chains.py") == 2


def test_weights_that_are_returned_are_stored_and_the_rest_is_chained():
    def fn(q, k, v):
        weights = jax.nn.softmax(jnp.dot(q, k.T, preferred_element_type=f32) / 8).astype(q.dtype)
        return weights @ v, weights

    case = CASES["log_sum_exp"]._replace(fn=fn)
    jitted = ft.jit(case.forward, matmul="fusetrace")
    assert "gives a result of the function" in jitted.lower((), *case.arguments()).explain()
    assert_as_accurate_as_jax(jitted((), *case.arguments()), case.forward, case)


def test_dropout_lets_the_nans_of_a_row_of_infinities_through():
    case = Case(left_padded(-jnp.inf, with_dropout), qkv(2, 100, heads=1), others=(jnp.array([0, 40]),))
    jitted, arguments = ft.jit(case.forward, matmul="fusetrace"), (case.others, *case.arguments())
    assert chains(jitted.lower(*arguments))
    result = jitted(*arguments)
    assert np.isnan(np.asarray(result[1, :40], f32)).all()
    assert_as_accurate_as_jax(result, case.forward, case)


def test_a_factor_of_a_summed_square_is_not_fetched_for_the_steps():
    def fn(q, k, v, bias, is_seen):
        weights = jax.nn.relu(jnp.einsum("bqd,bkd->bqk", q, k, preferred_element_type=f32) + bias) * is_seen
        return weights.astype(v.dtype) @ v

    case = Case(fn, (*[(6, 64, 16)] * 3, (64, 64)), others=(np.arange(64) % 3 > 0,))
    got = ft.jit(case.training, matmul="fusetrace")(case.others, *case.arguments())
    assert_as_accurate_as_jax(got, case.training, case)


def test_matmul_xla_leaves_attention_alone():
    specs = [jax.ShapeDtypeStruct(shape, bf16) for shape in qkv(queries=1024)]
    assert ft.jit(causal(-1e9), matmul="xla").lower(*specs).library_calls == ["dot_general"] * 2


def test_the_gradient_of_a_shift_of_whole_rows_cancels():
    def fn(q, k, v, shifts):
        scores = jnp.dot(q, k.T, preferred_element_type=f32) / 8 + shifts
        return jax.nn.softmax(jnp.where(jnp.tri(100, dtype=bool), scores, -1e4)).astype(v.dtype) @ v

    case = Case(fn, (*[(100, 64)] * 3, (100, 1)))
    *_, of_shifts = jax.tree.leaves(ft.jit(case.training, matmul="fusetrace")((), *case.arguments()))
    assert np.abs(np.asarray(of_shifts, f32)).max() < 1e-4


def test_weights_that_another_chain_reads_are_made_with_their_own_totals():
    def loss(q, k, v):
        weights = jax.nn.softmax(jnp.einsum("bhqd,bhkd->bhqk", q, k))
        return jnp.square(jnp.einsum("bhqk,bhke->bhqe", weights, v).astype(f32)).sum()

    q, k = (jax.ShapeDtypeStruct((1, 2, length, 128), f16) for length in (257, 65))
    graph = ft.jit(jax.value_and_grad(loss, (0, 1, 2)), matmul="fusetrace").lower(q, k, k).stages["chains"]
    assert not any(isinstance(node, Map) and node.op == "exp" and node.size == 2 * 257 * 65 for node in graph.nodes)


def test_dropouts_scale_does_not_bias_weights_in_float16():
    """Every weight is 1 before it is scaled, and float16 would round each 4/3 down."""

    def fn(q, k, v, keep):
        weights = jax.nn.softmax(jnp.matmul(q, k.T, preferred_element_type=f32))
        return jnp.matmul(jnp.where(keep, weights / 0.75, 0).astype(f16), v, preferred_element_type=f32)

    zeros, ones, keep = jnp.zeros((256, 64), f16), jnp.ones((256, 64), f16), np.tile(np.arange(256) % 4 > 0, (256, 1))
    jitted = ft.jit(fn, matmul="fusetrace")
    assert chains(jitted.lower(zeros, zeros, ones, keep))
    np.testing.assert_allclose(jitted(zeros, zeros, ones, keep), 1, rtol=1e-6)
