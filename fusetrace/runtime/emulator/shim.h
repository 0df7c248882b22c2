// CUDA's keywords and built-ins for g++. It is included ahead of a kernel's unchanged text.
// It includes no system header, because parsing one takes longer than compiling a kernel.
#pragma once

#include "interface.h"

#define FUSETRACE_EMULATOR 1

#define __global__
#define __device__
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

// The checks depend on inlining: g++ reports no access for a struct that a call takes from memory or returns to it.
#define __forceinline__ inline __attribute__((always_inline))

// `const __grid_constant__ Buffers<N, Sizes> buffers` becomes a reference, so that no thread copies the pointers.
template <int N, int Sizes> struct Buffers;
template <int N> struct TensorMaps;
namespace by_reference {
template <int N, int Sizes> using Buffers = const ::Buffers<N, Sizes>&;
template <int N> using TensorMaps = const ::TensorMaps<N>&;
}
#define __grid_constant__ by_reference::

// To any one thread it is a constant, and declaring it so keeps reads of it out of the checks.
extern "C" const fusetrace::Position fusetrace_position;
#define threadIdx (fusetrace_position.thread)
#define blockIdx (fusetrace_position.block)
#define blockDim (fusetrace_position.block_size)
#define gridDim (fusetrace_position.grid_size)

// Each block of a cluster has its own shared memory, so `smem` is a call, and its declaration redeclares this
// function. A static __shared__ array, which the emulator does not have, fails to compile.
__forceinline__ unsigned char (*shared_memory())[] { return (unsigned char (*)[])fusetrace_position.shared; }
#define smem (*shared_memory())
#define __shared__ inline

struct __align__(8) uint2 { unsigned x, y; };
struct __align__(16) uint4 { unsigned x, y, z, w; };
__forceinline__ uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
__forceinline__ uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }

template <class T> __forceinline__ T __ldg(const T* address) { return *address; }

// For integers only: `|` refuses floats, and gives the type that CUDA's overloads give.
template <class A, class B> __forceinline__ auto min(A a, B b) -> decltype(a | b) { return a < b ? a : b; }
template <class A, class B> __forceinline__ auto max(A a, B b) -> decltype(a | b) { return a < b ? b : a; }

using namespace fusetrace::builtins;

#define __syncthreads() fusetrace::block_barrier(__COUNTER__)
#define grid_sync(barrier) fusetrace::grid_barrier(__COUNTER__)

template <class T> __forceinline__ T __shfl_sync(unsigned, T value, int lane) {
  static_assert(sizeof(T) <= 8, "a shuffle moves at most 8 bytes");
  union { unsigned long long bits; T value; } word = {0};
  word.value = value;
  word.bits = fusetrace::exchange(word.bits, lane & 31);
  return word.value;
}

template <class T> __forceinline__ T __shfl_xor_sync(unsigned mask, T value, int lane_mask) {
  return __shfl_sync(mask, value, threadIdx.x ^ lane_mask);
}

template <class T> __forceinline__ T __shfl_up_sync(unsigned mask, T value, unsigned delta) {
  const unsigned lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane < delta ? lane : lane - delta);
}

template <class T> __forceinline__ T* cluster_peer(T* shared_pointer, int rank) {
  return (T*)fusetrace::map_to_peer(shared_pointer, rank);
}

__forceinline__ unsigned shared_address(const void* pointer) { return (const unsigned char*)pointer - smem; }
__forceinline__ bool is_elected() { return threadIdx.x % 32 == 0; }
template <int Count> __forceinline__ void take_registers() {}
template <int Count> __forceinline__ void keep_registers() {}
template <int Pending> __forceinline__ void wgmma_wait() { fusetrace::wait_for_wgmmas(Pending); }
template <class Sum> __forceinline__ void pin_sum(Sum&) {}

#define MMA(format, Sum)                                                                                \
  static inline void mma_##format(Sum* sums, const unsigned* left, unsigned right_low, unsigned right_high) { \
    fusetrace::multiply_fragments(fusetrace::Format::format, sums, left, right_low, right_high);        \
  }
MMA(bf16, float) MMA(f16, float) MMA(f32, float) MMA(i8, int) MMA(u8, int)
#undef MMA

// The linker defines these two at the ends of the shared object.
extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[];

template <class Parameter, class... Maps> const Parameter& parameter_of(void (*)(const Parameter&, Maps...));

// Follows the kernel's text.
#define FUSETRACE_EXPORT(kernel, words)                                                                       \
  static_assert(sizeof parameter_of(kernel) == 8 * words, "the kernel takes other buffers and sizes than its launch"); \
  extern "C" const fusetrace::Module fusetrace_module = {(void (*)(void* const*, const void*))kernel, __ehdr_start, _end};
