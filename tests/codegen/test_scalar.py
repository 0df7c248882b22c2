"""The parts of the op table and the prelude that no JAX primitive reaches directly, in hand-built kernels."""

import subprocess
from importlib import resources

import jax
import numpy as np
import pytest

from fusetrace.codegen.scalar import expression, literal, prelude_files
from fusetrace.ir.dtypes import BF16, BOOL, DTYPES, F16, F32, F64, FP8, I8, I32, I64, U32, U64, dtype_of
from fusetrace.ir.ops import OPS
from fusetrace.ir.plan import Kernel
from fusetrace.runtime import bridge, nvrtc
from tests.codegen.scalars import (
    cast,
    cast_sources,
    complaints,
    identical,
    on_cpu,
    operands,
    patterns,
    random_values,
    special_values,
    variants,
)
from tests.runtime.handwritten import PRELUDE

pytestmark = pytest.mark.usefixtures("x64")

PACKAGE = resources.files("fusetrace")
TINY, HUGE = np.finfo(np.float32).tiny, np.finfo(np.float32).max


def prelude(ops, dtypes):
    return "".join((PACKAGE / "codegen" / "prelude" / name).read_text() for name in prelude_files(ops, dtypes))


def call(op, dtype, names="abcd", attrs=(), result=None):
    row = OPS[op]
    return expression(op, names[: row.arity], [dtype] * row.arity, result or row.result or dtype, attrs)


def evaluate(expressions, result, *arrays, ops=(), dtypes=()):
    """Each expression of the operands `a`, `b`, `c` and `d` at each element `i`. All dtypes have 32 bits or more."""
    size, count = arrays[0].size, len(arrays)
    types = [dtype_of(array.dtype) for array in arrays]
    loads = [
        f"const auto {name} = ((const {dtype.register}*)buffers.at[{position}])[i];"
        for position, (name, dtype) in enumerate(zip("abcd", types, strict=False))
    ]
    stores = [f"out[{row * size} + i] = {text};" for row, text in enumerate(expressions)]
    body = "\n".join(loads + stores)
    source = f"""{PRELUDE}{prelude(ops, [*types, *dtypes, result])}
extern "C" __global__ void evaluate(const __grid_constant__ Buffers<{count + 1}, 0> buffers) {{
  auto* out = ({result.register}*)buffers.at[{count}];
  for (int i = threadIdx.x; i < {size}; i += 128) {{
    {body}
  }}
}}
"""
    kernel = Kernel("evaluate", source, (1, 1, 1), (128, 1, 1), count + 1, bytes_read=sum(x.nbytes for x in arrays))
    shape = jax.ShapeDtypeStruct((len(expressions), size), result.numpy)
    return np.asarray(bridge.launch(kernel, arrays, [shape], [], "auto")[0])


def any_floats(count, rng):
    return rng.integers(0, 2**32, count, np.uint32).view(np.float32)


def pairs_of_floats(count, rng):
    special = np.meshgrid(special_values(F32), special_values(F32))
    return [np.concatenate([grid.ravel(), any_floats(count, rng)]) for grid in special]


def assert_right(label, right, got, expected, arguments):
    wrong = complaints(label, right, got, expected, arguments)
    assert not wrong, wrong[0]


def within(got, exact, ulps):
    """Below float32's normal range, anything of that size passes; so does either side of an overflow."""
    with np.errstate(all="ignore"):
        error = np.maximum(ulps * 2.0**-23 * np.abs(exact), np.where(np.abs(exact) < TINY, TINY, 0))
        close = np.abs(np.clip(cast(got, F64), -HUGE, HUGE) - exact) <= error
    return np.where(np.isfinite(exact) & (exact != 0), close, False) | identical(got, cast(exact, F32))


def test_expressions_read_as_written_by_hand():
    assert call("add", F32) == "a + b"
    assert call("add", I32) == "wrapping_add(a, b)"
    assert call("exp", F64) == "exp(a)"
    assert call("div", BF16) == "bf16::round(a / b)"
    assert call("mul", BF16) == "bf16::multiply(a, b)"
    assert call("max", BF16) == "maximum(a, b)"
    assert call("convert", FP8[0], result=F16) == "a"
    assert call("convert", I8, result=BF16) == "(float)a"
    assert expression("mul", "ab", [BF16, BF16], BF16, rounded=False) == "a * b"
    assert [literal(F32.to_bits(x), F32) for x in (0.1, -2, 1e-12)] == ["0.1f", "(-2.0f)", "1e-12f"]


def test_unsupported_operands_are_refused():
    with pytest.raises(ValueError, match="the op exp does not take int32"):
        call("exp", I32)
    with pytest.raises(ValueError, match="cannot bitcast float32 to int8"):
        call("bitcast", F32, result=I8)


