// The special functions that CUDA lacks. They work in double, whatever the dtype.

// Inlined at every element of an unrolled tile, these would take many seconds to compile.
#define OUT_OF_LINE static __device__ __noinline__

constexpr double pi = 3.141592653589793;
constexpr double negligible = 0x1p-55;  // A term this much smaller than its sum no longer changes it.

// The Bernoulli numbers B(2), B(4), ..., B(16), for k from 1 to 8.
DEVICE double even_bernoulli(int k) {
  const double numbers[] = {1. / 6, -1. / 30, 1. / 42, -1. / 30, 5. / 66, -691. / 2730, 7. / 6, -3617. / 510};
  return numbers[k - 1];
}

// Reflects a negative x, steps up to 10, and then sums the asymptotic series.
OUT_OF_LINE double digamma(double x) {
  double sum = 0;
  if (x < 0) {
    if (x == floor(x)) return f64::nan();
    sum = -pi / tan(pi * (x - rint(x)));
    x = 1 - x;
  }
  for (; x < 10; x += 1) sum -= 1 / x;
  const double inverse_square = 1 / (x * x);
  double series = 0;
  for (int k = 8; k >= 1; --k) series = (series + even_bernoulli(k) / (2 * k)) * inverse_square;
  return sum + (log(x) - 0.5 / x - series);
}

// The sum of (q + n)^-s for q > 0: twelve terms, and the rest by the Euler-Maclaurin formula.
OUT_OF_LINE double zeta_of_positive(double s, double q) {
  if (q == f64::infinity()) return 0;
  const double start = q + 12, power = pow(start, -s);
  double sum = pow(start, 1 - s) / (s - 1) + power / 2, derivative = power * s / (2 * start);
  for (int k = 1; k <= 8; ++k) {
    sum += even_bernoulli(k) * derivative;
    derivative = derivative * ((s + 2 * k - 1) / start) * ((s + 2 * k) / start) / ((2 * k + 1) * (2 * k + 2));
  }
#pragma unroll 1
  for (int n = 11; n >= 0; --n) sum += pow(q + n, -s);
  return sum;
}

// Hurwitz's zeta function.
OUT_OF_LINE double zeta(double s, double q) {
  if (!(s > 1)) return s == 1 ? f64::infinity() : f64::nan();
  if (!(q <= 0)) return zeta_of_positive(s, q);
  const bool is_even = fmod(s, 2.0) == 0;
  const double fraction = q - floor(q);
  if (q == floor(q)) return is_even ? f64::infinity() : f64::nan();
  if (s != floor(s)) return f64::nan();
  const double below_zero = zeta_of_positive(s, ceil(q) - q) - zeta_of_positive(s, 1 - q);
  return zeta_of_positive(s, fraction) + (is_even ? below_zero : -below_zero);
}

OUT_OF_LINE double polygamma(double order, double x) {
  if (order == 0) return digamma(x);
  if (order < 0 || order != floor(order)) return f64::nan();
  return (fmod(order, 2.0) == 0 ? -1 : 1) * tgamma(order + 1) * zeta(order + 1, x);
}

// The regularised incomplete gamma functions P and Q, and the derivative of P with respect to a.
struct IncompleteGamma {
  double lower, upper, slope;
};

DEVICE IncompleteGamma gamma_by_series(double a, double x) {
  double term = 1, sum = 1, harmonic = 0, sum_slope = 0;
  for (int n = 1; term > negligible * sum; ++n) {
    term *= x / (a + n);
    harmonic += 1 / (a + n);
    sum += term;
    sum_slope -= term * harmonic;
  }
  const double factor = exp(a * log(x) - x - lgamma(a + 1)), lower = factor * sum;
  return {lower, 1 - lower, lower * (log(x) - digamma(a + 1)) + factor * sum_slope};
}

// Legendre's continued fraction, from a depth at which it has converged for x >= max(a, 1).
DEVICE IncompleteGamma gamma_by_fraction(double a, double x) {
  const int depth = 12 + 120 / x + 4 * sqrt(a);
  double fraction = x - a + (2 * depth + 1), fraction_slope = -1;
  for (int n = depth; n >= 1; --n) {
    const double ratio = n / fraction;
    fraction_slope = ratio * (1 - (a - n) * fraction_slope / fraction) - 1;
    fraction = x - a + (2 * n - 1) + ratio * (a - n);
  }
  const double upper = exp(a * log(x) - x - lgamma(a)) / fraction;
  return {1 - upper, upper, upper * (digamma(a) - log(x) + fraction_slope / fraction)};
}

