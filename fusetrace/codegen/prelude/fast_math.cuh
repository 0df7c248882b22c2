// Cheaper forms of float32 ops, none with a branch. The float64 overloads are exact.

// Within 1 ulp. It takes a subnormal operand or result for zero.
DEVICE float fast_reciprocal(float x) {
#ifdef __CUDA_ARCH__
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(x));
  return reciprocal;
#else
  return emulated_flush(1.0f / emulated_flush(x));
#endif
}

// Within 2 ulps. It takes a subnormal result for zero.
DEVICE float fast_exp2(float x) {
#ifdef __CUDA_ARCH__
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
#else
  return emulated_flush(exp2f(x));
#endif
}

DEVICE float shifted_exp2(float x, float shift, float scale) { return fast_exp2((x - shift) * scale); }

constexpr float log2_of_e = 1.442695041f;

// Rounding the product adds about |x| ulps.
DEVICE float fast_exp(float x) { return fast_exp2(x * log2_of_e); }
DEVICE float fast_logistic(float x) { return fast_reciprocal(1.0f + fast_exp2(x * -log2_of_e)); }

// Within 4 ulps, also in the tail: what the rounding of the power lost goes back in, as a factor 1 + lost. Rounding
// down keeps that loss positive where it matters, so that saturating it only removes the NaN of an infinite operand.
DEVICE float logistic(float x) {
  const float power = __fmul_rd(-x, log2_of_e);
  const float lost = __saturatef(fmaf(power, -0.693147182f, -x));
  return fast_reciprocal(fmaf(fast_exp2(power), 1.0f + lost, 1.0f));
}

DEVICE float fast_div(float a, float b) {
  // Scaled, neither the divisor nor its reciprocal is subnormal, and the dividend overflows only with the quotient.
  const float scale = fabsf(b) < 0x1p-24f ? 0x1p24f : 0.25f;
  return (a * scale) * fast_reciprocal(b * scale);
}

// Within 2^-11 of the result, which is a sixteenth to an eighth of an ulp of bfloat16.
DEVICE float fast_tanh(float x) {
#ifdef __CUDA_ARCH__
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return tanhf(x);
#endif
}

// To 10 bits of mantissa. Ties go to even, as they do in Hopper's copy engine, but before Hopper away from zero.
DEVICE float round_to_tf32(float x) {
  unsigned bits = __float_as_uint(x);
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#elif defined(__CUDA_ARCH__)
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#else
  bits = fusetrace::tf32_bits(bits);
#endif
  return __uint_as_float(bits);
}

// The signed power of two that brings a divisor into [0.5, 1), as far as a normal float can; +-1 for 0, inf and NaN.
DEVICE float divisor_scale(float divisor) {
  const int exponent = __float_as_uint(divisor) >> 23 & 0xff;
  const int scale_exponent = divisor == 0 || exponent == 0xff ? 127 : maximum(253 - exponent, 1);
  return copysignf(__uint_as_float(scale_exponent << 23), divisor);
}

// x / divisor, correctly rounded, for a scaled divisor and its correctly rounded reciprocal (Markstein's correction).
DEVICE float refine_quotient(float x, float divisor, float reciprocal) {
  const float estimate = x * reciprocal;
  const float refined = fmaf(-fmaf(divisor, estimate, -x), reciprocal, estimate);
  return refined != refined ? estimate : refined;
}

DEVICE double fast_reciprocal(double x) { return 1.0 / x; }
DEVICE double fast_exp(double x) { return exp(x); }
DEVICE double logistic(double x) { return 1.0 / (1.0 + exp(-x)); }
DEVICE double fast_logistic(double x) { return logistic(x); }
DEVICE double fast_div(double a, double b) { return a / b; }
DEVICE double fast_tanh(double x) { return tanh(x); }
DEVICE double divisor_scale(double) { return 1.0; }
DEVICE double refine_quotient(double x, double divisor, double) { return x / divisor; }
