// Packed registers, and moving them to and from memory. Every offset into a pack is a constant once loops are unrolled.

// N elements of format F, as they lie in memory.
template <class F, int N> struct Pack {
  static constexpr int size = (N * F::bits + 31) / 32;
  unsigned words[size];

  DEVICE typename F::value operator[](int i) const {
    const int bit = i * F::bits;
    if constexpr (F::bits == 64) return F::decode(words[2 * i] | (unsigned long long)words[2 * i + 1] << 32);
    else return F::decode(words[bit / 32] >> bit % 32 & ~0u >> (32 - F::bits));
  }
  // The element must still be zero.
  template <class Word> DEVICE void put(int i, Word word) {
    const int bit = i * F::bits;
    words[bit / 32] |= (unsigned)word << bit % 32;
    if constexpr (sizeof(Word) == 8) words[2 * i + 1] = word >> 32;
  }
  DEVICE void set(int i, typename F::value value) { put(i, F::pattern(value)); }
  DEVICE void stay_packed() {
#pragma unroll
    for (int i = 0; i < size; ++i) pin(words[i]);
  }
};

// For values that the format holds exactly.
template <class F, int N> DEVICE Pack<F, N> packed(const typename F::value (&values)[N]) {
  Pack<F, N> pack = {};
#pragma unroll
  for (int i = 0; i < N; ++i) pack.set(i, values[i]);
  return pack;
}

// Rounds to a narrow format, two values at a time.
template <class F, int N> DEVICE Pack<F, N> rounded(const typename F::value (&values)[N]) {
  Pack<F, N> pack = {};
#pragma unroll
  for (int i = 0; i < N; i += 2) pack.put(i, i + 1 < N ? F::encode2(values[i], values[(i + 1) % N]) : F::encode(values[i]));
  return pack;
}

template <int Bits> struct ChunkOf { using type = unsigned char; };
template <> struct ChunkOf<16> { using type = unsigned short; };
template <> struct ChunkOf<32> { using type = unsigned; };
template <> struct ChunkOf<64> { using type = uint2; };
template <> struct ChunkOf<128> { using type = uint4; };

template <class F, class T, class I> DEVICE T* element(T* buffer, I address) {
  return buffer + (F::bits == 4 ? address >> 1 : address);
}

// A kernel's inputs are const, and go through the read-only cache. Shared memory and outputs are not.
template <class Chunk, class T> DEVICE Chunk fetch(const T* address) { return __ldg((const Chunk*)address); }
template <class Chunk, class T> DEVICE Chunk fetch(T* address) { return *(Chunk*)address; }

// The loads before this are all on their way before any work after it starts. Left alone, ptxas moves each down to its
// first use to save registers, and the thread then waits for memory once for each. It moves nothing past this
// instruction, whose only effect is to raise an event that a profiler may count.
DEVICE void issue_loads() {
#ifdef __CUDA_ARCH__
  asm volatile("pmevent 0;" ::: "memory");
#endif
}

// Width elements in one instruction. The address is a multiple of Width.
template <int Width, class F, int N, class T, class I> DEVICE void load(Pack<F, N>& pack, int offset, T* buffer, I address) {
  constexpr int bits = Width * F::bits;
  const auto chunk = fetch<typename ChunkOf<bits>::type>(element<F>(buffer, address));
  unsigned* words = pack.words + offset * F::bits / 32;
  if constexpr (bits == 128) words[0] = chunk.x, words[1] = chunk.y, words[2] = chunk.z, words[3] = chunk.w;
  else if constexpr (bits == 64) words[0] = chunk.x, words[1] = chunk.y;
  else if constexpr (bits == 4) pack.put(offset, chunk >> 4 * (address & 1) & 15);
  else if constexpr (bits == 32) words[0] = chunk;
  else pack.put(offset, chunk);
}

// The same, for a chunk that may lie outside a buffer of `size` elements, or hang over its end.
template <int Width, class F, int N, class T, class I, class Size>
DEVICE void load_within(Pack<F, N>& pack, int offset, T* buffer, I address, Size size) {
  const Size whole = size & -Width;
  if (0 <= address && address < whole) {
    load<Width>(pack, offset, buffer, address);
  } else if (whole < size && address == whole) {
    // One thread of the grid comes here, so short code matters more than quick code.
    constexpr int count = (Width * F::bits + 31) / 32;
    unsigned words[count] = {};
#pragma unroll 1
    for (int byte = (int(size - whole) * F::bits + 7) / 8; byte--;) {
#pragma unroll
      for (int i = count - 1; i > 0; --i) words[i] = words[i] << 8 | words[i - 1] >> 24;
      words[0] = words[0] << 8 | ((const unsigned char*)element<F>(buffer, whole))[byte];
    }
#pragma unroll
    for (int i = 0; i < count; ++i) {
      if constexpr (Width * F::bits < 32) pack.put(offset, words[i]);
      else pack.words[offset * F::bits / 32 + i] = words[i];
    }
  }
}

// Moves the Span elements that start at `offset + shift` down to `offset`. The shift is less than Width.
template <int Width, int Span, class F, int N> DEVICE void realign(Pack<F, N>& pack, int offset, int shift) {
  constexpr int count = (Span + Width) * F::bits / 32;
  unsigned* words = pack.words + offset * F::bits / 32;
  const unsigned bits = shift * F::bits;
#pragma unroll
  for (int jump = Width * F::bits / 64; jump; jump /= 2) {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      if (i + jump < count) words[i] = bits & 32 * jump ? words[i + jump] : words[i];
    }
  }
#pragma unroll
  for (int i = 0; i < Span * F::bits / 32; ++i) words[i] = __funnelshift_r(words[i], words[i + 1], bits);
}

template <int Width, class F, int N, class T, class I> DEVICE void store(T* buffer, I address, const Pack<F, N>& pack, int offset) {
  constexpr int bits = Width * F::bits;
  auto* chunk = (typename ChunkOf<bits>::type*)element<F>(buffer, address);
  const unsigned* words = pack.words + offset * F::bits / 32;
  const int shift = offset * F::bits % 32;
  if constexpr (bits == 128) {
    *chunk = make_uint4(words[0], words[1], words[2], words[3]);
  } else if constexpr (bits == 64) {
    *chunk = make_uint2(words[0], words[1]);
  } else if constexpr (bits == 4) {
    // The other half of the byte is another thread's.
    unsigned* word = (unsigned*)buffer + address / 8;
    atomicAnd(word, ~(15u << address % 8 * 4));
    atomicOr(word, (words[0] >> shift & 15) << address % 8 * 4);
  } else {
    *chunk = words[0] >> shift;
  }
}

// A thread's own pack in shared memory. Its chunks are `Threads` apart, so that a warp's lie side by side.
template <int Threads, bool Save, class F, int N> DEVICE void stash(Pack<F, N>& pack, unsigned* shared, int step) {
  constexpr int size = Pack<F, N>::size, width = size % 4 ? 1 : 4;
  Pack<u32, size> raw = {};
#pragma unroll
  for (int i = 0; i < size; i += width) {
    const int address = (step * size + i) * Threads + threadIdx.x * width;
    if constexpr (!Save) load<width>(raw, i, shared, address);
#pragma unroll
    for (int j = i; j < i + width; ++j) Save ? raw.words[j] = pack.words[j] : pack.words[j] = raw.words[j];
    if constexpr (Save) store<width>(shared, address, raw, i);
  }
}
