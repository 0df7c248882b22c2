// One launch, as the scheduler and the checker share it. The process runs one launch at a time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "interface.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

// The place in the kernel that called the enclosing function.
#define CALLER __builtin_return_address(0)

namespace fusetrace {

// What a kernel gets in place of the driver's opaque tensor map. All counts are of elements.
struct TensorMap {
  int64_t buffer, format, rank, offset, extents[5], strides[5], box[2];
};
static_assert(sizeof(TensorMap) == 128);

// machine.py mirrors `TensorMap`, `Launch` and `Fault`.
struct Launch {
  const Module* module;
  void* const* buffers;  // and after them the sizes, each as wide as a pointer
  const size_t* buffer_bytes;
  const TensorMap* tensor_maps;
  unsigned buffer_count, input_count, size_count;
  unsigned grid_size, block_size, cluster_size, shared_bytes;
  bool checked, is_resident, rereads_outputs;
};

struct Fault {
  char message[400];
  // Return addresses as offsets into the kernel's image, or 0: where it happened, and where the other thread was.
  size_t place, other_place;
};

constexpr unsigned kWarp = 32, kMaxBlock = 1024, kMaxCluster = 16, kMaxMbarriers = 64;

// The blocks of a cluster keep their shared memory this far apart, so that an overrun does not reach the next.
constexpr size_t kSharedStride = 1 << 20;

// What the other files need to know of the scheduler's state.
struct Running {
  Launch launch;
  void* const* parameters;  // the buffers that the kernel works on
  unsigned first_block;     // of the running cluster
  unsigned rank;            // of the running block in its cluster
  unsigned thread;          // numbered across the cluster
  unsigned char* shared;    // the memory of rank r starts kSharedStride * r + kSharedStride / 2 bytes in
  unsigned char* stacks;
  size_t stacks_bytes;
};
extern Running running;

// Abandons the launch. No destructor runs, so nothing on a kernel thread's stack may own memory.
[[noreturn]] __attribute__((format(printf, 3, 4))) void fail(const void* place, const void* other_place,
                                                             const char* format, ...);

// Waits for the warp. Then `run`, unless it is null, is called once with what each lane gave as `own`.
void join_warp(void* own, void (*run)(void* const* lanes), const void* place);

// Lets other threads run until `is_over(state)`. `what` says what the thread is at, should that never happen.
void block_until(bool (*is_over)(const void*), const void* state, const char* what, const void* place);

// In the running block's shared memory. The swizzle is that of tiles of 128-byte rows.
inline unsigned char* shared_at(unsigned address) {
  return running.shared + running.rank * kSharedStride + kSharedStride / 2 + address;
}
inline unsigned swizzle(unsigned address) { return address ^ (address >> 3 & 0x70); }

inline unsigned bytes_of(Format format) { return format == Format::f32 ? 4 : format <= Format::f16 ? 2 : 1; }

// Work in the background. Each is reset for a new block, and reports what is unfinished at the block's end.
namespace mbarriers {
void begin_block();
void end_block();
}
namespace wgmmas {
void begin_block();
void end_block();
// Where the running thread started a wgmma that will write to this address; or null.
const void* writer_of(const void* address);
}

// These are called in a checked launch only.
namespace checker {
enum class Use { read, write, atomic };

// A vector clock. For each warp, and then for the copies of each mbarrier: all that it did before this time is known.
struct Clock { unsigned times[kMaxBlock / kWarp + kMaxMbarriers]; };
void passed_warp_barrier();
// Adds what the running warp knows to a barrier's clock, or the other way round.
void publish(Clock& barrier);
void learn(const Clock& barrier);

void start_copy(unsigned address, size_t bytes, const void* place);
void finish_copy(unsigned address, size_t bytes, unsigned mbarrier, Clock& clock);
void passed_proxy_fence();
// A time that is later than everything so far.
unsigned tick();
// A wgmma has been reading the 16 bytes at this shared address since that time.
void read_in_background(unsigned address, unsigned since, const void* place);

// Returns the kernel's parameter: copies of the buffers, with space between them, and then the sizes.
void* const* begin_launch();
void begin_cluster();
void access(const void* address, size_t bytes, Use use, const void* place);
void thread_stopped();
void passed_block_barrier();
void passed_cluster_barrier(bool orders_memory);
void end_cluster();
// Copies the outputs back.
void end_launch();
// Frees what the launch needed, whether or not it finished.
void release();
}  // namespace checker

}  // namespace fusetrace
