"""Complex exponentials, logarithms and powers, and the trigonometric and hyperbolic functions."""

import math

from fusetrace.tracer.complex.arithmetic import (
    Scaled,
    add,
    divide,
    equal,
    magnitude,
    multiply,
    negate,
    one_like,
    sqrt,
)
from fusetrace.tracer.complex.values import Complex, Real, where

_TANH_IS_ONE = 20
"""Beyond this, the real tanh rounds to 1 in float64."""


def _exp_overflows(x: Real) -> Real:
    return x > math.floor(math.log(x.limits.max))


def exp(z: Complex) -> Complex:
    x, y = z
    # A sine or a cosine may bring an overflowing exponential back into range, so that is applied in two halves.
    is_large = _exp_overflows(x)
    first = where(is_large, x * 0.5, x).apply("exp")
    second = where(is_large, first, x.like(1))
    return Complex(first * y.apply("cos") * second, where(y.equals(0), 0, first * y.apply("sin") * second))


def exp2(z: Complex) -> Complex:
    return exp(multiply(Complex(z.real.like(math.log(2)), z.real.like(0)), z))


def expm1(z: Complex) -> Complex:
    x, y = z
    whole, half_sine = exp(z), (y * 0.5).apply("sin")
    near_zero = x.apply("expm1") * y.apply("cos") - half_sine * half_sine * 2
    return Complex(where(x > 1, whole.real - 1, near_zero), whole.imag)


def logistic(z: Complex) -> Complex:
    return divide(one_like(z), add(one_like(z), exp(negate(z))))


def _plus_squares(start: Real, z: Complex) -> Real:
    """`start + |z|²`, with every rounding error added back, since the terms nearly cancel."""
    total, error = start, start.like(0)
    for part in z:
        square = part * part
        before, total = total, total + square
        added = total - before
        error = error + part.apply("fma", part, -square) + ((before - (total - added)) + (square - added))
    return total + error


def _log_with(z: Complex, squared_magnitude_less_one: Real) -> Complex:
    is_near_unit_circle = abs(squared_magnitude_less_one) < 0.5
    real = where(is_near_unit_circle, squared_magnitude_less_one.apply("log1p") * 0.5, Scaled.of(z).log_magnitude())
    return Complex(real, z.imag.apply("atan2", z.real))


def log(z: Complex) -> Complex:
    return _log_with(z, _plus_squares(z.real.like(-1), z))


def log1p(z: Complex) -> Complex:
    return _log_with(Complex(z.real + 1, z.imag), _plus_squares(z.real * 2, z))


def log2(z: Complex) -> Complex:
    return Complex(*(part * (1 / math.log(2)) for part in log(z)))


def log_add_exp(z: Complex, w: Complex) -> Complex:
    """As `jnp.logaddexp`, whose imaginary part lies between -pi and pi."""
    larger, smaller = w.unless(z.real > w.real, *z), z.unless(z.real > w.real, *w)
    x, y = add(larger, log1p(exp(add(smaller, negate(larger))))).unless(smaller.real.equals(-math.inf), *larger)
    return Complex(x, y - ((y + math.pi) / (2 * math.pi)).apply("floor") * (2 * math.pi))


def power(z: Complex, w: Complex) -> Complex:
    size, angle = magnitude(z), z.imag.apply("atan2", z.real)
    scale = size.apply("pow", w.real) * (-w.imag * angle).apply("exp")
    turn = w.real * angle + w.imag * size.apply("log")
    result = Complex(scale * turn.apply("cos"), scale * turn.apply("sin"))
    is_real_power = w.imag.equals(0)
    of_infinity = z.real.equals(math.inf) & z.imag.equals(0) & is_real_power
    result = result.unless((size.equals(0) & is_real_power & (w.real > 0)) | (of_infinity & (w.real < 0)), 0, 0)
    result = result.unless(of_infinity & (w.real > 0), math.inf, 0)
    return result.unless((is_real_power & w.real.equals(0)) | equal(z, one_like(z)), 1, 0)


def atan2(y: Complex, x: Complex) -> Complex:
    """-i log((x + iy) / sqrt(x² + y²))."""
    i, minus_i = (Complex(x.real.like(0), x.real.like(sign)) for sign in (1, -1))
    squares = add(multiply(x, x), multiply(y, y))
    # This root, unlike JAX's `sqrt`, takes the side of its cut from the sign of a zero.
    real, imag = sqrt(squares)
    root = Complex(real, abs(imag).negated_if(squares.imag.has_sign_bit()))
    return multiply(minus_i, log(divide(add(x, multiply(i, y)), root)))


def _sinh_and_cosh(x: Real) -> tuple[Real, Real, Real]:
    """The two functions, and a factor that both still lack. As in `exp`, it keeps them from overflowing early."""
    is_large, half = _exp_overflows(abs(x)), (abs(x) * 0.5).apply("exp")
    sinh = where(is_large, (half * 0.5).negated_if(x < 0), x.apply("sinh"))
    return sinh, where(is_large, half * 0.5, x.apply("cosh")), where(is_large, half, x.like(1))


def sinh(z: Complex) -> Complex:
    (odd, even, factor), y = _sinh_and_cosh(z.real), z.imag
    return Complex(odd * y.apply("cos") * factor, where(y.equals(0), 0, even * y.apply("sin") * factor))


def cosh(z: Complex) -> Complex:
    (odd, even, factor), y = _sinh_and_cosh(z.real), z.imag
    return Complex(even * y.apply("cos") * factor, where(y.equals(0), 0, odd * y.apply("sin") * factor))


def tanh(z: Complex) -> Complex:
    x, y = z
    odd, sine, cosine = x.apply("sinh"), y.apply("sin"), y.apply("cos")
    divisor = odd * odd + cosine * cosine
    result = Complex(odd * x.apply("cosh") / divisor, sine * cosine / divisor)
    one, tail = x.apply("sign"), sine * cosine * 4 * (abs(x) * -2).apply("exp")
    result = result.unless((abs(x) > _TANH_IS_ONE) & y.is_finite(), one, tail).unless(x.is_infinite(), one, 0)
    return Complex(result.real, where(y.equals(0), y, result.imag))


def sin(z: Complex) -> Complex:
    return sinh(z.swapped()).swapped()


def cos(z: Complex) -> Complex:
    return cosh(Complex(-z.imag, z.real))


def tan(z: Complex) -> Complex:
    return tanh(z.swapped()).swapped()