def test_a_kernel_gets_only_the_prelude_it_needs():
    assert prelude_files([], [F32, I32]) == ("formats.cuh",)
    assert prelude_files(["add"], [BF16]) == ("formats.cuh", "elementwise.cuh")


def test_literals_have_their_value(rng):
    values = {dtype: np.concatenate([special_values(dtype), random_values(dtype, 16, rng)]) for dtype in DTYPES}
    encoded = [f"{dtype}::encode({literal(int(bits), dtype)})" for dtype in DTYPES for bits in patterns(values[dtype])]
    words = evaluate(encoded, U64, np.zeros(1, np.float32), dtypes=DTYPES)[:, 0]
    for dtype, expected in values.items():
        got, words = words[: expected.size].astype(patterns(expected).dtype).view(dtype.numpy), words[expected.size :]
        assert_right(f"the {dtype} literal", identical(got, expected), got, expected, [expected])


def test_round_encode_and_encode2_agree(rng):
    formats = [dtype for dtype in DTYPES if dtype.is_float and dtype.bits <= 16]
    low = cast_sources(F32)
    high = rng.permutation(low)
    words = [
        f"{dtype}::{text}"
        for dtype in formats
        for text in ("encode(a)", "encode(b)", "encode2(a, b)", f"pattern({dtype}::round(a))")
    ]
    results = evaluate(words, U32, low, high, dtypes=formats).reshape(len(formats), 4, -1)
    rounded = evaluate([f"{dtype}::round(a)" for dtype in formats], F32, low, dtypes=formats)
    for dtype, (first, second, pair, after_rounding), value in zip(formats, results, rounded, strict=True):
        assert (first < 2**dtype.bits).all(), dtype
        assert (pair == first | second << dtype.bits).all(), dtype
        decoded = cast(first.astype(f"u{dtype.numpy.itemsize}").view(dtype.numpy), F32)
        assert_right(f"{dtype}::round", identical(value, decoded), value, decoded, [low])
        assert ((after_rounding == first) | np.isnan(value)).all(), dtype


def test_fast_functions_keep_their_bounds(rng):
    x = np.concatenate([special_values(F32), any_floats(20_000, rng), random_values(F32, 100_000, rng)])
    wide = cast(x, F64)
    growing = 3 + np.minimum(np.abs(wide), 100)
    ulps = {"fast_exp": growing, "fast_logistic": growing, "fast_tanh": 2**13, "fast_reciprocal": 1}
    results = evaluate([call(op, F32) for op in ulps], F32, x, ops=ulps)
    for (op, bound), got in zip(ulps.items(), results, strict=True):
        exact = on_cpu(OPS[op].function, wide)
        flushed = (op == "fast_reciprocal") & (np.abs(x) < TINY) & np.isinf(got)
        assert_right(op, within(got, exact, bound) | flushed, got, exact, [x])


def test_fast_div_keeps_its_bound_over_the_whole_range(rng):
    a, b = pairs_of_floats(200_000, rng)
    (got,) = evaluate([call("fast_div", F32)], F32, a, b, ops=["fast_div"])
    with np.errstate(all="ignore"):
        exact = cast(a, F64) / cast(b, F64)
    nearly_subnormal = (a != 0) & (np.abs(a) < 4 * TINY)
    assert_right("fast_div", within(got, exact, 2) | nearly_subnormal, got, exact, [a, b])


def test_a_refined_quotient_is_correctly_rounded(rng):
    x, divisor = pairs_of_floats(400_000, rng)
    patterns(divisor)[-100_000:] |= 0x7FFFF0  # Significands of nearly all ones have the worst reciprocals.
    scale = "divisor_scale(b)"
    quotient = f"refine_quotient(a * {scale}, b * {scale}, 1 / (b * {scale}))"
    scales, got = evaluate([scale, quotient], F32, x, divisor, ops=["divisor_scale", "refine_quotient"])
    assert identical(scales, on_cpu(OPS["divisor_scale"].function, divisor)).all()
    with np.errstate(all="ignore"):
        expected = x / divisor
        # The remainder underflows for the smallest quotients, and the estimate may overflow for the very largest.
        magnitude = np.abs(cast(x, F64) / cast(divisor, F64))
    at_the_ends = (magnitude > 0) & (magnitude < 2.0**-102) | (np.abs(expected) == HUGE)
    right = identical(got, expected) | (at_the_ends & within(got, cast(expected, F64), 2))
    assert_right("the quotient", right, got, expected, [x, divisor])


