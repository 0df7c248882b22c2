// Matrix products on Hopper: the copy engine (TMA), and the products of a warpgroup (wgmma). Only sm_90a has these.

struct __align__(64) TensorMap { unsigned long long opaque[16]; };
template <int N> struct TensorMaps { TensorMap at[N]; };

// The emulator has a twin of each of these instructions.
#ifdef __CUDA_ARCH__
// True in one lane. Unlike a test of the lane's number, this lets ptxas use uniform registers behind it.
DEVICE bool is_elected() {
  unsigned elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Warpgroups trade registers. One that wants more waits until others have given some up.
template <int Count> DEVICE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(Count)); }
template <int Count> DEVICE void keep_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(Count)); }

// The barrier's phase does not end before so many more bytes have been copied.
DEVICE void mbarrier_expect(unsigned barrier, unsigned bytes) {
  asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" :: "r"(barrier), "r"(bytes) : "memory");
}

#define COPY_BOX(rank, coordinates, ...)                                                                        \
  asm volatile("cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {" \
               coordinates "}], [%2];" :: "r"(to), "l"(map), "r"(barrier), __VA_ARGS__ : "memory")
DEVICE void copy_box(unsigned to, const void* map, unsigned barrier, int rank, const int* at) {
  if (rank == 2) COPY_BOX("2d", "%3, %4", "r"(at[0]), "r"(at[1]));
  if (rank == 3) COPY_BOX("3d", "%3, %4, %5", "r"(at[0]), "r"(at[1]), "r"(at[2]));
  if (rank == 4) COPY_BOX("4d", "%3, %4, %5, %6", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]));
  if (rank == 5) COPY_BOX("5d", "%3, %4, %5, %6, %7", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]));
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending> DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(Pending) : "memory"); }

// These emit nothing. They keep the compiler from reading a sum before the wait for it.
DEVICE void pin_sum(float& sum) { asm volatile("" : "+f"(sum) :: "memory"); }
DEVICE void pin_sum(int& sum) { asm volatile("" : "+r"(sum) :: "memory"); }
#endif

template <int Bytes, class... Coordinates>
DEVICE void fetch_box(const void* to, const TensorMap& map, unsigned barrier, Coordinates... coordinates) {
  const int at[5] = {int(coordinates)...};
  mbarrier_expect(barrier, Bytes);
  copy_box(shared_address(to), &map, barrier, sizeof...(coordinates), at);
}

// How wgmma finds an operand. Bits 0 to 13 are its address, 16 to 29 the distance between slabs, and 32 to 45 that
// between runs of 8 rows, all in units of 16 bytes. Bit 62 chooses the 128-byte swizzle.
using Descriptor = unsigned long long;
template <class Operand> DEVICE Descriptor descriptor(Operand operand, int line, int byte) {
  const unsigned start = (operand.tile + Operand::offset(operand.line, 0) & 0x3ffff) / 16 | Operand::slab_bytes / 16 << 16;
  return (1ull << 62 | 1024ull / 16 << 32) | (start + Operand::offset(line, byte) / 16);
}

// An operand in registers needs none.
template <class F, int Terms> DEVICE const unsigned* descriptor(const Fragments<F, Terms>& operand, int, int byte) {
  return operand.words + byte / 8;
}

template <int Count, class Sum> DEVICE void pin_sums(Sum* sums) {
#pragma unroll
  for (int i = 0; i < Count; ++i) pin_sum(sums[i]);
}

// Sums that were rescaled must be so before the fence. Those of a product of two tiles are never touched.
template <int Count, class Sum, class Left> DEVICE void settle(Sum*, const Left&) {}
template <int Count, class F, int Terms> DEVICE void settle(float* sums, const Fragments<F, Terms>&) { pin_sums<Count>(sums); }

// Starts the products of Strips strips of 64 rows with Columns columns, over DepthBytes of each.
template <class Wgmma, int Strips, int Columns, int DepthBytes, class Sum, class Left, class Right>
DEVICE void warpgroup_dot(Sum* sums, const Left& left, Right right, bool accumulates) {
  settle<Strips * Columns / 2>(sums, left);
  wgmma_fence();
#pragma unroll
  for (int byte = 0; byte < DepthBytes; byte += 32) {
#pragma unroll
    for (int strip = 0; strip < Strips; ++strip) {
#pragma unroll
      for (int column = 0; column < Columns; column += Wgmma::columns) {
        Wgmma::template start<Left::transposed, Right::transposed>(
            sums + (strip * Columns + column) / 2, descriptor(left, 64 * strip, byte), descriptor(right, column, byte),
            accumulates || byte > 0);
      }
    }
  }
  wgmma_commit();
}
