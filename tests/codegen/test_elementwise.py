"""Every elementwise primitive and cast, on every dtype, through `ft.jit` against JAX on CPU."""

import functools

import jax
import ml_dtypes
import numpy as np
import pytest
from jax import lax

import fusetrace as ft
from fusetrace.ir.dtypes import BF16, BOOL, DTYPES, F4, F32, F64, FP8, I4, U4, dtype_of
from fusetrace.ir.ops import OPS
from tests.codegen.scalars import (
    cast,
    cast_sources,
    complaints,
    every_value,
    identical,
    is_subnormal,
    on_cpu,
    operands,
    random_values,
    variants,
)

pytestmark = pytest.mark.usefixtures("x64")

FLOATS = [dtype for dtype in DTYPES if dtype.is_float]
PRIMITIVES = [op for op in OPS.values() if hasattr(lax, f"{op.name}_p")]
SPECIAL = {op.name for op in PRIMITIVES if op.prelude == "special.cuh"}
ON_PATTERNS = {"nextafter", "reduce_precision", "eq_to", "lt_to", "le_to"}
CORRECTLY_ROUNDED = {"add", "sub", "mul", "div", "sqrt", "square"}

# On 4-bit integers JAX refuses abs, and computes the other two on 8 bits.
WRONG_IN_JAX = {(name, dtype) for name in ("abs", "mulhi", "population_count") for dtype in (I4, U4)}
# JAX takes the top bit of this unsigned format for a sign.
WRONG_IN_JAX.add(("nextafter", dtype_of(ml_dtypes.float8_e8m0fnu)))


def fused(function, *arrays):
    return jax.tree.map(np.asarray, ft.jit(function, fallback="error")(*arrays))


def applying(ops, dtype):
    """One function of three arrays that applies all these ops, and gives the results by (name, attributes)."""

    def apply(op, attrs, arrays):
        # The table's own references for these never reach the primitive.
        if op.name in ("fma", "fmuladd", "one_minus_square"):
            return getattr(lax, op.name)(*arrays[: op.arity])
        return op.function(*arrays[: op.arity], *attrs)

    return lambda *arrays: {(op.name, attrs): apply(op, attrs, arrays) for op in ops for attrs in variants(op, dtype)}


ON_VALUES = [op for op in PRIMITIVES if op.supports(F32) and op.name not in SPECIAL | ON_PATTERNS]
on_values = applying(ON_VALUES, F32)


@functools.cache
def rounding_to(dtype):
    def convert(values):
        return lax.convert_element_type(values, dtype.numpy)

    # NumPy keeps the subnormals of float32, and JAX defines the overflow of the narrow types.
    return lambda values: cast(values, dtype) if dtype.bits >= 32 else on_cpu(convert, cast(values, F32))


def allowed_error(name, dtype, exact):
    """How far from the float64 result ours may be, before it is rounded to the dtype."""
    # A bfloat16 quotient, exp, logistic or tanh starts from a fast form.
    if "float" in OPS[name].exact or (name in CORRECTLY_ROUNDED and (name, dtype) != ("div", BF16)):
        return np.zeros_like(exact)
    # In float64 the oracle is the less accurate side: its sinh is hundreds of ulps off.
    relative = 2.0**-42 if dtype == F64 else 2.0**-16 if dtype == BF16 else 2.0**-20
    # The zeros of lgamma are found only to an absolute error.
    scale = np.maximum(np.abs(exact), 1) if name == "lgamma" else np.abs(exact)
    underflow = np.finfo(np.float64 if dtype == F64 else np.float32).tiny
    return np.where(np.isfinite(exact) & (scale != 0), np.maximum(relative * scale, underflow), 0)


