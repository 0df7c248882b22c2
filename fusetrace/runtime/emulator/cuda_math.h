// CUDA's built-in maths functions and bit casts on the CPU, and the twins of the prelude's PTX conversions.
// It includes no system header, because those would take longer to compile than a kernel does.
#pragma once

#define FROM_LIBM(name, float_parameters, double_parameters) \
  extern "C" float name##f float_parameters noexcept;        \
  extern "C" double name double_parameters noexcept;
#define UNARY(name) FROM_LIBM(name, (float), (double))
#define BINARY(name) FROM_LIBM(name, (float, float), (double, double))
UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(rint) UNARY(round) UNARY(sqrt) UNARY(cbrt)
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log1p)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
UNARY(erf) UNARY(erfc) UNARY(lgamma) UNARY(tgamma) UNARY(trunc) UNARY(exp10) UNARY(log10) UNARY(logb)
BINARY(hypot) BINARY(fdim) BINARY(fmod) BINARY(pow) BINARY(atan2) BINARY(copysign)
FROM_LIBM(fma, (float, float, float), (double, double, double))
#undef BINARY
#undef UNARY
#undef FROM_LIBM

template <class To, class From>
static inline To emulated_bit_cast(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}
static inline unsigned __float_as_uint(float x) { return emulated_bit_cast<unsigned>(x); }
static inline int __float_as_int(float x) { return emulated_bit_cast<int>(x); }
static inline float __uint_as_float(unsigned x) { return emulated_bit_cast<float>(x); }
static inline float __int_as_float(int x) { return emulated_bit_cast<float>(x); }
static inline long long __double_as_longlong(double x) { return emulated_bit_cast<long long>(x); }
static inline double __longlong_as_double(long long x) { return emulated_bit_cast<double>(x); }

static inline int __popc(unsigned x) { return __builtin_popcount(x); }
static inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
static inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
static inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
static inline int __mulhi(int a, int b) { return (long long)a * b >> 32; }
static inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
static inline long long __mul64hi(long long a, long long b) { return (__int128)a * b >> 64; }
static inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return (unsigned __int128)a * b >> 64;
}
static inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned word = 0;
  for (int i = 0; i < 4; ++i) word |= (((unsigned long long)high << 32 | low) >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return word;
}
static inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) {
  return ((unsigned long long)high << 32 | low) << (by & 31) >> 32;
}
static inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
  return ((unsigned long long)high << 32 | low) >> (by & 31);
}

// CUDA's ignore a signalling NaN as they do a quiet one, and libm's do not.
#define fmaxf emulated_fmaxf
#define fminf emulated_fminf
static inline float fmaxf(float a, float b) { return a > b || b != b ? a : b; }
static inline float fminf(float a, float b) { return a < b || b != b ? a : b; }
static inline float __saturatef(float x) { return x >= 1 ? 1 : x > 0 ? x : 0; }
static inline float __fmul_rd(float a, float b) {
  const double exact = (double)a * b;
  const float nearest = exact;
  return nearest > exact ? __builtin_nextafterf(nearest, -__builtin_inff()) : nearest;
}
static inline double rsqrt(double x) { return 1 / sqrt(x); }
static inline float rsqrtf(float x) { return rsqrt(x); }

static inline double erfinv(double y) {
  const double magnitude = fabs(y), two_over_root_pi = 1.1283791670955126;
  if (!(magnitude < 1)) return magnitude == 1 ? y * __builtin_inf() : __builtin_nan("");
  // Polya's approximation, then Halley's method.
  double x = magnitude < 1e-4 ? magnitude / two_over_root_pi : sqrt(-log1p(-magnitude * magnitude)) / two_over_root_pi;
  for (int step = 0; step < 8; ++step) {
    const double excess = magnitude < 0.5 ? erf(x) - magnitude : (1 - magnitude) - erfc(x);
    const double change = excess / (two_over_root_pi * exp(-x * x) + x * excess);
    x -= change;
    if (fabs(change) <= 1e-7 * x) break;
  }
  return copysign(x, y);
}
static inline float erfinvf(float y) { return erfinv(y); }

// What the .ftz modifier does to an operand or a result.
static inline float emulated_flush(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

static inline unsigned emulated_bfloat16_bits(float x) {
  const unsigned word = __float_as_uint(x);
  return x != x ? word >> 16 | 0x40 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
}

static inline unsigned emulated_float16_bits(float x) {
  const unsigned sign = __float_as_uint(x) >> 16 & 0x8000, word = __float_as_uint(fabsf(x));
  if (x != x) return sign | 0x7e00;
  if (fabsf(x) >= 65520.0f) return sign | 0x7c00;
  if (fabsf(x) < 0x1p-14f) return sign | (__float_as_uint(fabsf(x) + 0.5f) & 0x7ff);  // 0.5 has an ulp of 2^-24.
  return sign | (word - ((127 - 15) << 23) + 0xfff + (word >> 13 & 1)) >> 13;
}

static inline float emulated_float16_value(unsigned word) {
  const unsigned sign = (word & 0x8000) << 16, code = word & 0x7fff;
  if (code < 0x400) return __uint_as_float(sign | __float_as_uint(code * 0x1p-24f));
  if (code >= 0x7c00) return __uint_as_float(sign | (code == 0x7c00 ? 0x7f800000 : 0x7fc00000));
  return __uint_as_float(sign | ((code << 13) + ((127 - 15) << 23)));
}
