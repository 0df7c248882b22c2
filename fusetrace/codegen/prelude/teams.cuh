// Warp specialisation: teams of warps, and the rings of shared buffers through which they hand each other tiles.

// The emulator has a twin of each of these instructions. A shared address is a byte offset into shared memory.
#ifdef __CUDA_ARCH__
DEVICE unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

DEVICE void team_barrier(int number, int threads) { asm volatile("bar.sync %0, %1;" :: "r"(number), "r"(threads) : "memory"); }

DEVICE void mbarrier_init(unsigned barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void mbarrier_arrive(unsigned barrier) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" :: "r"(barrier) : "memory");
}

// Arrives once this thread's `copy_async`s are done.
DEVICE void mbarrier_arrive_after_copies(unsigned barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(barrier) : "memory");
}

// Waits for the end of the phase that has this parity. For a new barrier, phase 1 has ended.
DEVICE void mbarrier_wait(unsigned barrier, unsigned parity) {
#if __CUDA_ARCH__ >= 900
#define MBARRIER_POLL "try_wait"
#else
#define MBARRIER_POLL "test_wait"
#endif
  unsigned has_ended;
  do {
    asm volatile("{ .reg .pred p; mbarrier." MBARRIER_POLL ".parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(has_ended) : "r"(barrier), "r"(parity) : "memory");
  } while (!has_ended);
}

// Tensor cores and the copy engine see stores to shared memory only if this comes between, in either thread.
DEVICE void fence_async_proxy() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}
#endif

// The shuffle tells ptxas that all lanes have the same value, which it then keeps in a uniform register.
DEVICE int warp_number() { return shuffle_from(int(threadIdx.x / 32), 0); }

// An operand tile's rows take 128 bytes. Each has its 16-byte chunks in another order, so a column spans all the banks.
template <class F> DEVICE int swizzled(int address) {
  constexpr int chunk = 128 / F::bits;
  return address ^ (address >> 3 & 7 * chunk);
}

// Every thread has its own copy. Slots are acquired in turn, and released in the same order.
template <int Slots> struct Ring {
  struct Cursor {
    unsigned slot = 0, lap = 0;
    DEVICE void advance() {
      if (++slot == Slots) slot = 0, lap ^= 1;
    }
  };
  unsigned barriers;
  unsigned slot = 0;  // the one that was acquired last
  Cursor acquiring, releasing;

  DEVICE explicit Ring(const void* memory) : barriers(shared_address(memory)) {}
  DEVICE unsigned full(unsigned which) const { return barriers + 16 * which; }
  DEVICE unsigned empty(unsigned which) const { return full(which) + 8; }

  DEVICE void open(int fillers, int drainers) const {
    if (threadIdx.x >= Slots) return;
    mbarrier_init(full(threadIdx.x), fillers);
    mbarrier_init(empty(threadIdx.x), drainers);
    fence_async_proxy();
  }
  // In the first lap every slot is empty, and a filler does not wait.
  template <bool Fills> DEVICE void acquire() {
    slot = acquiring.slot;
    mbarrier_wait(Fills ? empty(slot) : full(slot), acquiring.lap ^ Fills);
    acquiring.advance();
  }
  template <bool Fills> DEVICE unsigned barrier_to_release() {
    const unsigned barrier = Fills ? full(releasing.slot) : empty(releasing.slot);
    releasing.advance();
    return barrier;
  }
  template <bool Fills> DEVICE void release_by_warp() {
    const unsigned barrier = barrier_to_release<Fills>();
    __syncwarp();
    if (threadIdx.x % 32 == 0) mbarrier_arrive(barrier);
  }
  template <bool Fills> DEVICE void release_by_thread() { mbarrier_arrive(barrier_to_release<Fills>()); }
  template <bool Fills> DEVICE void release_by_copies() { mbarrier_arrive_after_copies(barrier_to_release<Fills>()); }
};

// The row-major number of the tile that is done `turn`-th, if bands of rows are each walked column by column.
template <int Band> DEVICE unsigned banded(unsigned turn, unsigned rows, unsigned columns) {
  const unsigned within = turn % (rows * columns), top = within / (Band * columns) * Band;
  const unsigned height = rows - top < Band ? rows - top : Band, in_band = within - top * columns;
  return turn - within + (top + in_band % height) * columns + in_band / height;
}

// The lines of an operand's tile from `line` on. The tile is slabs of rows of 128 bytes, under the swizzle.
template <class F, int Lines, int Depth, bool Transposed> struct Operand {
  using Format = F;
  static constexpr bool transposed = Transposed;
  static constexpr int slab_bytes = 128 * (Transposed ? Depth : Lines);
  unsigned tile;
  int line;

  // Before the swizzle. `byte` counts along the sum.
  static DEVICE unsigned offset(unsigned line, unsigned byte) {
    if (Transposed) return line / 64 * slab_bytes + byte / 2 * 128 + line % 64 * 2;
    return byte / 128 * slab_bytes + line * 128 + byte % 128;
  }
};
