"""The oracle must catch small faults, and excuse only what rounding can explain."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax

from fusetrace import compat
from fusetrace.testing import RandomArray, check
from fusetrace.testing.checker.float64 import evaluate_precisely, noisy_evaluator
from fusetrace.testing.checker.oracle import Oracle
from fusetrace.testing.checker.subnormals import to_float32, to_float64
from fusetrace.testing.checker.xla import jit_reference, quick_options

bf16, f32, fp8, fp4 = jnp.bfloat16, jnp.float32, jnp.float8_e4m3fn, jnp.float4_e2m1fn
X = np.random.default_rng(0).standard_normal((64, 1000), dtype=np.float32)


def objection(fn, rival, *args, **options):
    return Oracle(fn, args, **options).objection(rival(*map(jnp.asarray, args)))


def truncate_to_bf16(x):
    return lax.bitcast_convert_type((lax.bitcast_convert_type(x, jnp.uint32) >> 16).astype(jnp.uint16), bf16)


FAULTS = {
    "an error of 30 ulps": (jnp.exp, lambda x: jnp.exp(x) * (1 + 30 * 2.0**-23), "L2 error"),
    "one dropped term": (lambda x: x.sum(1), lambda x: x.at[5, 7].set(0).sum(1), "L2 error"),
    "a cancelling variance": (
        lambda x: (x + 300).var(1),
        lambda x: ((x + 300) ** 2).mean(1) - (x + 300).mean(1) ** 2,
        "L2 error",
    ),
    "a removed round trip": (lambda x: x - x.astype(bf16).astype(f32), jnp.zeros_like, "L2 error"),
    "a truncating cast": (lambda x: x.astype(bf16), truncate_to_bf16, "L2 error"),
    "one wrong fp4 value": (lambda x: (x * 3).astype(fp4), lambda x: (x.at[0, 0].add(1) * 3).astype(fp4), "L2 error"),
    "a lost NaN": (jnp.sqrt, lambda x: jnp.sqrt(jnp.maximum(x, 0)), "NaN or inf"),
    "the other infinity": (lambda x: x / 0, lambda x: jnp.abs(x) / 0, "NaN or inf"),
    "the last of tied maxima": (
        lambda x: jnp.round(x).argmax(1),
        lambda x: 999 - jnp.round(x)[:, ::-1].argmax(1),
        "differs",
    ),
    "equal prefixes of an exact sum that part": (
        lambda x: (jnp.diff((x > 2).astype(f32).cumsum(1)) > 0).sum(1),
        lambda x: (x[:, 1:] > 2).sum(1) + 200,
        "differs",
    ),
    "one wrong comparison": (lambda x: x * 3 > 1, lambda x: x.at[0, 0].set(-9) * 3 > 1, "at 1 of 64000"),
    "other random bits": (
        lambda x: x + jax.random.uniform(jax.random.key(0), x.shape),
        lambda x: x + jax.random.uniform(jax.random.key(1), x.shape),
        "L2 error",
    ),
    "a wider type": (lambda x: x.astype(bf16), lambda x: x, "is float32[64, 1000]"),
    "a kept axis": (lambda x: x.max(1), lambda x: x.max(1, keepdims=True), "is float32[64, 1]"),
    "a list for a tuple": (lambda x: (x,), lambda x: [x], "structure"),
    "a fault deep in a tree": (lambda x: {"a": [x, x]}, lambda x: {"a": [x, -x]}, "result['a'][1]"),
}


@pytest.mark.parametrize(("fn", "faulty", "words"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_caught(fn, faulty, words):
    assert words in objection(fn, faulty, X)


def reordered_sum(x):
    return x[:, ::-1].reshape(64, 8, 125).sum(1).sum(1)


def centred(x, total):
    return x - total(x)[:, None] / 1000


ROUNDINGS = {
    "another order of summation": (lambda x: x.sum(1), reordered_sum),
    "a sum that cancels to nothing": (
        lambda x: centred(x, lambda x: x.sum(1)).sum(),
        lambda x: reordered_sum(centred(x, reordered_sum)).sum(),
    ),
    "the sign of what cancelled": (
        lambda x: centred(x, lambda x: x.sum(1)).sum(1) > 0,
        lambda x: reordered_sum(centred(x, reordered_sum)) > 0,
    ),
    "quantised values on a boundary": (
        lambda x: (jnp.round(x * 16) * 0.1 / 0.1).astype(fp8),
        lambda x: (jnp.round(x * 16) * (1 + 2.0**-23)).astype(fp8),
    ),
    "integers cut from a boundary": (
        lambda x: (jnp.round(x * 16) * 0.1 / 0.1).astype(jnp.int32),
        lambda x: (jnp.round(x * 16) * (1 - 2.0**-24)).astype(jnp.int32),
    ),
}


@pytest.mark.parametrize(("fn", "rival"), ROUNDINGS.values(), ids=ROUNDINGS)
def test_rounding_is_excused_unless_exactness_is_asked_for(fn, rival):
    assert objection(fn, rival, X) is None
    assert "differs" in objection(fn, rival, X, exact=True)


def test_halfway_values_may_all_round_to_even():
    def fn(x, shift):
        return lax.cumsum(x + shift, 0).var()

    x, shift = RandomArray((257, 128), "bfloat16", seed=62).make(), RandomArray((), "bfloat16", seed=97).make()
    shifted = (x.astype(np.float32) + shift.astype(np.float32)).astype(bf16)
    right = shifted.astype(np.float64).cumsum(0).astype(bf16).astype(np.float64).var().astype(bf16)
    assert check(fn, x, shift) == right == 516
    assert "L2 error" in Oracle(fn, [x, shift]).objection(jnp.asarray(508, bf16))


def test_equal_prefixes_of_a_cumlogsumexp_may_part():
    def fn(x):
        return lax.cumlogsumexp((x - x.max(1, keepdims=True)).astype(f32), 0).argmax(0)

    x = RandomArray((96, 12), "int32", values="positive", seed=81).make()
    last_rises = check(fn, x)
    assert "differs" in Oracle(fn, [x]).objection(last_rises - 20)


def test_nan_times_a_false_mask_may_be_nan_in_float64(x64):
    x = np.ones((3001, 5))
    x[0, 0], x[1, 1] = np.nan, np.inf
    fn = jax.grad(lambda x: jnp.square(x.max()))
    assert np.isnan(check(fn, x)).all()
    assert "NaN or inf" in Oracle(fn, [np.ones_like(x)]).objection(jnp.full_like(x, np.nan))


def test_the_maximum_of_a_long_row_keeps_its_nan():
    x = np.where(np.arange(1000) == 5, np.float32("nan"), X)
    oracle = Oracle(lambda x: x.max(1), [x])
    assert oracle.objection(x.max(1)) is None
    assert "NaN or inf" in oracle.objection(np.nanmax(x, 1))


def test_a_true_nan_passes_where_rounding_leaves_jax_a_finite_value():
    def fn(x):
        centred = x - x.mean(1, keepdims=True)
        return centred / jnp.abs(centred).max(1, keepdims=True)

    x = np.repeat(X[:, :1], 6, 1)
    x[0] = X[0, :6]
    truth = np.full_like(x, np.nan)
    truth[0] = fn(x)[0]
    assert np.isfinite(jax.jit(fn)(x)[1:]).any()

    oracle = Oracle(fn, [x])
    assert oracle.objection(truth) is None
    assert "NaN or inf" in oracle.objection(np.full_like(x, np.nan))
    assert "NaN or inf" in oracle.objection(np.where(np.isnan(truth), np.inf, truth))


def test_a_finite_value_fails_where_only_float64_has_one():
    x = np.float32([1, 1e30])
    assert "NaN or inf" in Oracle(lambda x: jnp.sqrt(x * x + 1), [x]).objection(np.float32([2**0.5, 7]))


def test_jax_agrees_with_itself_on_a_bfloat16_matmul():
    fn = jax.grad(lambda b, a: jnp.square((a @ b).astype(f32)).sum())
    a, b = X[:60, :12].reshape(5, 3, 2, 6, 4).astype(bf16), X[:4, :16].astype(bf16)
    assert objection(fn, jax.jit(fn), b, a) is None


def test_exactness_tells_the_zeros_apart():
    assert "differs" in objection(lambda x: x * 0, jnp.zeros_like, X, exact=True)


def absorbed(x):
    """Zero in float32, and `x` in float64."""
    return lax.optimization_barrier(x + 2.0**30) - 2.0**30


def while_loop(x, steps=1):
    return lax.while_loop(lambda c: c[0] < steps, lambda c: (c[0] + 1, absorbed(c[1])), (0, x))[1]


NESTINGS = {
    "jit": jax.jit(absorbed),
    "checkpoint": jax.checkpoint(absorbed),
    "custom_jvp": lambda x: jax.nn.relu(absorbed(x)),
    "custom_vmap": jax.custom_batching.sequential_vmap(absorbed),
    "composite": lax.composite(absorbed, "test.absorbed"),
    "custom_linear_solve": lambda x: lax.custom_linear_solve(lambda v: v, x, lambda _, b: absorbed(b)),
    "scan": lambda x: lax.scan(lambda c, a: (c, absorbed(a * c + 0 * x[0])), 1.0, x)[1],
    "while": while_loop,
    "batched while": lambda x: jax.vmap(while_loop)(x, jnp.arange(1, 4)),
    "cond": lambda x: lax.cond(x[0] > 0, absorbed, jnp.negative, x),
    "reduce": lambda x: lax.reduce(jnp.stack([x + 2.0**30, 0 * x - 2.0**30]), 0.0, lambda a, b: b + a, (0,)),
    "scatter": lambda x: jnp.full(3, 2.0**30).at[jnp.arange(3)].add(x) - 2.0**30,
    "matmul": lambda x: jnp.eye(3) @ (x + 2.0**30) - 2.0**30,
}


@pytest.mark.parametrize("fn", NESTINGS.values(), ids=NESTINGS)
def test_float64_reaches_inside(fn):
    x = np.float32([1, 2, 3])
    jaxpr = jax.make_jaxpr(fn)(x)
    np.testing.assert_array_equal(evaluate_precisely(jaxpr, [x])[0], x)
    assert not np.array_equal(noisy_evaluator(jaxpr, [x])(0)[0], x)


@pytest.mark.parametrize("dtype", [bf16, jnp.float16, fp8, fp4, jnp.int8])
def test_float64_keeps_narrowing_casts(dtype):
    (result,) = evaluate_precisely(jax.make_jaxpr(lambda x: x.astype(dtype).astype(f32))(X), [X])
    np.testing.assert_array_equal(result, X.astype(dtype).astype(np.float64))


def test_noise_is_small_and_keeps_ties():
    x = np.repeat(X[0], 2)
    noisy = noisy_evaluator(jax.make_jaxpr(jnp.exp)(x), [x])
    up, down = (np.asarray(noisy(seed)[0]) / np.exp(x.astype(np.float64)) - 1 for seed in (0, 1))
    assert np.all(np.abs(up) <= 2.5 * 2.0**-23)
    assert np.all(up * down < 0)
    np.testing.assert_array_equal(up[::2], up[1::2])


def test_the_true_result_is_accepted_where_jax_has_a_fault():
    sixes, negative = np.float32([-6, 6, 3]).astype(fp4), np.array([-1, -8, 3], jnp.int4)
    oracle = Oracle(lambda x: x.astype(jnp.int32), [sixes])
    assert oracle.objection(jnp.array([-6, 6, 3])) is None
    assert "differs" in oracle.objection(jnp.array([-6, 5, 3]))
    assert Oracle(lax.population_count, [negative]).objection(jnp.array([4, 1, 2], jnp.int4)) is None
    assert Oracle(lambda x: lax.mulhi(x, x), [negative]).objection(jnp.array([0, 4, 0], jnp.int4)) is None


def test_a_small_negative_number_is_not_nan_in_a_type_without_negative_zero():
    x = np.float32([-1e-9, 1])
    assert Oracle(lambda x: x.astype(jnp.float8_e4m3fnuz), [x]).objection(jnp.array([0, 1], "float8_e4m3fnuz")) is None


def test_scipy_settles_the_last_digits_of_a_float64_series(x64):
    a, b, x = np.random.default_rng(0).uniform([1, 1, 0], [30, 30, 1], (200, 3)).T
    oracle = Oracle(lax.betainc, [a, b, x])
    assert oracle.objection(jnp.asarray(scipy.special.betainc(a, b, x))) is None
    assert "L2 error" in oracle.objection(jnp.asarray(scipy.special.betainc(a, b, x) * (1 + 1e-12)))


def test_an_argument_that_was_overwritten_is_noticed():
    x = X.copy()
    oracle = Oracle(lambda tree: -tree["x"], [{"x": x}])
    assert oracle.objection_to_arguments([{"x": x}]) is None
    x[3, 4] = 0
    assert "args[0]['x'] was changed at 1 of 64000" in oracle.objection_to_arguments([{"x": x}])


def test_sums_tie_only_if_their_terms_are_in_the_same_order():
    def largest_sum(x):
        return x.sum(1).argmax()

    terms = np.abs(X[0, :6])
    assert Oracle(largest_sum, [np.stack([terms, terms])]).objection(jnp.int32(1)) is not None
    oracle = Oracle(largest_sum, [np.stack([terms, terms[::-1]])])
    assert oracle.objection(jnp.int32(0)) is None and oracle.objection(jnp.int32(1)) is None


def test_a_long_chain_of_pads_is_kept_from_the_emitters_that_would_take_hours():
    chain = jax.make_jaxpr(jax.grad(lambda x: lax.cummin(x).sum()))(X[0])
    assert quick_options(chain).keys().isdisjoint(compat.OLD_CPU_EMITTERS)
    assert quick_options(jax.make_jaxpr(jnp.exp)(X)).keys() >= compat.OLD_CPU_EMITTERS.keys()


def test_casts_keep_the_subnormals_of_float32(x64):
    bits = np.array([0, 1, 2, 12345, 0x7FFFFF, 0x800000, 0x3F800000, 0x7F800000], np.uint32)
    singles = np.concatenate([bits, bits | 0x80000000]).view(np.float32)
    assert np.asarray(jax.jit(to_float64)(singles)).tobytes() == singles.astype(np.float64).tobytes()
    halves = singles.astype(bf16)
    assert np.asarray(jax.jit(to_float64)(halves)).tobytes() == halves.astype(np.float64).tobytes()
    doubles = np.outer(singles.astype(np.float64), [0.3, 0.5, 1, 1.5])
    assert np.asarray(jax.jit(to_float32)(doubles)).tobytes() == doubles.astype(np.float32).tobytes()


ZEROS = np.zeros(4, np.float32)
SUBNORMALS = {
    "as a divisor": (lambda x: x / jnp.nextafter(x, 1), ZEROS, ZEROS + np.inf),
    "in a logarithm": (lambda x: jnp.log(jnp.exp(x - 90) + x), ZEROS - 90, ZEROS + np.inf),
    "as a truth value": (lambda x: 2 * jnp.exp(x - 90).astype(bool), np.int32([2] * 4), np.int32([1] * 4)),
}


@pytest.mark.parametrize("fn, right, wrong", SUBNORMALS.values(), ids=SUBNORMALS)
def test_a_subnormal_that_jax_flushes_may_be_kept(fn, right, wrong):
    oracle = Oracle(fn, [ZEROS])
    with jax.default_device(jax.devices("cpu")[0]):
        assert not np.array_equal(jit_reference(fn, [ZEROS])(ZEROS), right)
    assert oracle.objection_to_values([right]) is None
    assert oracle.objection_to_values([wrong]) is not None


@pytest.mark.parametrize("fn", [jnp.sum, lambda x: jax.lax.cumsum(x, reverse=True)[0]], ids=["sum", "cumsum"])
def test_a_float64_sum_may_be_more_accurate_than_jaxs(fn, x64):
    x = np.array([1.0, *[2.0**-54] * 30, -1.0, 2.0**-50])
    oracle = Oracle(fn, [x])
    assert oracle._precise[0] == math.fsum(x) != oracle._jitted[0]
    assert oracle.objection_to_values([np.float64(math.fsum(x))]) is None
    assert oracle.objection_to_values([np.float64(1e-13)]) is not None


def test_a_float64_softmax_of_many_ties_is_judged_by_its_true_sum(x64):
    x = np.full((8, 5, 1, 5, 8), 0.1)
    x[0, 0, 0, 0, 0] = 1
    weights = np.exp(x - 1)
    right = weights / math.fsum(weights.flat)
    oracle = Oracle(lambda x: jax.nn.softmax(x, range(5)), [x])
    assert oracle.objection_to_values([right]) is None
    assert oracle.objection_to_values([right * (1 + 1e-12)]) is not None


def test_nextafter_of_a_type_with_no_sign_steps_towards_its_goal():
    start, goal = np.meshgrid(*[np.array([0, 1, 126, 127, 128, 129, 254, 255])] * 2)
    right = np.where((start == 255) | (goal == 255), 255, start + np.sign(goal - start))
    x, y, right = (each.astype(np.uint8).view(jnp.float8_e8m0fnu) for each in (start, goal, right))
    assert np.asarray(check(jnp.nextafter, x, y)).tobytes() == right.tobytes()


@pytest.mark.parametrize("op", [jnp.round, jnp.floor])
def test_an_exact_op_may_give_nan_in_a_type_with_no_zero(op):
    x = np.array([[4, 2, 8, 1], [4, 0.25, np.nan, 2]], np.float32).astype(jnp.float8_e8m0fnu)
    np.testing.assert_array_equal(check(lambda x: op(x).argmin(1), x), [3, 1])
    assert Oracle(lambda x: op(x).argmin(1), (x,)).objection(jnp.array([3, 3])) is not None


@pytest.mark.parametrize("is_library_call", [True, False])
def test_a_library_call_may_be_as_rough_as_its_device_makes_it(is_library_call):
    other = jax.devices("cpu")[1]
    terms = np.random.default_rng(0).random((1 << 15, 8), np.float32)
    rough = terms.cumsum(0)[-1]

    def fn(terms):
        if jax.config.jax_default_device == other:
            return jnp.asarray(rough)
        return jnp.eye(8) @ terms.sum(0) if is_library_call else terms.sum(0)

    oracle = Oracle(fn, [terms])
    assert "L2 error" in oracle.objection(jax.device_put(rough, jax.devices("cpu")[0]))
    assert (oracle.objection(jax.device_put(rough, other)) is None) == is_library_call
    assert "L2 error" in oracle.objection(jax.device_put(rough * np.float32(1.0001), other))


def test_a_long_matmul_is_not_blamed_on_the_kernels():
    x = RandomArray((1, 4, 1, 8192), "float32", values="ties", seed=34, strides=(2, 0, 2, -3)).make()
    w = RandomArray((8192, 5), "float32", seed=27, strides=(-5, 1)).make()
    check(lambda x, w: jnp.minimum(lax.cumprod(x, 0), x) @ w, x, w)
