// What every kernel starts with: its parameter, its shared memory, and all synchronisation between threads.

#define DEVICE __device__ __forceinline__

template <int N, int Sizes> struct Buffers { void* at[N]; long long sizes[Sizes]; };
template <int N> struct Buffers<N, 0> { void* at[N]; };

extern __shared__ __align__(1024) unsigned char smem[];

// Every lane of the warp takes part in a shuffle.
template <class T> DEVICE T shuffle_xor(T value, int lane_mask) { return __shfl_xor_sync(~0u, value, lane_mask); }
template <class T> DEVICE T shuffle_up(T value, int delta) { return __shfl_up_sync(~0u, value, delta); }
template <class T> DEVICE T shuffle_from(T value, int lane) { return __shfl_sync(~0u, value, lane); }

// Hides a word's origin from the compiler, which then keeps it packed instead of keeping its widened halves.
DEVICE void pin(unsigned& word) { asm volatile("" : "+r"(word)); }

// The emulator cannot run PTX, and has its own versions of these four.
#if __CUDA_ARCH__ >= 900
// A barrier in two halves that orders no memory. After it, the shared memory of the cluster's other blocks exists.
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Afterwards, every thread of the cluster sees what any of them wrote before.
DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The same place in the shared memory of the cluster's block number `rank`.
template <class T> DEVICE T* cluster_peer(T* shared_pointer, int rank) {
  T* peer;
  asm("mapa.u64 %0, %1, %2;" : "=l"(peer) : "l"(shared_pointer), "r"(rank));
  return peer;
}
#endif
