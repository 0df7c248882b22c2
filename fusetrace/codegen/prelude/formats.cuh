// One format per dtype. `value` is what a register holds; a word has the element's bits, with zeros above.
//   decode(word) widens exactly.         round(value) is the nearest value that the format has.
//   encode(value) rounds and narrows.    encode2(low, high) does so for two adjacent elements.
//   pattern(value) is encode for a value that needs no rounding.

struct pred {
  using value = bool;
  using storage = unsigned char;
  static constexpr int bits = 8;
  static DEVICE bool decode(unsigned word) { return word != 0; }
  static DEVICE bool round(bool x) { return x; }
  static DEVICE unsigned encode(bool x) { return x; }
  static DEVICE unsigned encode2(bool low, bool high) { return encode(low) | encode(high) << 8; }
  static DEVICE unsigned pattern(bool x) { return x; }
};

template <class Value, class Storage, int Bits, class Word = unsigned>
struct IntegerFormat {
  using value = Value;
  using storage = Storage;
  static constexpr int bits = Bits;
  static constexpr int spare = 8 * sizeof(Word) - Bits;
  static DEVICE Value decode(Word word) { return Value(-1) < Value(1) ? round(word) : Value(word); }
  static DEVICE Value round(Value x) { return Value(Word(x) << spare) >> spare; }
  static DEVICE Word encode(Value x) { return Word(x) << spare >> spare; }
  static DEVICE unsigned encode2(Value low, Value high) { return encode(low) | encode(high) << Bits; }
  static DEVICE Word pattern(Value x) { return encode(x); }
};
using i4 = IntegerFormat<int, unsigned char, 4>;
using i8 = IntegerFormat<int, unsigned char, 8>;
using i16 = IntegerFormat<int, unsigned short, 16>;
using i32 = IntegerFormat<int, unsigned, 32>;
using i64 = IntegerFormat<long long, unsigned long long, 64, unsigned long long>;
using u4 = IntegerFormat<unsigned, unsigned char, 4>;
using u8 = IntegerFormat<unsigned, unsigned char, 8>;
using u16 = IntegerFormat<unsigned, unsigned short, 16>;
using u32 = IntegerFormat<unsigned, unsigned, 32>;
using u64 = IntegerFormat<unsigned long long, unsigned long long, 64, unsigned long long>;

template <class Value, class Storage, int ExponentBits, int MantissaBits, int Bits = 1 + ExponentBits + MantissaBits>
struct FloatLayout {
  using value = Value;
  using storage = Storage;
  static constexpr int bits = Bits, exponent_bits = ExponentBits, mantissa_bits = MantissaBits;
};

struct f64 : FloatLayout<double, unsigned long long, 11, 52> {
  static DEVICE double decode(unsigned long long word) { return __longlong_as_double(word); }
  static DEVICE double round(double x) { return x; }
  static DEVICE unsigned long long encode(double x) { return __double_as_longlong(x); }
  static DEVICE unsigned long long pattern(double x) { return encode(x); }
  static DEVICE double infinity() { return decode(0x7ff0000000000000); }
  static DEVICE double nan() { return decode(0x7ff8000000000000); }
};

struct f32 : FloatLayout<float, unsigned, 8, 23> {
  static DEVICE float decode(unsigned word) { return __uint_as_float(word); }
  static DEVICE float round(float x) { return x; }
  static DEVICE unsigned encode(float x) { return __float_as_uint(x); }
  static DEVICE unsigned pattern(float x) { return encode(x); }
  static DEVICE float infinity() { return decode(0x7f800000); }
  static DEVICE float nan() { return decode(0x7fc00000); }
};

struct bf16 : FloatLayout<float, unsigned short, 8, 7> {
  static DEVICE float decode(unsigned word) { return __uint_as_float(word << 16); }
  static DEVICE float round(float x) { return __uint_as_float(encode2(0.0f, x)); }
  static DEVICE unsigned encode(float x) { return encode2(x, 0.0f); }
  static DEVICE unsigned encode2(float low, float high) {
#ifdef __CUDA_ARCH__
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return emulated_bfloat16_bits(low) | emulated_bfloat16_bits(high) << 16;
#endif
  }
  static DEVICE unsigned pattern(float x) { return __float_as_uint(x) >> 16; }

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
// The float is also a pair of bfloat16s: the value and a zero. So one instruction on pairs computes and rounds.
#define ROUNDING(name, instruction, symbol)                                                                   \
  static DEVICE float name(float a, float b) {                                                                \
    unsigned pair;                                                                                            \
    asm(instruction ".rn.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(__float_as_uint(a)), "r"(__float_as_uint(b))); \
    return __uint_as_float(pair);                                                                             \
  }
#else
#define ROUNDING(name, instruction, symbol) static DEVICE float name(float a, float b) { return round(a symbol b); }
#endif
  ROUNDING(add, "add", +)
  ROUNDING(subtract, "sub", -)
  ROUNDING(multiply, "mul", *)
};

struct f16 : FloatLayout<float, unsigned short, 5, 10> {
  static DEVICE float decode(unsigned word) {
#ifdef __CUDA_ARCH__
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((unsigned short)word));
    return x;
#else
    return emulated_float16_value(word);
#endif
  }
  static DEVICE float round(float x) { return decode(encode(x)); }
  static DEVICE unsigned encode(float x) { return encode2(x, 0.0f); }
  static DEVICE unsigned encode2(float low, float high) {
#ifdef __CUDA_ARCH__
    unsigned pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return emulated_float16_bits(low) | emulated_float16_bits(high) << 16;
#endif
  }
  static DEVICE unsigned pattern(float x) { return encode(x); }
};
