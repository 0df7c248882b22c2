// What a compiled kernel and the emulator's runtime know of each other.
#pragma once

namespace fusetrace {

struct Index3 { unsigned x, y, z; };

// Where the running thread is. The runtime rewrites it whenever it changes thread.
struct Position {
  Index3 thread, block, block_size, grid_size;
  unsigned char* shared;
};

// What a kernel's shared object exports, as `fusetrace_module`.
struct Module {
  void (*kernel)(void* const* buffers, const void* tensor_maps);
  const char *image_begin, *image_end;  // its code and constant tables
};

// The types that tensor cores take. They cut a float32 to tf32. machine.py mirrors this.
enum class Format { bf16, f16, f32, f8e4m3fn, f8e5m2, i8, u8 };

struct WgmmaShape {
  int columns;
  Format left, right;
  bool left_transposed, right_transposed;
};

// Rounds a float32 to 10 bits of mantissa, with ties to even.
inline unsigned tf32_bits(unsigned bits) {
  return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fffe000 : (bits + 0xfff + (bits >> 13 & 1)) & ~0x1fffu;
}

#pragma GCC visibility push(default)

// `site` tells one __syncthreads() from another; an address would not, since the optimiser copies calls.
void block_barrier(int site);
void grid_barrier(int site);

// Offers `bits` to the warp, and returns what `source_lane` offered.
unsigned long long exchange(unsigned long long bits, unsigned source_lane);

void* map_to_peer(const void* shared_pointer, int rank);

void start_wgmma(void* sums, unsigned long long left, unsigned long long right, bool accumulates, WgmmaShape shape);
void start_wgmma(void* sums, const unsigned* left, unsigned long long right, bool accumulates, WgmmaShape shape);
void wait_for_wgmmas(int pending);
void multiply_fragments(Format format, void* sums, const unsigned* left, unsigned right_low, unsigned right_high);

// Kernels call these by the same names as on a GPU.
namespace builtins {
void cluster_arrive();
void cluster_wait();
void cluster_sync();

void __syncwarp();
void team_barrier(int number, int threads);
void mbarrier_init(unsigned barrier, int arrivals);
void mbarrier_arrive(unsigned barrier);
void mbarrier_arrive_after_copies(unsigned barrier);
void mbarrier_expect(unsigned barrier, unsigned bytes);
void mbarrier_wait(unsigned barrier, unsigned parity);
void fence_async_proxy();
void copy_async(unsigned to, const void* from, bool exists);
void copy_box(unsigned to, const void* map, unsigned barrier, int rank, const int* at);
void load_matrices(unsigned* words, unsigned row, bool transposes);
void wgmma_fence();
void wgmma_commit();

int atomicAdd(int* address, int value);
unsigned atomicAdd(unsigned* address, unsigned value);
unsigned long long atomicAdd(unsigned long long* address, unsigned long long value);
float atomicAdd(float* address, float value);
double atomicAdd(double* address, double value);
unsigned atomicAnd(unsigned* address, unsigned value);
unsigned atomicOr(unsigned* address, unsigned value);
unsigned atomicCAS(unsigned* address, unsigned expected, unsigned value);
unsigned long long atomicCAS(unsigned long long* address, unsigned long long expected, unsigned long long value);
}  // namespace builtins

#pragma GCC visibility pop

}  // namespace fusetrace