def is_rounding_of(got, exact, error, dtype):
    with np.errstate(over="ignore"):
        low, high = (rounding_to(dtype)(np.where(error > 0, exact + side * error, exact)) for side in (-1, 1))
    # In a format without infinities or a sign, one end may fall outside it and be NaN. That end bounds nothing.
    value, lowest, highest = (cast(values, F64) for values in (got, low, high))
    between = ((lowest < value) | np.isnan(lowest)) & ((value < highest) | np.isnan(highest))
    return (between & ~(np.isnan(lowest) & np.isnan(highest))) | identical(got, low) | identical(got, high)


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if not dtype.is_float], ids=str)
def test_integer_and_boolean_ops_equal_jax(dtype, rng):
    arrays = operands(dtype, rng)
    function = applying([op for op in PRIMITIVES if op.supports(dtype) and (op.name, dtype) not in WRONG_IN_JAX], dtype)
    results, expected = fused(function, *arrays), on_cpu(function, *arrays)
    wrong = []
    for key, got in results.items():
        wrong += complaints(key, identical(got, expected[key]), got, expected[key], arrays)
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_float_ops_round_the_true_result(dtype, rng):
    arrays = operands(dtype, rng)
    results, expected = fused(on_values, *arrays), on_cpu(on_values, *(cast(array, F64) for array in arrays))
    wrong = []
    for key, got in results.items():
        exact = expected[key]
        if exact.dtype == bool:
            right = identical(got, exact)
        else:
            right = is_rounding_of(got, exact, allowed_error(key[0], dtype, exact), dtype)
            if dtype == F64:  # The oracle flushes subnormals, inside its functions too.
                right |= (got != 0) & (np.abs(got) <= np.finfo(np.float64).tiny) & (exact == 0)
        wrong += complaints(key, right, got, exact, arrays[: OPS[key[0]].arity])
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_ops_on_float_patterns_equal_jax(dtype, rng):
    arrays = operands(dtype, rng)
    # A narrow NaN's sign and payload are unspecified, and a total order would show them.
    arrays = [np.where(np.isnan(cast(array, F64)), cast(np.nan, dtype), array) for array in arrays]
    function = applying([OPS[name] for name in sorted(ON_PATTERNS) if (name, dtype) not in WRONG_IN_JAX], dtype)
    results, expected = fused(function, *arrays), on_cpu(function, *arrays)
    flushed = is_subnormal(arrays[0]) | is_subnormal(arrays[1])
    wrong = []
    limits = ml_dtypes.finfo(dtype.numpy)
    if ("reduce_precision", (limits.nexp, limits.nmant)) in expected:
        # Before 0.12, JAX changes some fp8 and fp4 values here.
        expected["reduce_precision", (limits.nexp, limits.nmant)] = arrays[0]
    for key, got in results.items():
        wrong += complaints(key, identical(got, expected[key]) | flushed, got, expected[key], arrays[:2])
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_casts_equal_jax(source):
    def to_every_dtype(x):
        return [lax.convert_element_type(x, target.numpy) for target in DTYPES]

    values = cast_sources(source)
    magnitudes = np.abs(cast(values, F64))
    flushed = (magnitudes > 0) & (magnitudes < np.finfo(np.float32).tiny)
    wrong = []
    for target, got, expected in zip(
        DTYPES, fused(to_every_dtype, values), on_cpu(to_every_dtype, values), strict=True
    ):
        if source == F4 and target.is_integer:
            # JAX takes 6 for an overflow, and gives the largest integer.
            expected = cast(np.clip(cast(values, F32), 0 if target.kind == "uint" else -6, 6), target)
        if source == F64 and target.name == "float16":
            # JAX rounds through float32, except on a CPU with AVX512-FP16, where it rounds once.
            expected = cast(cast(values, F32), target)
        wrong += complaints(f"the cast to {target}", identical(got, expected) | flushed, got, expected, [values])
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("bits", [4, 8, 16, 32, 64])
def test_bitcasts_keep_the_pattern(bits, rng):
    dtypes = [dtype for dtype in DTYPES if dtype.bits == bits and dtype != BOOL]
    unsigned = next(dtype for dtype in dtypes if dtype.kind == "uint")
    words = every_value(unsigned) if bits <= 16 else random_values(unsigned, 4096, rng)
    views = [words.view(dtype.numpy) for dtype in dtypes]

    def both_ways(words, views):
        return [
            (lax.bitcast_convert_type(words, view.dtype), lax.bitcast_convert_type(view, words.dtype)) for view in views
        ]

    for dtype, view, (from_words, to_words) in zip(dtypes, views, fused(both_ways, words, views), strict=True):
        assert identical(from_words, view).all(), dtype
        loses_payload = dtype in FP8 or dtype.name == "float16"
        assert ((to_words == words) | (loses_payload & np.isnan(cast(view, F64)))).all(), dtype


@pytest.mark.parametrize("dtype", [BF16, F32, F64], ids=str)
def test_special_functions_round_the_true_result(dtype, rng):
    a, b = (cast(np.exp(1.5 * rng.normal(size=512)), dtype) for _ in range(2))
    unit, signed = cast(rng.uniform(size=512), dtype), cast(8 * rng.normal(size=512), dtype)
    # JAX's polygamma is wrong below -9.
    arrays = (a, b, unit, signed, cast(rng.integers(0, 6, 512), dtype), cast(rng.uniform(-3, 20, 512), dtype))
    results, expected = fused(special_functions, *arrays), on_cpu(special_functions, *(cast(x, F64) for x in arrays))
    assert results.keys() == SPECIAL
    wrong = []
    for name, got in results.items():
        # Both sides subtract logarithms of gamma functions, or terms that cancel at a zero.
        error = np.where(np.isfinite(expected[name]), 1e-11 * np.abs(expected[name]) + 1e-14, 0)
        wrong += complaints(name, is_rounding_of(got, expected[name], error, dtype), got, expected[name], arrays)
    assert not wrong, "\n".join(wrong)


def special_functions(a, b, unit, signed, order, above_minus_three):
    return {
        "digamma": lax.digamma(signed),
        "polygamma": lax.polygamma(order, above_minus_three),
        "zeta": lax.zeta(a, b),
        "igamma": lax.igamma(a, b),
        "igammac": lax.igammac(a, b),
        "igamma_grad_a": lax.igamma_grad_a(a, b),
        "regularized_incomplete_beta": lax.betainc(a, b, unit),
        "bessel_i0e": lax.bessel_i0e(signed),
        "bessel_i1e": lax.bessel_i1e(signed),
    }


def test_special_functions_end_on_any_operand(rng):
    x, y, z = operands(F64, rng, count=1100)
    results = fused(special_functions, x, y, z, x, x, y)
    assert np.isnan(results["igamma"][(x < 0) | (y < 0) | np.isnan(x) | np.isnan(y)]).all()
    assert (results["igamma"][(x > 0) & np.isfinite(x) & (y == np.inf)] == 1).all()
    assert (results["igammac"][(x > 0) & (y == 0)] == 1).all()
    assert (results["zeta"][x == 1] == np.inf).all()
    assert np.isnan(results["digamma"][(x < 0) & (x == np.floor(x))]).all()
    assert (results["bessel_i0e"][np.isinf(x)] == 0).all()