def test_fast_forms_are_exact_on_float64(rng):
    pairs = {"fast_exp": "exp", "fast_logistic": "logistic", "fast_tanh": "tanh", "fast_div": "div"}
    fast = [*(call(op, F64) for op in pairs), "fast_reciprocal(a)", "refine_quotient(a, b * divisor_scale(b), 1 / b)"]
    plain = [*(call(op, F64) for op in pairs.values()), "1 / a", "a / b"]
    results = evaluate(fast + plain, F64, *operands(F64, rng)[:2], ops=pairs)
    assert identical(results[: len(fast)], results[len(fast) :]).all()


def test_fma_rounds_once(rng):
    a, b = (random_values(F32, 1000, rng) for _ in range(2))
    (got,) = evaluate([call("fma", F32)], F32, a, b, -(a * b), ops=["fma"])
    assert got.any()
    assert (got == on_cpu(OPS["fma"].function, a, b, -(a * b))).all()


def test_threefry_equals_jax(rng):
    words = [random_values(U32, 1000, rng) for _ in range(4)]
    (got,) = evaluate([call("threefry", U32)], U64, *words, ops=["threefry"])
    with jax.enable_x64(False):
        expected = OPS["threefry"].reference(*words, dtype=np.uint64)
    assert identical(got, np.asarray(expected)).all()


def every_expression(dtype, ops):
    """The (result dtype, expression) of each op that takes `dtype`, on operands `a` to `d` and a condition `p`."""
    for op in ops:
        if op.casts:
            targets = [target for target in DTYPES if op.name == "convert" or target.bits == dtype.bits]
            yield from ((target, call(op.name, dtype, result=target)) for target in targets)
        elif op.supports(dtype):
            names = "pab" if op.name == "select" else "abcd"
            yield from ((op.result or dtype, call(op.name, dtype, names, attrs)) for attrs in variants(op, dtype))


def test_every_expression_has_its_register_type_and_no_undefined_behaviour(tmp_path):
    """The emulator makes signed overflow wrap, which would hide it."""
    ops = [op for op in OPS.values() if not op.prelude]
    blocks = []
    for dtype in DTYPES:
        values = ", ".join(literal(int(bits), dtype) for bits in patterns(special_values(dtype)))
        checks = "\n".join(f"expect(({result.register}*)0, {text});" for result, text in every_expression(dtype, ops))
        blocks.append(f"""void check_{dtype}(bool p) {{
          const {dtype.register} values[] = {{{values}}};
          for (auto a : values) for (auto b : values) {{ const auto c = b, d = a; {checks} }}
        }}""")
    program = f"""#define DEVICE inline
      {prelude([op.name for op in ops], DTYPES)}
      template <class T> void expect(T*, T) {{}}  // Deduction fails unless the value has the pointer's type.
      {"".join(blocks)}
      int main() {{ {"".join(f"check_{dtype}(true);" for dtype in DTYPES)} }}
    """
    flags = ["-std=c++17", "-fsanitize=undefined,float-cast-overflow", "-fsanitize-undefined-trap-on-error"]
    header = ["-include", str(PACKAGE / "runtime" / "emulator" / "cuda_math.h")]
    subprocess.run(["g++", *flags, *header, "-xc++", "-", "-o", tmp_path / "all"], input=program, text=True, check=True)
    assert subprocess.run([tmp_path / "all"], check=False).returncode == 0


@pytest.mark.nvrtc
@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100"])
def test_every_op_and_format_compiles_for_the_gpu(arch):
    """Each op on each type of register, and each format's own code. The rest is those two put together."""
    kernels = []
    for dtype in DTYPES:
        # The long functions have no code that depends on the architecture.
        ops = [op for op in OPS.values() if arch == "sm_90" or op.cost <= 20]
        ops = [op for op in ops if dtype == F32 or not op.prelude]
        if dtype not in (BOOL, I8, I32, U32, I64, U64, F32, F64):
            ops = [OPS["add"], OPS["nextafter"]]
        words = [f"{result}::encode({text})" for result, text in every_expression(dtype, ops)]
        if dtype.bits <= 16:
            words.append(f"{dtype}::encode2(a, b)")
        stores = "\n".join(f"out[{row}] = {word};" for row, word in enumerate(words))
        kernels.append(f"""extern "C" __global__ void on_{dtype}({dtype}::storage* in, long long* out, bool p) {{
          const auto a = {dtype}::decode(in[0]), b = {dtype}::decode(in[1]), c = {dtype}::decode(in[2]), d = a;
          {stores}
        }}\n""")
    cubin = nvrtc.compile(PRELUDE + prelude(OPS, DTYPES) + "".join(kernels), arch)
    assert all(f"on_{dtype}".encode() in cubin for dtype in DTYPES)
