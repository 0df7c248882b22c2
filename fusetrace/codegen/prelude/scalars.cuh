// For kernels that hold scalars, not vectors: loops and sorts.

template <class F, class T, class I> DEVICE typename F::value load_scalar(T* buffer, I address) {
  Pack<F, 1> pack = {};
  load<1>(pack, 0, buffer, address);
  return pack[0];
}

template <class F> DEVICE Pack<F, 1> single(typename F::value value) {
  Pack<F, 1> pack = {};
  pack.set(0, value);
  return pack;
}

// One stage of a sorting network.
template <int Distance, class Word, int N> DEVICE void order_pairs(Word (&words)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i & Distance) continue;
    const Word first = words[i], second = words[i | Distance];
    const bool swaps = second < first;
    words[i] = swaps ? second : first;
    words[i | Distance] = swaps ? first : second;
  }
}

struct GridBarrier {
  unsigned* arrivals;
  unsigned goal = 0;
};

// The emulator has its own version.
#ifdef __CUDA_ARCH__
// Afterwards, every thread of the grid sees what any of them wrote before. The launch must be cooperative.
DEVICE void grid_sync(GridBarrier& barrier) {
  __syncthreads();
  barrier.goal += gridDim.x;
  if (threadIdx.x == 0) {
    asm volatile("red.release.gpu.add.u32 [%0], 1;" ::"l"(barrier.arrivals) : "memory");
    unsigned seen;
    do asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(seen) : "l"(barrier.arrivals) : "memory");
    while (int(seen - barrier.goal) < 0);  // The count may wrap around.
  }
  __syncthreads();
}
#endif
