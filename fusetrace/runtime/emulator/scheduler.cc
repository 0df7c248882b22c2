// Runs a grid, one cluster at a time, on one CPU thread.
//
// A CUDA thread runs until it waits or exits, and then hands over to the next. Once the last thread of a warp, block
// or cluster has stopped, what they all wait for is complete, and the first of them goes on. Only a thread that
// waits holds on to a stack, so a kernel with no barrier or shuffle is a plain loop over its threads. Threads may also
// be blocked on a condition. Those whose condition holds go on once the block has stopped; if none does, it is a deadlock.

#include <sys/mman.h>

#include <algorithm>
#include <cfenv>
#include <cstdarg>
#include <cstdio>

#include "fiber.h"
#include "launch.h"

extern "C" {
__attribute__((visibility("default"))) fusetrace::Position fusetrace_position;
}

namespace fusetrace {

Running running;

namespace {

constexpr unsigned kMaxThreads = kMaxBlock * kMaxCluster;

// toolchain.py limits a kernel's frame to fit. The odd size spreads the stacks' tops over the cache's sets.
constexpr size_t kStackBytes = (512 << 10) + 320;

enum class Status {
  unstarted, ready, shuffle, joining, blocked, block_barrier, cluster_wait, cluster_sync, grid_sync, exited
};

const char* describe(Status status) {
  switch (status) {
    case Status::shuffle: return "is at a shuffle";
    case Status::joining: return "is at an instruction of the whole warp";
    case Status::block_barrier: return "is at a __syncthreads()";
    case Status::cluster_wait: return "is at a cluster_wait()";
    case Status::cluster_sync: return "is at a cluster_sync()";
    case Status::grid_sync: return "is at a barrier across the grid";
    default: return "has exited";
  }
}

struct Thread {
  unsigned index, rank;  // in its block, and of its block in the cluster
  Status status;
  int site;              // which __syncthreads() it waits at
  const void* place;     // where it waits
  bool arrived;          // between cluster_arrive() and cluster_wait()
  unsigned source_lane;
  unsigned long long offered, received;
  void* own;             // its part in an instruction of the whole warp
  void (*run)(void* const* lanes);
  bool (*is_over)(const void*);
  const void* state;
  const char* blocked_at;
  unsigned char* stack_top;
  void* stack_pointer;
};

Thread threads[kMaxThreads];
Thread* threads_end;
Thread* current;

unsigned char* free_stacks[kMaxThreads];
unsigned free_stack_count;

void* host_stack_pointer;
Fault* fault;

unsigned block_of(const Thread* thread) { return running.first_block + thread->rank; }

void make_current(Thread* thread) {
  current = thread;
  running.thread = thread - threads;
  running.rank = thread->rank;
  fusetrace_position.thread.x = thread->index;
  fusetrace_position.block.x = block_of(thread);
  fusetrace_position.shared = running.shared + thread->rank * kSharedStride + kSharedStride / 2;
}

[[noreturn]] void return_to_host() {
  void* abandoned;
  switch_stack(&abandoned, host_stack_pointer);
  __builtin_unreachable();
}

[[noreturn]] void diverged(const char* what, const Thread* waiting, const Thread* other) {
  if (waiting->status == Status::exited) diverged(what, other, waiting);
  fail(waiting->place, other->place, "divergent %s: thread %u of block %u %s, but thread %u of block %u %s", what,
       waiting->index, block_of(waiting), describe(waiting->status), other->index, block_of(other),
       waiting->status == other->status ? "is at another" : describe(other->status));
}

// Completes the shuffle that a stopped warp waits at, and returns its first lane; or null if it waits at none.
// As on a GPU, lanes that have exited are not waited for, but they have no value to give.
Thread* complete_shuffle(Thread* warp, Thread* warp_end) {
  Thread* first = warp;
  while (first->status != Status::shuffle) {
    if (++first == warp_end) return nullptr;
  }
  for (Thread* lane = warp; lane != warp_end; ++lane) {
    if (lane->status == Status::exited) continue;
    if (lane->status != Status::shuffle) diverged("shuffle", first, lane);
    const Thread* source = warp + lane->source_lane;
    if (source >= warp_end || source->status == Status::exited) {
      fail(lane->place, nullptr, "divergent shuffle: thread %u of block %u reads lane %u, which %s", lane->index,
           block_of(lane), lane->source_lane, source >= warp_end ? "does not exist" : "has exited");
    }
    lane->received = source->offered;
    lane->status = Status::ready;
  }
  return first;
}

// Likewise for an instruction that needs all 32 lanes.
Thread* complete_joining(Thread* warp, Thread* warp_end) {
  Thread* first = std::find_if(warp, warp_end, [](const Thread& lane) { return lane.status == Status::joining; });
  if (first == warp_end) return nullptr;
  if (warp_end - warp != kWarp) fail(first->place, nullptr, "an instruction of the whole warp in a partial warp");
  void* lanes[kWarp];
  for (Thread* lane = warp; lane != warp_end; ++lane) {
    if (lane->status != Status::joining || lane->run != first->run) diverged("warp", first, lane);
    lanes[lane - warp] = lane->own;
  }
  if (first->run) first->run(lanes);
  else if (running.launch.checked) checker::passed_warp_barrier();
  for (Thread* lane = warp; lane != warp_end; ++lane) lane->status = Status::ready;
  return warp;
}

bool can_run(const Thread& thread) { return thread.status == Status::ready || thread.status == Status::unstarted; }
bool is_blocked(const Thread& thread) { return thread.status == Status::blocked; }

// The first of a stopped block's blocked threads that may go on; null if none is blocked.
Thread* unblock(Thread* block, Thread* block_end) {
  Thread* blocked = std::find_if(block, block_end, is_blocked);
  if (blocked == block_end) return nullptr;
  for (Thread* thread = blocked; thread != block_end; ++thread) {
    if (is_blocked(*thread) && thread->is_over(thread->state)) thread->status = Status::ready;
  }
  if (Thread* first = std::find_if(blocked, block_end, can_run); first != block_end) return first;
  const Thread* last = block_end - 1;
  while (!is_blocked(*last)) --last;
  fail(blocked->place, last->place, "deadlock: no thread of block %u can go on. Thread %u is at %s, and thread %u at %s",
       block_of(block), blocked->index, blocked->blocked_at, last->index, last->blocked_at);
}

void require_same_barrier(const Thread* begin, const Thread* end, unsigned step) {
  for (const Thread* thread = begin; thread < end; thread += step) {
    if (thread->status != begin->status || thread->site != begin->site) diverged("barrier", begin, thread);
  }
}

Thread* set_status(Thread* begin, Thread* end, Status status) {
  for (Thread* thread = begin; thread != end; ++thread) thread->status = status;
  return begin;
}

Thread* begin_cluster() {
  mbarriers::begin_block();
  wgmmas::begin_block();
  if (running.launch.checked) checker::begin_cluster();
  return set_status(threads, threads_end, Status::unstarted);
}

// Who runs once every thread of a warp has stopped; null when the grid is done.
Thread* after_warp(Thread* warp, Thread* warp_end) {
  const Launch& launch = running.launch;
  if (std::none_of(warp, warp_end, is_blocked)) {
    if (Thread* first = complete_shuffle(warp, warp_end)) return first;
    if (Thread* first = complete_joining(warp, warp_end)) return first;
  }

  Thread *block = warp - warp->index, *block_end = block + launch.block_size;
  if (Thread* next = std::find_if(warp_end, block_end, can_run); next != block_end) return next;
  if (Thread* next = unblock(block, block_end)) return next;
  require_same_barrier(block, block_end, 1);
  if (block->status == Status::block_barrier) {
    if (launch.checked) checker::passed_block_barrier();
    return set_status(block, block_end, Status::ready);
  }

  if (block_end != threads_end) return block_end;
  require_same_barrier(threads, threads_end, launch.block_size);
  if (block->status != Status::exited) {
    if (launch.checked) checker::passed_cluster_barrier(block->status != Status::cluster_wait);
    return set_status(threads, threads_end, Status::ready);
  }

  mbarriers::end_block();
  wgmmas::end_block();
  if (launch.checked) checker::end_cluster();
  running.first_block += launch.cluster_size;
  return running.first_block < launch.grid_size ? begin_cluster() : nullptr;
}

// Records why the current thread stops, and returns who runs next; null when the grid is done.
inline Thread* stop(Status status, int site, const void* place) {
  if (running.launch.checked) checker::thread_stopped();
  Thread* thread = current;
  thread->status = status;
  thread->site = site;
  thread->place = place;
  while ((thread->index + 1) % kWarp != 0 && thread->index + 1 != running.launch.block_size) {
    if (can_run(*++thread)) return thread;
  }
  return after_warp(thread - thread->index % kWarp, thread + 1);
}

[[noreturn]] void run_threads();

inline void switch_to(Thread* next, void** saved_stack_pointer) {
  if (next->status == Status::unstarted) {
    next->stack_top = free_stacks[--free_stack_count];
    next->stack_pointer = new_fiber(next->stack_top, run_threads);
  }
  make_current(next);
  switch_stack(saved_stack_pointer, next->stack_pointer);
}

// The bottom of every stack: runs the current thread, and then as many unstarted ones as follow it.
void run_threads() {
  for (;;) {
    Thread* thread = current;
    thread->arrived = false;
    running.launch.module->kernel(running.parameters, running.launch.tensor_maps);
    Thread* next = stop(Status::exited, 0, nullptr);
    if (!next) break;
    if (next->status == Status::unstarted) {
      next->stack_top = thread->stack_top;
      make_current(next);
    } else {
      free_stacks[free_stack_count++] = thread->stack_top;
      switch_to(next, &thread->stack_pointer);
    }
  }
  if (running.launch.checked) checker::end_launch();
  return_to_host();
}

inline void wait(Status status, int site, const void* place) {
  Thread* thread = current;
  Thread* next = stop(status, site, place);
  if (next != thread) switch_to(next, &thread->stack_pointer);
}

void arrive(const void* place) {
  if (current->arrived) fail(place, nullptr, "a second arrival at the cluster barrier before cluster_wait()");
  current->arrived = true;
}

void wait_for_cluster(Status status, const void* place) {
  if (!current->arrived) fail(place, nullptr, "cluster_wait() without cluster_arrive()");
  current->arrived = false;
  wait(status, 0, place);
}

// Address space whose pages cost nothing until they are touched.
unsigned char* reserve(size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
  madvise(memory, bytes, MADV_NOHUGEPAGE);
  return static_cast<unsigned char*>(memory);
}

bool reserve_memory(unsigned thread_count) {
  if (!running.shared) running.shared = reserve(kMaxCluster * kSharedStride);
  if (running.stacks_bytes < thread_count * kStackBytes) {
    if (running.stacks) munmap(running.stacks, running.stacks_bytes);
    running.stacks = reserve(thread_count * kStackBytes);
    running.stacks_bytes = running.stacks ? thread_count * kStackBytes : 0;
  }
  return running.shared && running.stacks;
}

void run_grid() {
  const Launch& launch = running.launch;
  const unsigned thread_count = launch.block_size * launch.cluster_size;
  const bool reserved = reserve_memory(thread_count);
  running.parameters = launch.checked ? checker::begin_launch() : launch.buffers;
  if (!reserved || !running.parameters) {
    std::snprintf(fault->message, sizeof fault->message, "the emulator ran out of memory");
    return;
  }
  for (unsigned i = 0; i < thread_count; ++i) {
    threads[i].index = i % launch.block_size;
    threads[i].rank = i / launch.block_size;
    free_stacks[i] = running.stacks + (i + 1) * kStackBytes;
  }
  threads_end = threads + thread_count;
  free_stack_count = thread_count;
  running.first_block = 0;
  fusetrace_position.block_size = {launch.block_size, 1, 1};
  fusetrace_position.grid_size = {launch.grid_size, 1, 1};
  switch_to(begin_cluster(), &host_stack_pointer);
}

}  // namespace

void fail(const void* place, const void* other_place, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(fault->message, sizeof fault->message, format, arguments);
  va_end(arguments);
  const char* image = running.launch.module->image_begin;
  fault->place = place ? static_cast<const char*>(place) - image : 0;
  fault->other_place = other_place ? static_cast<const char*>(other_place) - image : 0;
  return_to_host();
}

void block_barrier(int site) { wait(Status::block_barrier, site, CALLER); }

unsigned long long exchange(unsigned long long bits, unsigned source_lane) {
  Thread* thread = current;
  thread->offered = bits;
  thread->source_lane = source_lane;
  wait(Status::shuffle, 0, CALLER);
  return thread->received;
}

void join_warp(void* own, void (*run)(void* const*), const void* place) {
  current->own = own;
  current->run = run;
  wait(Status::joining, 0, place);
}

void block_until(bool (*is_over)(const void*), const void* state, const char* what, const void* place) {
  if (is_over(state)) return;
  current->is_over = is_over;
  current->state = state;
  current->blocked_at = what;
  wait(Status::blocked, 0, place);
}

void builtins::__syncwarp() { join_warp(nullptr, nullptr, CALLER); }

void* map_to_peer(const void* shared_pointer, int rank) {
  if (static_cast<unsigned>(rank) >= running.launch.cluster_size) {
    fail(CALLER, nullptr, "cluster_peer() of rank %d in a cluster of %u", rank, running.launch.cluster_size);
  }
  const size_t offset = reinterpret_cast<uintptr_t>(shared_pointer) - reinterpret_cast<uintptr_t>(running.shared);
  if (offset / kSharedStride != running.rank) {
    fail(CALLER, nullptr, "cluster_peer() of a pointer outside the block's shared memory");
  }
  return running.shared + rank * kSharedStride + offset % kSharedStride;
}

void builtins::cluster_arrive() { arrive(CALLER); }

void builtins::cluster_wait() { wait_for_cluster(Status::cluster_wait, CALLER); }

void builtins::cluster_sync() {
  arrive(CALLER);
  wait_for_cluster(Status::cluster_sync, CALLER);
}

void grid_barrier(int site) {
  if (!running.launch.is_resident) fail(CALLER, nullptr, "a barrier across a grid whose launch is not cooperative");
  wait(Status::grid_sync, site, CALLER);
}

// Leaves `report`, which starts zeroed, with an empty message unless the launch failed.
EXPORT void fusetrace_emulate(const Launch* launch, Fault* report) {
  running.launch = *launch;
  fault = report;
  // XLA's threads flush subnormals to zero, and a GPU does not.
  std::fenv_t host_environment;
  std::fegetenv(&host_environment);
  std::fesetenv(FE_DFL_ENV);
  run_grid();
  std::fesetenv(&host_environment);
  if (launch->checked) checker::release();
}

}  // namespace fusetrace
