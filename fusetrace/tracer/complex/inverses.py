"""The inverse trigonometric and hyperbolic functions of a complex number.

Each is computed in the first quadrant, where no terms cancel, and then reflected. On a branch cut, JAX's `atanh` and
`atan` take the side from the sign of a zero, and its other functions take both zeros for positive.
"""

import math

from fusetrace.tracer.complex.arithmetic import Scaled, is_infinite, sqrt
from fusetrace.tracer.complex.values import Complex, Real, where


def _is_moderate(z: Complex) -> Real:
    """False where 1 is negligible beside the number, and for a NaN."""
    bound = float(z.real.limits.epsneg) ** -2
    return (abs(z.real) < bound) & (abs(z.imag) < bound)


def _arcsine_terms(z: Complex) -> tuple[Real, Real]:
    """The real part of sqrt(1 - z²), and the size of the imaginary part of asin(z). The method is Kahan's."""
    x, y = abs(z.real), abs(z.imag)
    below, above = sqrt(Complex(1 - x, y)), sqrt(Complex(x + 1, y))
    adjacent = below.real * above.real + below.imag * above.imag
    height = (below.real * above.imag + below.imag * above.real).apply("asinh")
    far_height = where(is_infinite(z), math.inf, Scaled.of(z).log_magnitude() + math.log(2))
    return where(_is_moderate(z), adjacent, y), where(_is_moderate(z), height, far_height)


def asin(z: Complex) -> Complex:
    adjacent, height = _arcsine_terms(z)
    return Complex(z.real.apply("atan2", adjacent), height.negated_if(z.imag < 0))


def acos(z: Complex) -> Complex:
    adjacent, height = _arcsine_terms(z)
    return Complex(adjacent.apply("atan2", z.real), -height.negated_if(z.imag < 0))


def asinh(z: Complex) -> Complex:
    return asin(z.swapped()).swapped()


def acosh(z: Complex) -> Complex:
    adjacent, height = _arcsine_terms(z)
    return Complex(height, adjacent.apply("atan2", z.real).negated_if(z.imag < 0))


def atanh(z: Complex) -> Complex:
    x, y = abs(z.real), z.imag
    gap = 1 - x
    real = (x * 4 / (gap * gap + y * y)).apply("log1p") * 0.25
    # Beside the pole at 1, the square of y may underflow.
    real = where(gap.equals(0) & (abs(y) < float(y.limits.eps)), (math.log(2) - abs(y).apply("log")) * 0.5, real)
    imag = (y * 2).apply("atan2", gap * (x + 1) - y * y) * 0.5

    scaled = Scaled.of(z)
    far_real = where(is_infinite(z), 0, abs(scaled.z.real) / (scaled.magnitude * scaled.magnitude) * scaled.factor(1))
    far = Complex(far_real, where(y >= 0, math.pi / 2, y.like(-math.pi / 2)))
    real, imag = far.unless(_is_moderate(z), real, imag)
    return Complex(real.negated_if(z.real < 0), imag)


def atan(z: Complex) -> Complex:
    real, imag = atanh(Complex(-z.imag, z.real))
    return Complex(imag, -real)
