// The 8-bit and 4-bit float formats. They round to nearest, ties to even, and overflow as JAX's casts do.

enum class Specials {
  ieee,          // The top exponent holds the infinities and NaNs.
  finite,        // No infinities: all ones after the sign is NaN, and so is whatever overflows.
  unsigned_zero  // As `finite`, but the one NaN has the pattern of -0.
};

template <int ExponentBits, int MantissaBits, int Bias, Specials Kind>
struct Float8 : FloatLayout<float, unsigned char, ExponentBits, MantissaBits> {
  static constexpr int dropped = 23 - MantissaBits;
  static constexpr unsigned infinity_code = 0x7f >> MantissaBits << MantissaBits;

  static DEVICE float decode(unsigned word) {
    const unsigned code = word & 0x7f;
    // Placed in a float's fields, the code is too small by a power of two, for subnormal codes too.
    float magnitude = __uint_as_float(code << dropped) * __uint_as_float((254 - Bias) << 23);
    if (Kind == Specials::ieee && code == infinity_code) magnitude = f32::infinity();
    if (Kind == Specials::ieee && code > infinity_code) magnitude = f32::nan();
    if (Kind == Specials::finite && code == 0x7f) magnitude = f32::nan();
    if (Kind == Specials::unsigned_zero && word == 0x80) return -f32::nan();
    return __uint_as_float(__float_as_uint(magnitude) | (word & 0x80) << 24);
  }

  static DEVICE unsigned encode(float x) {
    const unsigned smallest_normal = (128 - Bias) << 23, sign = __float_as_uint(x) >> 24 & 0x80;
    const float magnitude = fminf(fabsf(x), 1048576.0f);  // Every format overflows there, and NaN goes there too.
    const float binade = fmaxf(__uint_as_float(__float_as_uint(magnitude) & 0x7f800000), f32::decode(smallest_normal));
    // The sum's last place is the format's, so the addition rounds and leaves the significand in the low bits.
    const unsigned significand = __float_as_uint(fmaf(binade, 1 << dropped, magnitude)) & 0xff;
    const unsigned code = significand + ((__float_as_uint(binade) - smallest_normal) >> dropped);
    if (Kind == Specials::unsigned_zero) return code > 0x7f ? 0x80 : code == 0 ? 0 : sign | code;
    if (Kind == Specials::finite) return sign | (code < 0x7f ? code : 0x7f);
    if (x != x) return sign | infinity_code | 1 << (MantissaBits - 1);
    return sign | (code < infinity_code ? code : infinity_code);
  }

  static DEVICE float round(float x) { return decode(encode(x)); }
  static DEVICE unsigned encode2(float low, float high) { return encode(low) | encode(high) << 8; }
  static DEVICE unsigned pattern(float x) { return encode(x); }
};
using f8e3m4 = Float8<3, 4, 3, Specials::ieee>;
using f8e4m3 = Float8<4, 3, 7, Specials::ieee>;
using f8e4m3fnuz = Float8<4, 3, 8, Specials::unsigned_zero>;
using f8e4m3b11fnuz = Float8<4, 3, 11, Specials::unsigned_zero>;
using f8e5m2fnuz = Float8<5, 2, 16, Specials::unsigned_zero>;

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
// The conversion instructions saturate, so both formats deal with overflow themselves.
struct f8e4m3fn : FloatLayout<float, unsigned char, 4, 3> {
  static DEVICE float nan_if_over(float x) { return fabsf(x) > 464.0f ? f32::nan() : x; }
  static DEVICE float decode(unsigned word) {
    unsigned halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"((unsigned short)word));
    return f16::decode(halves & 0xffff);
  }
  static DEVICE float round(float x) { return decode(encode(x)); }
  static DEVICE unsigned encode(float x) { return encode2(x, 0.0f); }
  static DEVICE unsigned encode2(float low, float high) {
    unsigned short pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(nan_if_over(high)), "f"(nan_if_over(low)));
    return pair;
  }
  static DEVICE unsigned pattern(float x) { return encode(x); }
};

