// A product's sums in registers, as the left operand of the next product or on their way to memory.

// 16 rows of Terms sums, rounded to F. For 16-bit types, an instruction takes them from the threads that have them.
// For tf32 it does so only if the other operand's terms are in the order 0, 2, 4, 6, 1, 3, 5, 7.
template <class F, int Terms> struct Fragments {
  static constexpr bool transposed = false;
  static constexpr int size = Terms * F::bits / 64;
  unsigned words[size];

  DEVICE explicit Fragments(const float* sums) {
#pragma unroll
    for (int i = 0; i < size; ++i) {
      if constexpr (F::bits == 16) words[i] = F::encode2(sums[2 * i], sums[2 * i + 1]);
      else words[i] = __float_as_uint(round_to_tf32(sums[i / 4 * 4 + i % 2 * 2 + i / 2 % 2]));
      pin(words[i]);
    }
  }
};

// Word i of lane j becomes word j of lane i, within each four lanes. Each then has 16 neighbouring bytes of a row.
template <class F, int N> DEVICE Pack<F, N> exchanged_in_quads(Pack<F, N> pack) {
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2) {
    const bool is_upper = threadIdx.x & bit;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const unsigned low = pack.words[i], high = pack.words[i + bit];
      const unsigned received = shuffle_xor(is_upper ? low : high, bit);
      pack.words[i] = is_upper ? received : low;
      pack.words[i + bit] = is_upper ? high : received;
    }
  }
  return pack;
}
