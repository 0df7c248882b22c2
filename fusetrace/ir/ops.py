"""The table of elementwise ops. Each row says what an op means in JAX and how CUDA C spells it."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p

from fusetrace.ir.dtypes import BOOL, F32, F64, U32, U64, DType, Kind


@dataclass(frozen=True)
class Op:
    """One operation on scalars. All operands have one dtype, except for the condition of `select`.

    A template is a C expression of register values. In it, `{0}` is the first operand and `{attrs[0]}` the first
    attribute. The operands' dtype gives `{format}` (its struct in the prelude), `{register}`, `{bits}`, and `{f}`
    (the "f" of `expf`, or nothing for float64). An op supports the kinds of dtype that it has a template for.
    """

    name: str
    """That of the JAX primitive, if there is one."""
    arity: int
    cost: int
    """About how many SASS instructions it takes, on float32 or else on 32-bit integers."""
    function: Callable[..., Any]
    """Its meaning in JAX. It takes the operands, then the attributes, then the result's dtype if `casts`."""
    real: str = ""
    """The template for floats."""
    _: KW_ONLY
    integer: str = ""
    signed: str = ""
    """The template for signed integers, where it differs from `integer`."""
    boolean: str = ""
    bfloat16: str = ""
    """A template for bfloat16 that also rounds, where that is cheaper than rounding afterwards."""
    only: tuple[DType, ...] = ()
    """If not empty, the only operand dtypes allowed."""
    result: DType | None = None
    """The result's dtype, where it is fixed."""
    casts: bool = False
    """The node chooses the result's dtype, and the C depends on both dtypes, so there is no template."""
    commutative: bool = False
    exact: tuple[Kind, ...] = ()
    """The kinds whose results are representable as they are, and need no rounding or wrapping."""
    prelude: str = ""
    """A further prelude file that the templates need."""

    def template(self, operand_dtype: DType) -> str:
        """Empty if there is none for this kind of dtype."""
        by_kind = {"float": self.real, "int": self.signed or self.integer, "uint": self.integer, "bool": self.boolean}
        return by_kind.get(operand_dtype.kind, "")

    def supports(self, operand_dtype: DType) -> bool:
        if self.casts:
            return operand_dtype.kind != "foreign"
        return bool(self.template(operand_dtype)) and (not self.only or operand_dtype in self.only)

    def reference(self, *arrays: Any, dtype: Any, attrs: tuple[int, ...] = ()) -> Any:
        """Applies the op with JAX. 64-bit operands and results stay 64 bits wide, even where x64 is off."""
        with jax.enable_x64(True):
            return self.function(*arrays, *attrs, dtype) if self.casts else self.function(*arrays, *attrs)


def _maths(name: str, cost: int, function: Callable[..., Any], c_name: str = "") -> Op:
    """A function of one float from CUDA's maths library."""
    return Op(name, 1, cost, function, (c_name or name) + "{f}({0})")


def _own(name: str, arity: int, cost: int, function: Callable[..., Any], **traits: Any) -> Op:
    """A function of floats that the prelude defines under the op's name."""
    operands = ", ".join(f"{{{position}}}" for position in range(arity))
    return Op(name, arity, cost, function, f"{name}({operands})", **traits)


def _special(name: str, arity: int, cost: int, function: Callable[..., Any]) -> Op:
    """A function that the prelude defines under the op's name, for float64 alone."""
    operands = ", ".join(f"{{{position}}}" for position in range(arity))
    return Op(name, arity, cost, function, f"({{register}}){name}({operands})", prelude="special.cuh")


def _any_kind(name: str, arity: int, cost: int, function: Callable[..., Any], template: str, **traits: Any) -> Op:
    """An op that only picks among its operands, and is spelled alike for every dtype."""
    return Op(name, arity, cost, function, template, integer=template, boolean=template, exact=_ALL, **traits)


def _comparison(name: str, function: Callable[..., Any], symbol: str, *, total_order: bool = False) -> Op:
    plain = f"{{0}} {symbol} {{1}}"
    real, cost = (f"total_order({{0}}) {symbol} total_order({{1}})", 5) if total_order else (plain, 1)
    commutative = symbol in ("==", "!=")
    return Op(name, 2, cost, function, real, integer=plain, boolean=plain, result=BOOL, commutative=commutative)


def _round(x: Any, method: int) -> Any:
    return lax.round(x, lax.RoundingMethod(method))


def _one_minus_square(x: Any) -> Any:
    one = lax.full_like(x, 1)
    return lax.mul(lax.add(one, x), lax.sub(one, x))


def _fma(a: Any, b: Any, c: Any) -> Any:
    """Through float64, which holds the product of narrower floats exactly. It may be an ulp off a true FMA."""
    wide_a, wide_b, wide_c = (lax.convert_element_type(x, np.float64) for x in (a, b, c))
    return lax.convert_element_type(wide_a * wide_b + wide_c, a.dtype)


def _reciprocal(x: Any) -> Any:
    return lax.div(lax.full_like(x, 1), x)