// Wilson and Hilferty: for a large a, the cube root of a gamma variable is normal, with an error of order 1 / a.
DEVICE IncompleteGamma gamma_by_normal(double a, double x) {
  const double root = cbrt(x / a), z = 3 * sqrt(a) * (root - 1 + 1 / (9 * a));
  const double density = exp(-z * z / 2) / sqrt(2 * pi);
  return {erfc(-z / sqrt(2.0)) / 2, erfc(z / sqrt(2.0)) / 2, density * (z / (2 * a) - root / sqrt(a))};
}

OUT_OF_LINE IncompleteGamma incomplete_gamma(double a, double x) {
  if (!(a >= 0 && x >= 0) || (a == 0 && x == 0)) return {f64::nan(), f64::nan(), f64::nan()};
  if (x == 0) return {0, 1, 0};
  if (a > 1e7) return gamma_by_normal(a, x);
  if (a == 0 || x == f64::infinity()) return {1, 0, f64::nan()};
  return x < 1 || x < a ? gamma_by_series(a, x) : gamma_by_fraction(a, x);
}
DEVICE double igamma(double a, double x) { return incomplete_gamma(a, x).lower; }
DEVICE double igammac(double a, double x) { return incomplete_gamma(a, x).upper; }
DEVICE double igamma_grad_a(double a, double x) { return incomplete_gamma(a, x).slope; }

// 1 + d(1) / (1 + d(2) / ...) of the incomplete beta function, by Lentz's method.
DEVICE double beta_fraction(double a, double b, double x) {
  double fraction = 1, numerators = 1, denominators = 0, change = 0;
  for (int n = 1; n < 100000 && fabs(change - 1) > 0x1p-52; ++n) {
    const int m = n / 2;
    const double d = (n % 2 ? -(a + m) * ((a + b + m) / (a + n)) : m * ((b - m) / (a + n))) * x / (a + (n - 1));
    numerators = 1 + d / numerators;
    denominators = 1 / (1 + d * denominators);
    change = numerators * denominators;
    fraction *= change;
  }
  return fraction;
}

OUT_OF_LINE double regularized_incomplete_beta(double a, double b, double x) {
  if (!(a >= 0 && b >= 0 && x >= 0 && x <= 1) || (a == b && (a == 0 || a == f64::infinity()))) return f64::nan();
  if (x == 0 || x == 1) return x;
  if (a == 0 || b == f64::infinity()) return 1;
  if (b == 0 || a == f64::infinity()) return 0;
  const double factor = exp(lgamma(a + b) - lgamma(a) - lgamma(b) + a * log(x) + b * log1p(-x));
  // The fraction converges quickly below the mean, and I(a, b, x) = 1 - I(b, a, 1 - x).
  if (x < (a + 1) / (a + b + 2)) return factor / (a * beta_fraction(a, b, x));
  return 1 - factor / (b * beta_fraction(b, a, 1 - x));
}

// exp(-x) I(order, x) for x >= 0 and an order of 0 or 1: the power series up to 20, then the asymptotic one.
OUT_OF_LINE double scaled_bessel(int order, double x) {
  const bool is_near = x < 20;
  const double step = is_near ? x * x / 4 : 1 / (8 * x);
  double term = 1, sum = 1;
  for (int k = 1; fabs(term) > negligible * sum; ++k) {
    term *= is_near ? step / (k * (k + order)) : step * ((2 * k - 1) * (2 * k - 1) - 4 * order) / k;
    sum += term;
  }
  return is_near ? sum * exp(-x) * (order == 1 ? x / 2 : 1) : sum / (sqrt(2 * pi) * sqrt(x));
}
DEVICE double bessel_i0e(double x) { return scaled_bessel(0, fabs(x)); }
DEVICE double bessel_i1e(double x) { return copysign(scaled_bessel(1, fabs(x)), x); }
