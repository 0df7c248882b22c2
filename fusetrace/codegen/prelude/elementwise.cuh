// The ops that C lacks, or defines otherwise than JAX does.

// Unlike fmax and fmin, these propagate NaN. They also put -0 below +0.
template <class T> DEVICE T maximum(T a, T b) { return a > b ? a : b; }
template <class T> DEVICE T minimum(T a, T b) { return a < b ? a : b; }
DEVICE double maximum(double a, double b) {
  return a == b ? f64::decode(f64::encode(a) & f64::encode(b)) : a > b || a != a ? a : b;
}
DEVICE double minimum(double a, double b) {
  return a == b ? f64::decode(f64::encode(a) | f64::encode(b)) : a < b || a != a ? a : b;
}
DEVICE float maximum(float a, float b) {
#ifdef __CUDA_ARCH__
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
#else
  return a == b ? f32::decode(f32::encode(a) & f32::encode(b)) : a > b || a != a ? a : b;
#endif
}
DEVICE float minimum(float a, float b) {
#ifdef __CUDA_ARCH__
  float smaller;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(smaller) : "f"(a), "f"(b));
  return smaller;
#else
  return a == b ? f32::decode(f32::encode(a) | f32::encode(b)) : a < b || a != a ? a : b;
#endif
}

// Zeros and NaN are their own sign.
template <class T> DEVICE T sign_of(T x) { return x > T(0) ? T(1) : x == T(0) || x != x ? x : T(-1); }

DEVICE bool is_finite(float x) { return fabsf(x) < f32::infinity(); }
DEVICE bool is_finite(double x) { return fabs(x) < f64::infinity(); }

// Integers that are ordered as -NaN, -inf, ..., -0, +0, ..., +inf, +NaN.
DEVICE int total_order(float x) {
  const int word = f32::encode(x);
  return word < 0 ? word ^ 0x7fffffff : word;
}
DEVICE long long total_order(double x) {
  const long long word = f64::encode(x);
  return word < 0 ? word ^ 0x7fffffffffffffff : word;
}

enum class Ties { away_from_zero, to_even };
DEVICE float round_to_integer(float x, Ties ties) { return ties == Ties::to_even ? rintf(x) : roundf(x); }
DEVICE double round_to_integer(double x, Ties ties) { return ties == Ties::to_even ? rint(x) : round(x); }


// Multiplies in the order that JAX does. The exponent is a constant, so the loop unrolls.
template <class T>
DEVICE T integer_pow(T x, long long exponent) {
  T power = 1;
  for (long long left = exponent < 0 ? -exponent : exponent; left > 0; left >>= 1) {
    if (left & 1) power *= x;
    x *= x;
  }
  return exponent < 0 ? 1 / power : power;
}

template <class Format, class T>
DEVICE T next_after(T x, T towards) {
  if (x != x || towards != towards) return x + towards;
  if (x == towards) return towards;
  if (x == 0) return towards > 0 ? Format::decode(1) : -Format::decode(1);
  return Format::decode((x < towards) == (x > 0) ? Format::pattern(x) + 1 : Format::pattern(x) - 1);
}

// Rounds to fewer mantissa bits, ties to even. Past the narrower exponent's normal range, gives infinity or zero.
template <class Format, int ExponentBits, int MantissaBits, class T>
DEVICE T reduce_precision(T x) {
  if constexpr (ExponentBits >= Format::exponent_bits && MantissaBits >= Format::mantissa_bits) return x;
  // JAX works on a small format in a wider one that holds all of its values.
  if constexpr (Format::bits <= 8) {
    return Format::exponent_bits == 8 ? reduce_precision<f32, ExponentBits, MantissaBits>(x)
                                      : reduce_precision<f16, ExponentBits, MantissaBits>(x);
  }
  if (x != x) return x;
  auto word = Format::pattern(x);
  constexpr decltype(word) one = 1;
  if constexpr (MantissaBits < Format::mantissa_bits) {
    constexpr int dropped = Format::mantissa_bits - MantissaBits;
    word = (word + (one << (dropped - 1)) - 1 + (word >> dropped & 1)) >> dropped << dropped;
  }
  if constexpr (ExponentBits < Format::exponent_bits) {
    constexpr int bias = (1 << (Format::exponent_bits - 1)) - 1, narrow_bias = (1 << (ExponentBits - 1)) - 1;
    constexpr auto sign = one << (Format::bits - 1);
    const int exponent = int((word & ~sign) >> Format::mantissa_bits) - bias;
    if (exponent > narrow_bias) word = (word & sign) | (sign - (one << Format::mantissa_bits));
    if (exponent <= -narrow_bias) word &= sign;
  }
  return Format::decode(word);
}