def _divisor_scale(divisor: Any) -> Any:
    if divisor.dtype == np.float64:
        return jnp.ones_like(divisor)
    bits = lax.bitcast_convert_type(divisor, np.int32)
    exponent = (bits >> 23) & 0xFF
    ordinary = ((bits << 1) != 0) & (exponent != 0xFF)
    scale = lax.bitcast_convert_type(jnp.where(ordinary, jnp.maximum(253 - exponent, 1), 127) << 23, np.float32)
    return jnp.where(bits < 0, -scale, scale)


def _threefry(*words: Any) -> Any:
    high, low = (lax.convert_element_type(word, np.uint64) for word in threefry2x32_p.bind(*words))
    return (high << 32) | low


_FLOATS: tuple[Kind, ...] = ("float",)
_INTEGERS: tuple[Kind, ...] = ("int", "uint")
_ALL: tuple[Kind, ...] = (*_FLOATS, *_INTEGERS)
_FAST = "fast_math.cuh"

_ROWS = (
    # Arithmetic
    Op("add", 2, 1, lax.add, "{0} + {1}", integer="{0} + {1}", signed="wrapping_add({0}, {1})",
       bfloat16="bf16::add({0}, {1})", commutative=True),
    Op("sub", 2, 1, lax.sub, "{0} - {1}", integer="{0} - {1}", signed="wrapping_sub({0}, {1})",
       bfloat16="bf16::subtract({0}, {1})"),
    Op("mul", 2, 1, lax.mul, "{0} * {1}", integer="{0} * {1}", signed="wrapping_mul({0}, {1})",
       bfloat16="bf16::multiply({0}, {1})", commutative=True),
    Op("div", 2, 15, lax.div, "{0} / {1}", integer="integer_div({0}, {1})"),
    Op("rem", 2, 50, lax.rem, "fmod{f}({0}, {1})", integer="integer_rem({0}, {1})", exact=_ALL),
    Op("neg", 1, 1, lax.neg, "-{0}", integer="wrapping_neg({0})", exact=_FLOATS),
    Op("abs", 1, 1, lax.abs, "fabs{f}({0})", signed="wrapping_abs({0})", exact=_FLOATS),
    Op("sign", 1, 4, lax.sign, "sign_of({0})", integer="sign_of({0})", exact=_ALL),
    Op("square", 1, 1, lax.square, "{0} * {0}", integer="wrapping_mul({0}, {0})"),
    Op("one_minus_square", 1, 1, _one_minus_square, "fma{f}(-{0}, {0}, 1)",
       integer="wrapping_sub(({register})1, wrapping_mul({0}, {0}))"),
    Op("integer_pow", 1, 2, lax.integer_pow, "integer_pow({0}, {attrs[0]})",
       integer="wrapping_pow({0}, {attrs[0]})"),
    Op("fma", 3, 1, _fma, "fma{f}({0}, {1}, {2})"),
    # A term of a contraction. Unlike `mul`, it may be added to its sum without being rounded first.
    Op("product", 2, 0, lax.mul, "{0} * {1}", integer="{0} * {1}", signed="wrapping_mul({0}, {1})", commutative=True),
    Op("fmuladd", 3, 1, _fma, "fma{f}({0}, {1}, {2})"),
    Op("mulhi", 2, 1, lax.mulhi, integer="high_product<{bits}>({0}, {1})", commutative=True, exact=_INTEGERS),
    # Choices
    _any_kind("max", 2, 1, lax.max, "maximum({0}, {1})", commutative=True),
    _any_kind("min", 2, 1, lax.min, "minimum({0}, {1})", commutative=True),
    _any_kind("clamp", 3, 2, lax.clamp, "minimum(maximum({0}, {1}), {2})"),
    _any_kind("select", 3, 1, lax.select, "{0} ? {1} : {2}"),
    # Comparisons
    _comparison("eq", lax.eq, "=="),
    _comparison("ne", lax.ne, "!="),
    _comparison("lt", lax.lt, "<"),
    _comparison("le", lax.le, "<="),
    _comparison("gt", lax.gt, ">"),
    _comparison("ge", lax.ge, ">="),
    _comparison("eq_to", lax.eq_to_p.bind, "==", total_order=True),
    _comparison("lt_to", lax.lt_to_p.bind, "<", total_order=True),
    _comparison("le_to", lax.le_to_p.bind, "<=", total_order=True),
    _own("is_finite", 1, 1, lax.is_finite, result=BOOL),
    # Bits
    Op("and", 2, 1, lax.bitwise_and, integer="{0} & {1}", boolean="bool({0} & {1})", commutative=True, exact=_INTEGERS),
    Op("or", 2, 1, lax.bitwise_or, integer="{0} | {1}", boolean="bool({0} | {1})", commutative=True, exact=_INTEGERS),
    Op("xor", 2, 1, lax.bitwise_xor, integer="{0} ^ {1}", boolean="{0} != {1}", commutative=True, exact=_INTEGERS),
    Op("not", 1, 1, lax.bitwise_not, integer="~{0}", boolean="!{0}", exact=("int",)),
    Op("shift_left", 2, 2, lax.shift_left, integer="shift_left<{bits}>({0}, {1})"),
    Op("shift_right_logical", 2, 2, lax.shift_right_logical, integer="shift_right_logical<{bits}>({0}, {1})"),
    Op("shift_right_arithmetic", 2, 2, lax.shift_right_arithmetic, integer="shift_right_arithmetic<{bits}>({0}, {1})"),
    Op("population_count", 1, 1, lax.population_count, integer="count_ones<{bits}>({0})", exact=_INTEGERS),
    Op("clz", 1, 2, lax.clz, integer="count_leading_zeros<{bits}>({0})", exact=_INTEGERS),
    # The result is the first output word followed by the second.
    Op("threefry", 4, 68, _threefry, integer="threefry({0}, {1}, {2}, {3})", only=(U32,), result=U64),
    # Rounding and casts
    Op("floor", 1, 1, lax.floor, "floor{f}({0})", exact=_FLOATS),
    Op("ceil", 1, 1, lax.ceil, "ceil{f}({0})", exact=_FLOATS),
    Op("round", 1, 3, _round, "round_to_integer({0}, Ties({attrs[0]}))", exact=_FLOATS),
    Op("nextafter", 2, 20, lax.nextafter, "next_after<{format}>({0}, {1})", exact=_FLOATS),
    Op("reduce_precision", 1, 10, lax.reduce_precision, "reduce_precision<{format}, {attrs[0]}, {attrs[1]}>({0})",
       exact=_FLOATS),
    Op("convert", 1, 1, lax.convert_element_type, casts=True),
    Op("bitcast", 1, 0, lax.bitcast_convert_type, casts=True),
    # Powers and logarithms
    _maths("sqrt", 12, lax.sqrt),
    _maths("rsqrt", 4, lax.rsqrt),
    _maths("cbrt", 16, lax.cbrt),
    _maths("exp", 8, lax.exp),
    _maths("exp2", 4, lax.exp2),
    _maths("expm1", 28, lax.expm1),
    _maths("log", 25, lax.log),
    _maths("log2", 25, jnp.log2),
    _maths("log1p", 30, lax.log1p),
    Op("pow", 2, 80, lax.pow, "pow{f}({0}, {1})"),
    _own("logistic", 1, 6, lax.logistic, prelude=_FAST),
    # Trigonometry
    _maths("sin", 25, lax.sin),
    _maths("cos", 25, lax.cos),
    _maths("tan", 25, lax.tan),
    _maths("asin", 25, lax.asin),
    _maths("acos", 25, lax.acos),
    _maths("atan", 20, lax.atan),
    Op("atan2", 2, 45, lax.atan2, "atan2{f}({0}, {1})"),
    _maths("sinh", 25, lax.sinh),
    _maths("cosh", 15, lax.cosh),
    _maths("tanh", 16, lax.tanh),
    _maths("asinh", 45, lax.asinh),
    _maths("acosh", 45, lax.acosh),
    _maths("atanh", 40, lax.atanh),
    # Special functions
    _maths("erf", 25, lax.erf),
    _maths("erfc", 45, lax.erfc),
    _maths("erf_inv", 25, lax.erf_inv, "erfinv"),
    _maths("lgamma", 100, lax.lgamma),
    _special("digamma", 1, 400, lax.digamma),
    _special("polygamma", 2, 4000, lax.polygamma),
    _special("zeta", 2, 4000, lax.zeta),
    _special("igamma", 2, 2000, lax.igamma),
    _special("igammac", 2, 2000, lax.igammac),
    _special("igamma_grad_a", 2, 3000, lax.igamma_grad_a),
    _special("regularized_incomplete_beta", 3, 4000, lax.betainc),
    _special("bessel_i0e", 1, 500, lax.bessel_i0e),
    _special("bessel_i1e", 1, 500, lax.bessel_i1e),
    # Cheaper forms that the passes choose. On float64 they are the exact ones.
    _own("fast_exp", 1, 2, lax.exp, prelude=_FAST),
    _own("fast_reciprocal", 1, 1, _reciprocal, prelude=_FAST),
    _own("fast_div", 2, 6, lax.div, prelude=_FAST),
    _own("fast_logistic", 1, 4, lax.logistic, prelude=_FAST),
    _own("fast_tanh", 1, 2, lax.tanh, prelude=_FAST),
    # 2 ** ((x - shift) * scale). Where the shift is a running maximum, a sum of these is rescaled as that grows.
    _own("shifted_exp2", 3, 3, lambda x, shift, scale: lax.exp2((x - shift) * scale), only=(F32,), prelude=_FAST),
    # What tensor cores make of a float32.
    _own("round_to_tf32", 1, 1, lambda x: lax.reduce_precision(x, 8, 10), only=(F32,), prelude=_FAST),
    # With c = divisor_scale(s), x / s is refine_quotient(x * c, s * c, 1 / (s * c)), and all that needs s alone hoists.
    _own("divisor_scale", 1, 8, _divisor_scale, only=(F32, F64), prelude=_FAST),
    _own("refine_quotient", 3, 5, lambda x, divisor, _: lax.div(x, divisor), only=(F32, F64), prelude=_FAST),
)  # fmt: skip

OPS: Mapping[str, Op] = MappingProxyType({op.name: op for op in _ROWS})
