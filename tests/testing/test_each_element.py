"""`check` sees one wrong element among many right ones, and excuses every element that rounding can explain."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusetrace as ft
from fusetrace.testing import MismatchError, RandomArray, check
from fusetrace.testing.checker.elements import Ranges
from fusetrace.testing.checker.float64 import evaluate_precisely, noisy_evaluator
from fusetrace.testing.checker.oracle import WIDE_EVALUATIONS, Oracle

bf16, f16, f32 = jnp.bfloat16, jnp.float16, jnp.float32
ONE_ELEMENT = "further out than rounding can explain at 1 of"


def normal(*shape, dtype=f32, seed=0):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape), dtype)


def integers(*shape, dtype=f32, seed=0):
    return jnp.asarray(RandomArray(shape, jnp.dtype(dtype).name, "integers", seed).make())


def masked(x):
    return jnp.where(jnp.tri(64, 1000, 500, bool), x / 8, -1e9)


def layer_norm(x):
    return (x - x.mean(1, keepdims=True)) * lax.rsqrt(x.var(1, keepdims=True) + 1e-5)


def scores(q, k, last=True):
    mask = jnp.tri(q.shape[1], dtype=bool).at[-1, -1].set(last)
    return jnp.where(mask, jnp.einsum("hqd,hkd->hqk", q, k, preferred_element_type=f32) / 8, -jnp.inf)


def attention(q, k, v, last=True):
    return jax.nn.softmax(scores(q, k, last)).astype(v.dtype) @ v


# (the function, what a faulty compiler computes in its place, the arguments)
PLANTS = {
    "a wrong sign beside a large fill": (masked, lambda x: masked(-x), lambda: [normal(64, 1000)]),
    "small values lost beside large ones": (
        lambda x: jnp.exp(8 * x),
        lambda x: jnp.where(x < 0.8, 0, jnp.exp(8 * x)),
        lambda: [normal(64, 1000)],
    ),
    "one element of a bfloat16 norm": (
        layer_norm,
        lambda x: layer_norm(x).at[-1, -1].set(0),
        lambda: [normal(64, 1000, dtype=bf16).at[-1, -1].set(0.7)],
    ),
    "the corner of a bfloat16 matmul": (
        jnp.matmul,
        lambda a, b: (a @ b).at[-1, -1].add(2.5),
        lambda: [normal(512, 256, dtype=bf16), normal(256, 512, dtype=bf16, seed=1)],
    ),
    "one entry of an attention mask": (
        attention,
        functools.partial(attention, last=False),
        lambda: [normal(4, 256, 64, dtype=bf16, seed=seed) for seed in range(3)],
    ),
}


@pytest.mark.parametrize(("fn", "wrong", "make_args"), PLANTS.values(), ids=PLANTS)
def test_check_rejects_a_compiler_that_gets_a_few_elements_wrong(fn, wrong, make_args):
    args = make_args()
    check(fn, *args)
    plant = ft.Pass("plant", lambda graph, target: ft.jit(wrong).lower(*args).stages["trace"])
    with pytest.raises(MismatchError, match=r'(?s)rounding can explain.*"plant" is the first to go wrong'):
        check(fn, *args, pipeline=ft.Pipeline.default().insert(plant, after="trace"))


def recurrence(x):
    return lax.scan(lambda h, row: (jnp.tanh(h / 2 + row),) * 2, jnp.zeros_like(x[0]), x)[1]


KINDS = {
    "a softmax": jax.nn.softmax,
    "a cumulative sum": lambda x: jnp.abs(x).cumsum(1),
    "a loop": recurrence,
    "the gradient of a loop": jax.grad(lambda x: recurrence(x).astype(f32).sum()),
    "the gradient of a norm": jax.grad(lambda x: (layer_norm(x) * jnp.cos(jnp.arange(100.0))).sum()),
}


@pytest.mark.parametrize(
    ("dtype", "error"), [(f32, 1e-4), pytest.param(f16, 0.02, marks=pytest.mark.slow), (bf16, 0.15)]
)
@pytest.mark.parametrize("fn", KINDS.values(), ids=KINDS)
def test_one_element_of_middling_size_is_held_to_its_precision(fn, dtype, error):
    def beside_a_fill(x):
        return jnp.pad(fn(x), 1, constant_values=6e4)

    x = normal(16, 100, dtype=dtype)
    oracle, got = Oracle(beside_a_fill, [x]), np.array(ft.jit(beside_a_fill)(x))
    assert oracle.objection_to_values([got]) is None
    got.flat[np.argsort(np.abs(got.astype(f32)), axis=None)[got.size // 2]] *= 1 + error
    assert oracle.objection_to_values([got]) is not None


def test_each_part_of_a_small_complex_value_counts():
    z = RandomArray((40, 50), "complex64").make()
    oracle = Oracle(lambda z: jnp.exp(6 * z) * z.sum(0), [z])
    right = (np.exp(6 * z.astype(np.complex128)) * z.sum(0, np.complex128)).astype(np.complex64)
    assert oracle.objection_to_values([right]) is None
    right.flat[np.abs(right).argmin()] = right.flat[np.abs(right).argmin()].conjugate()
    assert ONE_ELEMENT in oracle.objection_to_values([right])


def running_attention(q, k, v):
    """It rounds the weights before they are normalised, and so rounds each of them differently."""
    s = scores(q, k)
    weights = jnp.exp(s - s.max(-1, keepdims=True))
    mixed = jnp.matmul(weights.astype(v.dtype), v, preferred_element_type=f32)
    return (mixed / weights.sum(-1, keepdims=True)).astype(v.dtype)


def one_after_another(terms):
    return lax.scan(lambda total, term: (total + term, None), jnp.zeros_like(terms[0]), terms)[0]


# (the function, what a correct compiler may compute in its place, the arguments)
OTHER_ROUNDINGS = {
    "attention with a running maximum": (
        attention,
        running_attention,
        lambda: [normal(2, 128, 64, dtype=bf16, seed=seed) for seed in range(3)],
    ),
    "a norm that rounds only once": (
        layer_norm,
        lambda x: layer_norm(x.astype(f32)).astype(x.dtype),
        lambda: [normal(64, 300, dtype=bf16)],
    ),
    "additions in another order": (
        lambda a, b, c: a + b + c,
        lambda a, b, c: a + (b + c),
        lambda: normal(3, 20_000),
    ),
    "a matmul in one long run": (
        lambda a, b: a.T @ b,
        lambda a, b: one_after_another(a[:, :, None] * b[:, None]),
        lambda: jnp.abs(normal(2, 2000, 40)),
    ),
    "sorted terms that cancel": (lambda x: x.sum(0), one_after_another, lambda: [normal(128, 500).sort(0)]),
    "a cheap exponential": (jnp.exp, lambda x: jnp.exp2(x * f32(np.log2(np.e))), lambda: [15 * normal(20_000)]),
}


@pytest.mark.parametrize(("fn", "rival", "make_args"), OTHER_ROUNDINGS.values(), ids=OTHER_ROUNDINGS)
def test_no_element_of_another_correct_rounding_is_rejected(fn, rival, make_args):
    args = list(make_args())
    got = np.asarray(rival(*args))
    assert (got != jax.jit(fn)(*args)).any()
    assert Oracle(fn, args)._judge_elements(0, got, None) is None


@pytest.mark.parametrize("dtype", [f32, bf16])
def test_what_a_shard_map_computes_is_not_taken_for_exact(dtype):
    mesh = jax.make_mesh((1,), ("rows",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:1])
    fn = jax.shard_map(layer_norm, mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows"))
    x = np.asarray(normal(16, 300, dtype=dtype))
    oracle, got = Oracle(fn, [x]), np.array(layer_norm(jnp.asarray(x[:, ::-1], f32)).astype(dtype)[:, ::-1])
    assert oracle._judge_elements(0, got, None) is None
    got[3, 4] += 1
    assert ONE_ELEMENT in oracle._judge_elements(0, got, None)


@pytest.mark.parametrize(
    ("precision", "on_gpu", "allowed"), [("default", True, True), ("default", False, True), ("highest", True, False)]
)
def test_tf32_passes_only_where_the_program_allows_it(precision, on_gpu, allowed):
    args = list(np.asarray(normal(2, 48, 48)))
    jaxpr = jax.make_jaxpr(functools.partial(jnp.matmul, precision=precision))(*args)
    ranges, noisy = Ranges(np.asarray(evaluate_precisely(jaxpr, args)[0]), f32), noisy_evaluator(jaxpr, args)
    for seed in range(WIDE_EVALUATIONS):
        ranges.add(np.asarray(noisy(seed, wide=True, on_gpu=on_gpu)[0]))
    a, b = ((x.view(np.uint32) >> 13 << 13).view(np.float32) for x in args)
    assert (ranges.objection(a @ b) is None) == allowed


EXACT = {
    "a sum of products": lambda x: (x * x[::-1] + x).sum(1),
    "a matmul": lambda x: x @ x.T,
    "a cumulative sum": lambda x: x.cumsum(1),
    "a scatter": lambda x: x.at[jnp.arange(24) % 5].add(x),
    "a gradient through a loop": jax.grad(lambda x: lax.fori_loop(0, 2, lambda _, c: c * x[0] + 1, x).sum()),
}


@pytest.mark.parametrize("dtype", [f32, bf16, f16])
@pytest.mark.parametrize("fn", EXACT.values(), ids=EXACT)
def test_small_integers_are_compared_bit_for_bit(fn, dtype):
    x = integers(24, 40, dtype=dtype)
    oracle, got = Oracle(fn, [x]), np.array(ft.jit(fn)(x))
    assert oracle.objection_to_values([got]) is None
    got.view(f"uint{8 * got.itemsize}").flat[np.abs(got.astype(f32)).argmax()] += 1
    assert "should be exactly" in oracle._judge_elements(0, got, None)


def test_an_exact_element_is_told_from_inexact_neighbours():
    x = integers(8, 100).at[1:].add(0.1)
    oracle = Oracle(lambda x: x.sum(1), [x])
    nudged = np.nextafter(np.asarray(x.sum(1)), np.inf)
    assert ONE_ELEMENT in oracle.objection_to_values([nudged])


def test_the_sign_of_a_zero_counts_unless_it_is_a_sum():
    x = np.float32([[-1, -2], [1, 2]])
    assert "should be exactly -0.0" in Oracle(lambda x: x * 0, [x]).objection(jnp.zeros((2, 2)))
    assert Oracle(lambda x: (x * 0).sum(1), [x]).objection(jnp.array([-0.0, 0.0])) is None


# Each gives NaN or an infinity in some evaluations of its first element, and about this value in the others.
SOMETIMES_NOT_FINITE = {
    "the root of what cancelled": (lambda x: jnp.sqrt(x / 3 * 3 - x), np.float32([0.7, 0]), 0.0),
    "a value that nearly overflows": (lambda x: (x / 3 * 3).astype(f16), np.float32([65519.99, 1]), 65504.0),
    "a subnormal that JAX flushes": (lambda x: jnp.log(jnp.exp(x)), np.float32([-90, 1]), -90.0),
}


@pytest.mark.parametrize(("fn", "x", "right"), SOMETIMES_NOT_FINITE.values(), ids=SOMETIMES_NOT_FINITE)
def test_a_wrong_finite_value_is_caught_where_other_evaluations_are_not_finite(fn, x, right):
    oracle, got = Oracle(fn, [x]), np.array(fn(jnp.asarray(x)))
    got[0] = right
    assert oracle.objection_to_values([got]) is None
    got[0] = 5
    assert oracle.objection_to_values([got]) is not None


def test_an_exact_quotient_is_held_to_its_value():
    x = np.arange(-20, 20, dtype=np.float32)
    oracle = Oracle(lambda x: jnp.round(x / 2).astype(jnp.int8), [x])
    assert oracle.objection(lax.round(x / 2).astype(jnp.int8))


def test_jaxs_error_in_an_exact_sum_excuses_no_greater_one():
    ranges = Ranges(np.array([1024.0]), np.dtype(np.float32))
    ranges.add(np.float32([1016]), by_jax=True)
    assert ranges.objection(np.float32([1024])) is ranges.objection(np.float32([1016])) is None
    assert ranges.objection(np.float32([1032])) and ranges.objection(np.float32([1008]))


@pytest.mark.parametrize("fn", [jnp.log1p, jnp.arctanh])
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_a_float64_result_is_not_held_to_jaxs_rougher_one(fn, dtype):
    x = np.linspace(-0.45, 0.45, 4001)
    with jax.enable_x64(True):
        check(fn, x if dtype == np.float64 else np.concatenate([x + 0.01j, x + 1j * x[::-1], x * 0.5 + 0.3j]))


def test_a_product_of_two_sums_that_are_zero_may_have_either_sign():
    def fn(x):
        sums = x.sum(0)
        return sums * sums[::-1]

    oracle = Oracle(fn, [np.zeros((2, 64), np.float32)])
    assert oracle.objection(jnp.full(64, -0.0, jnp.float32)) is None
    assert oracle.objection(jnp.full(64, 1e-30, jnp.float32))


def test_the_product_of_two_sums_that_are_zero_may_have_either_sign():
    def fn(x):
        rows = x.sum(1)
        return rows * rows.sum()

    x = np.zeros((8, 2), np.float32)
    noisy = noisy_evaluator(jax.make_jaxpr(fn)(x), [x])
    signs = np.signbit([noisy(seed, wide=True)[0] for seed in range(WIDE_EVALUATIONS)])
    assert signs.any(0).all() and not signs.all(0).any()


@pytest.mark.parametrize("fill", [-1e9, -1e30, float(np.finfo(np.float32).min)])
def test_a_row_that_is_all_masked_leaves_wide_noise_some_finite_draws(fill):
    def fn(x):
        return jax.nn.softmax(jnp.where(jnp.tri(8, k=-1, dtype=bool), x * 0.3, fill)).sum(0)

    x = normal(8, 8)
    noisy = noisy_evaluator(jax.make_jaxpr(fn)(x), [x])
    draws = np.array([noisy(seed, wide=True)[0] for seed in range(WIDE_EVALUATIONS)])
    assert np.isclose(draws, fn(x), rtol=1e-4).all(1).sum() >= WIDE_EVALUATIONS // 2
