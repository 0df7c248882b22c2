// Arithmetic on two bfloat16s at once. The compiler cancels each op's unpacking against the next one's packing.

template <class T> struct Pair { T low, high; };
using FloatPair = Pair<float>;

DEVICE unsigned convert_pair(FloatPair x) { return bf16::encode2(x.low, x.high); }

DEVICE FloatPair halves_of(unsigned pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)}; }

#ifdef __CUDA_ARCH__
DEVICE unsigned bits_of(FloatPair x) { return __float_as_uint(x.low) >> 16 | __float_as_uint(x.high) & 0xffff0000; }

#define PAIR_OP(name, symbol)                                                                  \
  DEVICE unsigned name##_pair(FloatPair a, FloatPair b) {                                      \
    unsigned pair;                                                                             \
    asm(#name ".rn.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(bits_of(a)), "r"(bits_of(b)));       \
    return pair;                                                                               \
  }
#else
#define PAIR_OP(name, symbol) \
  DEVICE unsigned name##_pair(FloatPair a, FloatPair b) { return bf16::encode2(a.low symbol b.low, a.high symbol b.high); }
#endif
PAIR_OP(add, +)
PAIR_OP(sub, -)
PAIR_OP(mul, *)

// Integers from Least on become bfloat16s without a conversion, which is slow. That of 128 + n has n as its low 7 bits.
constexpr unsigned pair_of_128 = 0x43004300;

template <int Least> DEVICE unsigned from_7_bits_pair(Pair<int> x) {
  const FloatPair shifted = halves_of(unsigned(x.low - Least) | unsigned(x.high - Least) << 16 | pair_of_128);
  return sub_pair(shifted, {128.0f - Least, 128.0f - Least});
}

// The pair that element i belongs to, as the halves of a word, each with its bit `shift` moved down to its bit 0.
template <class F, int N> DEVICE unsigned halves_at(const Pack<F, N>& pack, int i, int shift) {
  if constexpr (F::bits == 8) return __byte_perm(pack.words[i / 4], 0, i & 2 ? 0x4342 : 0x4140) >> shift;
  else if constexpr (F::bits == 16) return pack.words[i / 2] >> shift;
  else return __byte_perm(pack.words[i & ~1], pack.words[i | 1], shift & 16 ? 0x7632 : 0x5410) >> shift % 16;
}

// 128 plus the masked bits of each half. The compiler would take two instructions for the two constants.
DEVICE FloatPair on_128(unsigned halves, unsigned mask) {
#ifdef __CUDA_ARCH__
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(halves) : "r"(mask * 0x10001), "r"(pair_of_128));
  return halves_of(halves);
#else
  return halves_of(halves & mask * 0x10001 | pair_of_128);
#endif
}

// These take what `halves_at` gives for either element of the pair.
template <int Width, int Offset> DEVICE unsigned from_fields(Pair<int> halves) {
  return sub_pair(on_128(halves.low, (1 << Width) - 1), {128.0f - Offset, 128.0f - Offset});
}
// The sign bit lands on the exponent, and turns 128 into 256.
DEVICE unsigned from_signed_bytes(Pair<int> halves) { return sub_pair(on_128(halves.low, 0x7f), on_128(halves.low, 0x80)); }

// The result and the operands are functions from a place in a vector of Count elements.
template <int Count, auto op, class Result, class... Operands> DEVICE void in_pairs(Result result, Operands... operands) {
#pragma unroll
  for (int i = 0; i < Count; i += 2) {
    const FloatPair pair = halves_of(op({operands(i), operands(i + 1)}...));
    result(i) = pair.low;
    result(i + 1) = pair.high;
  }
}
