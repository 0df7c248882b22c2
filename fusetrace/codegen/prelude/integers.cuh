// Integer ops with the results that JAX gives where C gives none: on overflow, zero divisors and long shifts.

DEVICE unsigned as_unsigned(int x) { return x; }
DEVICE unsigned as_unsigned(unsigned x) { return x; }
DEVICE unsigned long long as_unsigned(long long x) { return x; }
DEVICE unsigned long long as_unsigned(unsigned long long x) { return x; }
DEVICE int as_signed(unsigned x) { return x; }
DEVICE long long as_signed(unsigned long long x) { return x; }
template <class T> constexpr bool has_sign = T(-1) < T(1);

template <class T> DEVICE T wrapping_add(T a, T b) { return as_unsigned(a) + as_unsigned(b); }
template <class T> DEVICE T wrapping_sub(T a, T b) { return as_unsigned(a) - as_unsigned(b); }
template <class T> DEVICE T wrapping_mul(T a, T b) { return as_unsigned(a) * as_unsigned(b); }
template <class T> DEVICE T wrapping_neg(T x) { return 0 - as_unsigned(x); }
template <class T> DEVICE T wrapping_abs(T x) { return x < 0 ? wrapping_neg(x) : x; }
template <class T> DEVICE T wrapping_pow(T x, long long exponent) { return integer_pow(as_unsigned(x), exponent); }

template <class T>
DEVICE T integer_div(T a, T b) { return b == 0 ? T(-1) : has_sign<T> && b == T(-1) ? wrapping_neg(a) : a / b; }
template <class T>
DEVICE T integer_rem(T a, T b) { return b == 0 ? a : has_sign<T> && b == T(-1) ? T(0) : a % b; }

// From here on, `Bits` is the width of the dtype, which may be less than that of its register.
template <int Bits, class T>
DEVICE auto zero_extended(T x) { return as_unsigned(x) << (8 * sizeof(T) - Bits) >> (8 * sizeof(T) - Bits); }
template <int Bits, class T>
DEVICE auto sign_extended(T x) { return as_signed(as_unsigned(x) << (8 * sizeof(T) - Bits)) >> (8 * sizeof(T) - Bits); }

template <int Bits, class T>
DEVICE T shift_left(T x, T by) { return as_unsigned(by) < Bits ? as_unsigned(x) << by : 0; }
template <int Bits, class T>
DEVICE T shift_right_logical(T x, T by) { return as_unsigned(by) < Bits ? zero_extended<Bits>(x) >> by : 0; }
template <int Bits, class T>
DEVICE T shift_right_arithmetic(T x, T by) {
  return sign_extended<Bits>(x) >> (as_unsigned(by) < Bits ? by : Bits - 1);
}

template <int Bits, class T>
DEVICE T count_ones(T x) { return Bits == 64 ? __popcll(x) : __popc(zero_extended<Bits>(x)); }
template <int Bits, class T>
DEVICE T count_leading_zeros(T x) { return Bits == 64 ? __clzll(x) : __clz(zero_extended<Bits>(x)) - (32 - Bits); }

template <int Bits, class T>
DEVICE T high_product(T a, T b) {
  if constexpr (Bits == 64) return has_sign<T> ? T(__mul64hi(a, b)) : T(__umul64hi(a, b));
  else if constexpr (Bits == 32) return has_sign<T> ? T(__mulhi(a, b)) : T(__umulhi(a, b));
  else return a * b >> Bits;
}

// Truncates a float, and clamps it to the dtype's range. NaN becomes 0.
template <class T, int Bits, class Float>
DEVICE T saturating_cast(Float x) {
  constexpr T highest = ~0ull >> (64 - Bits + has_sign<T>), lowest = has_sign<T> ? ~highest : 0;
#ifdef __CUDA_ARCH__
  // Only between 32-bit types does the instruction turn NaN into 0.
  if constexpr (sizeof(T) == 4 && sizeof(Float) == 4) {
    T whole;
    if constexpr (has_sign<T>) asm("cvt.rzi.s32.f32 %0, %1;" : "=r"(whole) : "f"(x));
    else asm("cvt.rzi.u32.f32 %0, %1;" : "=r"(whole) : "f"(x));
    return minimum(maximum(whole, lowest), highest);
  } else
#endif
    return x != x ? T(0) : x <= Float(lowest) ? lowest : x >= Float(highest) ? highest : T(x);
}

DEVICE void threefry_rounds(unsigned& x0, unsigned& x1, int a, int b, int c, int d) {
  x0 += x1, x1 = __funnelshift_l(x1, x1, a) ^ x0;
  x0 += x1, x1 = __funnelshift_l(x1, x1, b) ^ x0;
  x0 += x1, x1 = __funnelshift_l(x1, x1, c) ^ x0;
  x0 += x1, x1 = __funnelshift_l(x1, x1, d) ^ x0;
}

// Threefry-2x32 with 20 rounds. The first output word is the high half of the result.
DEVICE unsigned long long threefry(unsigned k0, unsigned k1, unsigned x0, unsigned x1) {
  const unsigned k2 = k0 ^ k1 ^ 0x1bd11bda;
  x0 += k0, x1 += k1;
  threefry_rounds(x0, x1, 13, 15, 26, 6), x0 += k1, x1 += k2 + 1;
  threefry_rounds(x0, x1, 17, 29, 16, 24), x0 += k2, x1 += k0 + 2;
  threefry_rounds(x0, x1, 13, 15, 26, 6), x0 += k0, x1 += k1 + 3;
  threefry_rounds(x0, x1, 17, 29, 16, 24), x0 += k1, x1 += k2 + 4;
  threefry_rounds(x0, x1, 13, 15, 26, 6), x0 += k2, x1 += k0 + 5;
  return (unsigned long long)x0 << 32 | x1;
}
