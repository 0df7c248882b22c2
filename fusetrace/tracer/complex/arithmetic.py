"""Complex arithmetic, magnitudes and square roots, with JAX's results at zeros, infinities and NaNs."""

import math
from typing import NamedTuple

from fusetrace.tracer.complex.values import Complex, Real, where


def add(z: Complex, w: Complex) -> Complex:
    return Complex(z.real + w.real, z.imag + w.imag)


def subtract(z: Complex, w: Complex) -> Complex:
    return Complex(z.real - w.real, z.imag - w.imag)


def negate(z: Complex) -> Complex:
    return Complex(-z.real, -z.imag)


def one_like(z: Complex) -> Complex:
    return Complex(z.real.like(1), z.real.like(0))


def multiply(z: Complex, w: Complex) -> Complex:
    return Complex(z.real * w.real - z.imag * w.imag, z.imag * w.real + z.real * w.imag)


def square(z: Complex) -> Complex:
    x, y = z
    return Complex(where(abs(x).equals(abs(y)) & x.is_finite(), 0, (x - y) * (x + y)), x * y * 2)


def one_minus_square(z: Complex) -> Complex:
    return multiply(add(one_like(z), z), subtract(one_like(z), z))


def divide(z: Complex, w: Complex) -> Complex:
    """Smith's method, which divides through by the divisor's larger part and so never squares it."""
    is_steep = abs(w.real) < abs(w.imag)
    # Multiplying both by -i makes the divisor's real part its larger one.
    (a, b), (c, d) = (each.unless(is_steep, each.imag, -each.real) for each in (z, w))
    ratio = d / c
    # The sums below are up to twice their larger term, so very large terms are halved first.
    above, below = (where(_larger(*each) > c.limits.max / 2, 0.5, c.like(1)) for each in (z, w))
    a, b, c, d = a * above, b * above, c * below, d * below
    divisor, rescale = c + d * ratio, below * where(above < 1, 2, c.like(1))
    quotient = Complex((a + b * ratio) / divisor * rescale, (b - a * ratio) / divisor * rescale)
    return _with_limits_of_division(quotient, z, w)


def _with_limits_of_division(quotient: Complex, z: Complex, w: Complex) -> Complex:
    """Where both parts came out as NaN, C's rules recover the infinities and the zeros."""
    failed = quotient.real.is_nan() & quotient.imag.is_nan()
    by_zero = w.real.equals(0) & w.imag.equals(0)
    of_infinity, by_infinity = is_infinite(z) & _is_finite(w), _is_finite(z) & is_infinite(w)
    top = z.unless(of_infinity, *map(_direction, z))
    bottom = w.unless(by_infinity, *map(_direction, w)).unless(by_zero, _signed_one(w.real), 0)
    size = where(by_infinity, 0, z.real.like(math.inf))
    x, y = multiply(top, Complex(bottom.real, -bottom.imag))
    limit = Complex(x * size, y * size).unless(by_zero, z.real * bottom.real * size, z.imag * bottom.real * size)
    return quotient.unless(failed & (by_zero | of_infinity | by_infinity), *limit)


def _signed_one(x: Real) -> Real:
    return x.like(1).negated_if(x.has_sign_bit())


def _direction(x: Real) -> Real:
    return where(x.is_infinite(), 1, x.like(0)).negated_if(x.has_sign_bit())


def is_infinite(z: Complex) -> Real:
    return z.real.is_infinite() | z.imag.is_infinite()


def _is_finite(z: Complex) -> Real:
    return z.real.is_finite() & z.imag.is_finite()


def _larger(x: Real, y: Real) -> Real:
    return abs(x).apply("max", abs(y))


def integer_power(z: Complex, exponent: int) -> Complex:
    """By repeated squaring, in JAX's order."""
    if exponent < 0:
        return divide(one_like(z), integer_power(z, -exponent))
    power = None
    while exponent:
        if exponent & 1:
            power = z if power is None else multiply(power, z)
        exponent >>= 1
        z = multiply(z, z) if exponent else z
    return power or one_like(z)


def equal(z: Complex, w: Complex) -> Real:
    return z.real.equals(w.real) & z.imag.equals(w.imag)


def maximum(z: Complex, w: Complex) -> Complex:
    """Complex numbers are ordered by their real parts, and then by their imaginary ones."""
    return w.unless(where(z.real.equals(w.real), z.imag > w.imag, z.real > w.real), *z)


def minimum(z: Complex, w: Complex) -> Complex:
    return w.unless(where(z.real.equals(w.real), z.imag < w.imag, z.real < w.real), *z)


class Scaled(NamedTuple):
    """A number times a power of 4, chosen so that the squares of its parts neither overflow nor underflow."""

    z: Complex
    magnitude: Real
    is_large: Real
    is_small: Real

    @classmethod
    def of(cls, z: Complex) -> "Scaled":
        larger, bound = _larger(*z), 2.0 ** int(0.4 * z.real.limits.maxexp)
        unscaled = cls(z, larger, larger > bound, larger < 1 / bound)
        x, y = (part * unscaled.factor(1) for part in z)
        return unscaled._replace(z=Complex(x, y), magnitude=(x * x + y * y).apply("sqrt"))

    @property
    def _exponent(self) -> int:
        return 2 * int(0.35 * self.magnitude.limits.maxexp)

    def _choose(self, if_large: float, if_small: float, otherwise: float) -> Real:
        return where(self.is_large, if_large, where(self.is_small, if_small, self.magnitude.like(otherwise)))

    def factor(self, power: float) -> Real:
        """What the number was multiplied by, raised to a power."""
        return self._choose(2 ** (-self._exponent * power), 2 ** (self._exponent * power), 1)

    def log_magnitude(self) -> Real:
        """That of the original number."""
        shift = self._exponent * math.log(2)
        return self.magnitude.apply("log") + self._choose(shift, -shift, 0)

    def larger_root(self) -> Real:
        """The size of the larger part of the scaled number's square root."""
        return ((abs(self.z.real) + self.magnitude) * 0.5).apply("sqrt")


def magnitude(z: Complex) -> Real:
    scaled = Scaled.of(z)
    return scaled.magnitude * scaled.factor(-1)


def sign(z: Complex) -> Complex:
    scaled = Scaled.of(z)
    x, y = scaled.z
    return Complex(x / scaled.magnitude, y / scaled.magnitude).unless(scaled.magnitude.equals(0), *z)


def sqrt(z: Complex) -> Complex:
    """As in JAX, the whole of the negative real axis has a positive root, whatever the sign of its zero."""
    scaled = Scaled.of(z)
    larger = scaled.larger_root() * scaled.factor(-0.5)
    smaller = where(larger.equals(0) | z.imag.is_infinite(), larger, abs(z.imag) / (larger * 2))
    x, y = Complex(larger, smaller).unless(z.real < 0, smaller, larger)
    return Complex(x, y.negated_if(z.imag < 0))


def reciprocal_sqrt(z: Complex) -> Complex:
    """The conjugate of the root, over the magnitude. Here JAX does take the side of the cut from the sign of a zero."""
    scaled = Scaled.of(z)
    larger = scaled.larger_root()
    smaller = abs(scaled.z.imag) / (larger * 2)
    root = Complex(larger, smaller).unless(z.real < 0, smaller, larger)
    x, y = (part / scaled.magnitude * scaled.factor(0.5) for part in root)
    x, y = Complex(x, y).unless(is_infinite(z), 0, 0).unless(scaled.magnitude.equals(0), math.inf, math.nan)
    return Complex(x, y.negated_if(~z.imag.has_sign_bit()))