struct f8e5m2 : FloatLayout<float, unsigned char, 5, 2> {
  static DEVICE float decode(unsigned word) { return f16::decode(word << 8); }
  static DEVICE float round(float x) { return decode(encode(x)); }
  static DEVICE unsigned encode(float x) { return encode2(x, 0.0f); }
  static DEVICE unsigned encode2(float low, float high) {
    unsigned short saturated;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(saturated) : "f"(high), "f"(low));
    unsigned pair = saturated;
    if (fabsf(low) >= 61440.0f) pair += 0x001;  // Infinity follows the largest finite code.
    if (fabsf(high) >= 61440.0f) pair += 0x100;
    return pair;
  }
  static DEVICE unsigned pattern(float x) { return encode(x); }
};
#else
using f8e4m3fn = Float8<4, 3, 7, Specials::finite>;
using f8e5m2 = Float8<5, 2, 15, Specials::ieee>;
#endif

// The powers of two from 2^-127 to 2^127, and NaN, which zero and negative numbers become. Ties round up.
struct f8e8m0fnu : FloatLayout<float, unsigned char, 8, 0, 8> {
  static constexpr unsigned smallest = 0x00400000;  // 2^-127, a subnormal float.
  static DEVICE float decode(unsigned word) {
    return word == 0xff ? f32::nan() : __uint_as_float(word == 0 ? smallest : word << 23);
  }
  static DEVICE float round(float x) { return decode(encode(x)); }
  static DEVICE unsigned encode(float x) {
    const unsigned word = __float_as_uint(x);
    if (word == 0 || word >= 0x7f800000) return 0xff;
    return word <= smallest ? 0 : (word + 0x00400000) >> 23;
  }
  static DEVICE unsigned encode2(float low, float high) { return encode(low) | encode(high) << 8; }
  static DEVICE unsigned pattern(float x) { return encode(x); }
};

// A sign and one of 0, 0.5, 1, 1.5, 2, 3, 4, 6. It saturates, and NaN becomes -0.
struct f4e2m1fn : FloatLayout<float, unsigned char, 2, 1> {
  static DEVICE float decode(unsigned word) {
    // One product shifts the sign to bit 31 and the other three bits to either side of a float's binary point.
    return __uint_as_float(word * (1u << 28 | 1u << 22) & 0x81c00000) * 0x1p126f;
  }
  static DEVICE float round(float x) {
    const float magnitude = fminf(fabsf(x), 6.0f);
    const float binade = fmaxf(__uint_as_float(__float_as_uint(magnitude) & 0x7f800000), 1.0f);
    return x != x ? -0.0f : copysignf(fmaf(binade, -0x1p22f, fmaf(binade, 0x1p22f, magnitude)), x);
  }
  static DEVICE unsigned encode(float x) {
    // The code rises by 4 from 0 to 2, by 2 from 2 to 4, and by 1 from 4 to 6. At most one of these ramps is
    // partly climbed, so adding them to 2^23 rounds once, to even. NaN climbs none.
    const float magnitude = fabsf(x);
    float code = fmaf(__saturatef(magnitude * 0.5f), 4.0f, 0x1p23f);
    code = fmaf(__saturatef(fmaf(magnitude, 0.5f, -1.0f)), 2.0f, code);
    code += __saturatef(fmaf(magnitude, 0.5f, -2.0f));
    const unsigned top = __float_as_uint(fmaxf(x, -1.0f)) >> 28;  // fmaxf makes NaN negative.
#ifdef __CUDA_ARCH__
    unsigned word;  // The compiler spends two instructions on the expression below.
    asm("lop3.b32 %0, %1, %2, 7, 0xe4;" : "=r"(word) : "r"(__float_as_uint(code)), "r"(top));
    return word;
#else
    return (__float_as_uint(code) & 7) | (top & ~7u);
#endif
  }
  static DEVICE unsigned encode2(float low, float high) { return encode(low) + encode(high) * 16; }
  static DEVICE unsigned pattern(float x) { return encode(x); }
};

// Narrows so that rounding the result to a small format equals rounding `x` to it directly.
DEVICE float narrow_to_odd(double x) {
  const float nearest = (float)x;
  if (nearest == x || x != x) return nearest;
  return __uint_as_float((__float_as_uint(nearest) - (fabs((double)nearest) > fabs(x))) | 1);
}
