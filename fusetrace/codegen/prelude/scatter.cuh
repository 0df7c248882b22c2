// Combining a scatter's updates with what is in memory. Each takes Width elements of a pack, as `store` does.

// No other thread touches these elements.
template <int Width, auto Combine, class F, int N, class T, class I>
DEVICE void combine_in_place(T* buffer, I address, const Pack<F, N>& pack, int offset) {
  Pack<F, Width> old = {}, combined = {};
  load<Width>(old, 0, buffer, address);
#pragma unroll
  for (int i = 0; i < Width; ++i) combined.set(i, Combine(old[i], pack[offset + i]));
  store<Width>(buffer, address, combined, 0);
}

// Replaces an element by `combine(old)` while other threads change it, or its neighbours in the same word.
template <class F, class T, class I, class Combine> DEVICE void atomic_update(T* buffer, I address, Combine combine) {
  using Word = decltype(F::encode(0));
  constexpr int per_word = 8 * sizeof(Word) / F::bits;
  Word* word = (Word*)buffer + address / per_word;
  const int shift = address % per_word * F::bits;
  const Word mask = ~Word(0) >> (8 * sizeof(Word) - F::bits);
  for (Word seen = 0;;) {
    const Word element = F::pattern(combine(F::decode(seen >> shift & mask)));
    const Word found = atomicCAS(word, seen, (seen & ~(mask << shift)) | element << shift);
    if (found == seen) return;
    seen = found;
  }
}

template <int Width, auto Combine, class F, int N, class T, class I>
DEVICE void atomic_combine(T* buffer, I address, const Pack<F, N>& pack, int offset) {
#pragma unroll
  for (int i = 0; i < Width; ++i) {
    const auto update = pack[offset + i];
    atomic_update<F>(buffer, address + i, [=](typename F::value old) { return Combine(old, update); });
  }
}

template <class A, class B> constexpr bool is_format = false;
template <class A> constexpr bool is_format<A, A> = true;

#if __CUDA_ARCH__ >= 900
// Adds 1, 2 or 4 words of floats in one instruction.
#define ADD_WORDS(TYPE, SCALAR, REGISTER, WORD)                                                                    \
  if constexpr (Words == 1) {                                                                                      \
    asm volatile("red.global.add" TYPE SCALAR " [%0], %1;" ::"l"(target), REGISTER(WORD(words[0])));               \
  } else if constexpr (Words == 2) {                                                                               \
    asm volatile("red.global.add" TYPE ".v2" SCALAR " [%0], {%1, %2};" ::"l"(target), REGISTER(WORD(words[0])),    \
                 REGISTER(WORD(words[1])));                                                                        \
  } else {                                                                                                         \
    asm volatile("red.global.add" TYPE ".v4" SCALAR " [%0], {%1, %2, %3, %4};" ::"l"(target),                      \
                 REGISTER(WORD(words[0])), REGISTER(WORD(words[1])), REGISTER(WORD(words[2])),                     \
                 REGISTER(WORD(words[3])));                                                                        \
  }

template <class F, int Words> DEVICE void atomic_add_words(void* address, const unsigned* words) {
  const auto target = __cvta_generic_to_global(address);
  if constexpr (is_format<F, f32>) {
    ADD_WORDS("", ".f32", "f", __uint_as_float)
  } else if constexpr (is_format<F, bf16>) {
    ADD_WORDS(".noftz", ".bf16x2", "r", unsigned)
  } else {
    ADD_WORDS(".noftz", ".f16x2", "r", unsigned)
  }
}
#endif

// For float16, bfloat16, and the types that `atomicAdd` takes.
template <int Width, class F, int N, class T, class I>
DEVICE void atomic_add(T* buffer, I address, const Pack<F, N>& pack, int offset) {
#if __CUDA_ARCH__ >= 900
  if constexpr (Width > 1 && (F::bits == 16 || is_format<F, f32>)) {
    atomic_add_words<F, Width * F::bits / 32>(buffer + address, pack.words + offset * F::bits / 32);
    return;
  } else if constexpr (F::bits == 16) {
    const unsigned short bits = F::pattern(pack[offset]);
    if constexpr (is_format<F, bf16>) asm volatile("red.add.noftz.bf16 [%0], %1;" ::"l"(buffer + address), "h"(bits));
    else asm volatile("red.add.noftz.f16 [%0], %1;" ::"l"(buffer + address), "h"(bits));
    return;
  }
#endif
#pragma unroll
  for (int i = 0; i < Width; ++i) {
    const auto update = pack[offset + i];
    if constexpr (F::bits == 16) atomic_update<F>(buffer, address + i, [=](float old) { return F::round(old + update); });
    else atomicAdd((typename F::value*)buffer + address + i, update);
  }
}
