// The checks on memory in a checked launch.
//
// With -fsanitize=thread, g++ puts a call before every load and store. The functions that it calls are the ones at the
// end of this file; the sanitizers' own libraries are never linked.

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>
#include <vector>

#include "launch.h"

namespace fusetrace::checker {
namespace {

// One load, store or atomic of the running thread.
struct Access {
  uintptr_t address;
  size_t bytes;
  Use use;
  const void* place;
};

const char* name_of(Use use) { return use == Use::read ? "read" : use == Use::write ? "write" : "atomic"; }

bool within(const Access& access, const void* begin, size_t bytes) {
  const size_t offset = access.address - reinterpret_cast<uintptr_t>(begin);
  return offset < bytes && access.bytes <= bytes - offset;
}

struct Text { char chars[64]; };

Text thread_name(unsigned thread) {
  Text text;
  const unsigned size = running.launch.block_size;
  std::snprintf(text.chars, sizeof text.chars, "thread %u of block %u", thread % size,
                running.first_block + thread / size);
  return text;
}

// Reports "<problem>: <n>-byte <use> at byte <offset> of <memory> by <thread>".
[[noreturn]] void refuse(const char* problem, const Access& access, ptrdiff_t offset, const Text& memory) {
  fail(access.place, nullptr, "%s: %zu-byte %s at byte %td of %s by %s", problem, access.bytes, name_of(access.use),
       offset, memory.chars, thread_name(running.thread).chars);
}

[[noreturn]] void misaligned(uintptr_t address, size_t alignment, const void* place) {
  fail(place, nullptr, "misaligned: an access by %s is %zu bytes past a multiple of %zu",
       thread_name(running.thread).chars, address % alignment, alignment);
}

// ---- Global memory ----

// The kernel works on a copy of each buffer, with as much space again on either side. XLA packs buffers together,
// so in place an overrun of one could pass for an access to the next.
struct Region {
  unsigned char *copy, *original;
  size_t bytes;
  unsigned buffer;
  bool writable;
  // Per byte of an output that is not updated in place: 0 if unwritten, else a hash of the thread that wrote it.
  unsigned char* writers;
  // Instead, for an output through which threads hand values to each other: the index of its first history.
  ptrdiff_t first_history = -1;
};

constexpr size_t kMargin = 4096;
constexpr unsigned char kPoison = 0xFF;  // a NaN in most float formats
constexpr unsigned char kWrittenAtomically = 255;

// A byte that the running thread overwrites after another thread wrote it. That is fine if the value stays the same.
struct Overwrite {
  const Region* region;
  size_t offset;
  unsigned char earlier;
  const void* place;
};

unsigned char* arena;
std::vector<Region> regions;  // in order of address
std::vector<void*> pointers;
std::vector<Overwrite> overwrites;

Text name_of(const Region& region) {
  Text text;
  std::snprintf(text.chars, sizeof text.chars, "buffer %u (%zu bytes)", region.buffer, region.bytes);
  return text;
}

size_t margin_for(size_t bytes) { return (bytes / kMargin + 1) * kMargin; }

// A margin, the copy, a margin, and the writers.
size_t space_for(size_t bytes) { return 4 * margin_for(bytes); }

void record_write(const Region& region, size_t offset, const Access& access) {
  const size_t end = std::min(offset + access.bytes, region.bytes);
  if (access.use == Use::atomic) {
    // Other bytes of the word may be other threads' to write, so only those that it changes are reported singly.
    if (access.bytes == 1) std::fill(region.writers + offset, region.writers + end, kWrittenAtomically);
    return;
  }
  const unsigned char writer = 1 + (size_t{running.first_block} * running.launch.block_size + running.thread) % 251;
  for (size_t i = offset; i < end; ++i) {
    const bool overwrite = region.writers[i] && region.writers[i] != writer;
    if (overwrite) overwrites.push_back({&region, i, region.copy[i], access.place});
    region.writers[i] = writer;
  }
}

void check_handover(const Region& region, size_t offset, const Access& access);

void check_global(const Access& access) {
  const auto ends_before = [&](const Region& region) {
    return reinterpret_cast<uintptr_t>(region.copy) + 2 * margin_for(region.bytes) <= access.address;
  };
  const Region& region = *std::partition_point(regions.begin(), regions.end() - 1, ends_before);
  const ptrdiff_t offset = access.address - reinterpret_cast<uintptr_t>(region.copy);
  // An element narrower than a word is updated through the aligned word that holds it.
  const size_t reach = access.use == Use::atomic ? (region.bytes + 3) / 4 * 4 : region.bytes;
  if (!within(access, region.copy, reach)) refuse("out of bounds", access, offset, name_of(region));
  if (region.first_history >= 0 && size_t(offset) < region.bytes) check_handover(region, offset, access);
  if (access.use == Use::read) return;
  if (!region.writable) refuse("write to an input", access, offset, name_of(region));
  if (region.writers) record_write(region, offset, access);
}

// ---- Shared memory ----

// Time advances at each barrier. 0 is never.
struct Event {
  unsigned time;
  unsigned short thread, rank;
  const void* place;
};

// Two readers are enough: a later writer races with one of them if it races with any.
struct History { Event write, read, other_read; };

// An asynchronous copy's events have the `thread` kCopier + its mbarrier's number, and until it is done the time kNever.
constexpr unsigned short kCopier = kMaxBlock * kMaxCluster;
constexpr unsigned kWarps = kMaxBlock / kWarp, kNever = ~0u;

Clock known[kWarps];             // by each warp; only a launch without clusters uses these
unsigned proxy_fenced[kMaxBlock];

std::vector<History> histories;  // per byte of the cluster's shared memory
unsigned now, cluster_began, cluster_synced;
unsigned block_synced[kMaxCluster];
bool peers_started;
Event unfenced_peer_access;

Text shared_name(unsigned rank) {
  Text text;
  std::snprintf(text.chars, sizeof text.chars, "block %u's shared memory (%u bytes)", running.first_block + rank,
                running.launch.shared_bytes);
  return text;
}

// Whether no barrier separates an earlier event of another thread from the running thread.
bool concurrent(const Event& earlier) {
  if (earlier.time < cluster_synced || earlier.thread == running.thread) return false;
  if (earlier.rank != running.rank) return true;
  const bool is_copy = earlier.thread >= kCopier;
  if (!is_copy && earlier.time < block_synced[running.rank]) return false;
  if (running.launch.cluster_size > 1) return true;
  return earlier.time >= known[running.thread / kWarp].times[is_copy ? kWarps + earlier.thread - kCopier : earlier.thread / kWarp];
}

[[noreturn]] void race(const Access& access, size_t offset, unsigned rank, const char* verb, const Event& earlier) {
  if (earlier.thread >= kCopier) {
    fail(access.place, earlier.place, "missing wait: %s of byte %zu of %s by %s, which has not waited for the copy to it",
         name_of(access.use), offset, shared_name(rank).chars, thread_name(running.thread).chars);
  }
  fail(access.place, earlier.place, "race: %s of byte %zu of %s by %s, which %s %s with no barrier between",
       name_of(access.use), offset, shared_name(rank).chars, thread_name(running.thread).chars,
       thread_name(earlier.thread).chars, verb);
}

void check_shared(const Access& access) {
  const size_t distance = access.address - reinterpret_cast<uintptr_t>(running.shared);
  const unsigned rank = distance / kSharedStride;
  const ptrdiff_t offset = distance % kSharedStride - kSharedStride / 2;
  const unsigned size = running.launch.shared_bytes;
  if (offset < 0 || offset + access.bytes > size) refuse("out of bounds", access, offset, shared_name(rank));

  const Event event = {now, static_cast<unsigned short>(running.thread), static_cast<unsigned short>(running.rank),
                       access.place};
  if (rank != running.rank) {
    if (!peers_started) refuse("the other block may not have started", access, offset, shared_name(rank));
    unfenced_peer_access = event;
  }
  for (size_t byte = offset; byte < offset + access.bytes; ++byte) {
    History& history = histories[size_t{rank} * size + byte];
    // An atomic on a narrow element passes the rest of its word through. The bytes that it changes come here singly.
    const bool may_be_padding = access.use == Use::atomic && byte != static_cast<size_t>(offset) && access.bytes == 4;
    if (access.use != Use::write && !may_be_padding && history.write.time < cluster_began) {
      refuse("unwritten shared memory", access, offset, shared_name(rank));
    }
    if (concurrent(history.write)) race(access, byte, rank, "wrote", history.write);
    if (access.use == Use::write) {
      if (concurrent(history.read)) race(access, byte, rank, "read", history.read);
      if (concurrent(history.other_read)) race(access, byte, rank, "read", history.other_read);
      history.write = event;
    } else {
      // A reader in another block is the one to remember, since a __syncthreads() will not order it.
      const bool keep = history.other_read.rank != running.rank && concurrent(history.other_read);
      if (concurrent(history.read) && !keep) history.other_read = history.read;
      history.read = event;
    }
  }
}

// ---- Global memory that is read again ----

// Each element is always accessed whole, so its first byte stands for it.
struct GlobalHistory : History { Event atomic; };
GlobalHistory* global_histories;

void check_handover(const Region& region, size_t offset, const Access& access) {
  GlobalHistory& history = global_histories[region.first_history + offset];
  const auto require_ordered = [&](const Event& earlier, const char* verb) {
    // Nothing orders the blocks of an earlier cluster before this one.
    if (!earlier.time || !(earlier.time < cluster_began || concurrent(earlier))) return;
    fail(access.place, earlier.place, "race: %s of byte %zu of %s by %s, which another thread %s with no barrier between",
         name_of(access.use), offset, name_of(region).chars, thread_name(running.thread).chars, verb);
  };
  const Event event = {now, static_cast<unsigned short>(running.thread), static_cast<unsigned short>(running.rank),
                       access.place};
  require_ordered(history.write, "wrote");
  if (access.use != Use::atomic) require_ordered(history.atomic, "updated");
  if (access.use != Use::read) {
    require_ordered(history.read, "read");
    require_ordered(history.other_read, "read");
  }
  if (access.use == Use::read && concurrent(history.read)) history.other_read = history.read;
  (access.use == Use::read ? history.read : access.use == Use::write ? history.write : history.atomic) = event;
}

}  // namespace

void* const* begin_launch() {
  const Launch& launch = running.launch;
  size_t total = 0;
  for (unsigned i = 0; i < launch.buffer_count; ++i) total += space_for(launch.buffer_bytes[i]);
  arena = static_cast<unsigned char*>(std::malloc(total));
  if (!arena) return nullptr;

  unsigned char* space = arena;
  for (unsigned i = 0; i < launch.buffer_count; ++i) {
    const size_t bytes = launch.buffer_bytes[i];
    unsigned char* original = static_cast<unsigned char*>(launch.buffers[i]);
    const bool is_output = i >= launch.input_count;
    const auto same = std::find_if(regions.begin(), regions.end(), [&](const Region& region) {
      return region.original == original && region.bytes == bytes;
    });
    if (same != regions.end()) {
      same->writable |= is_output;
      pointers.push_back(same->copy);
      continue;
    }
    Region region = {space + margin_for(bytes), original, bytes, i, is_output, nullptr};
    if (is_output) {
      region.writers = launch.rereads_outputs ? nullptr : space + 3 * margin_for(bytes);
      std::memset(space + 3 * margin_for(bytes), 0, bytes);
      std::memset(region.copy, kPoison, bytes);
    } else {
      std::copy_n(original, bytes, region.copy);
    }
    regions.push_back(region);
    pointers.push_back(region.copy);
    space += space_for(bytes);
  }
  size_t reread = 0;
  for (Region& region : regions) {
    if (launch.rereads_outputs && region.writable) region.first_history = std::exchange(reread, reread + region.bytes);
  }
  global_histories = static_cast<GlobalHistory*>(std::calloc(reread + 1, sizeof(GlobalHistory)));
  if (!global_histories) return nullptr;
  void* const* sizes = launch.buffers + launch.buffer_count;
  pointers.insert(pointers.end(), sizes, sizes + launch.size_count);
  std::fill_n(known, kWarps, Clock{});
  std::fill_n(proxy_fenced, kMaxBlock, 0);
  histories.assign(size_t{launch.cluster_size} * launch.shared_bytes, {});
  now = 0;
  return pointers.data();
}

void begin_cluster() {
  cluster_began = cluster_synced = ++now;
  std::fill_n(block_synced, running.launch.cluster_size, now);
  peers_started = false;
  unfenced_peer_access = {};
}

void access(const void* address, size_t bytes, Use use, const void* place) {
  const Access access = {reinterpret_cast<uintptr_t>(address), bytes, use, place};
  const Module& module = *running.launch.module;
  if (within(access, running.stacks, running.stacks_bytes)) {
    if (const void* start = wgmmas::writer_of(address)) {
      fail(place, start, "missing wait: %s of a sum by %s while a wgmma is writing it", name_of(use),
           thread_name(running.thread).chars);
    }
    return;
  }
  if (use == Use::read && within(access, pointers.data(), pointers.size() * sizeof(void*))) return;
  if (use == Use::read && within(access, module.image_begin, module.image_end - module.image_begin)) return;
  if (use == Use::atomic && access.address % bytes) misaligned(access.address, bytes, place);
  if (within(access, running.shared, running.launch.cluster_size * kSharedStride)) return check_shared(access);
  check_global(access);
}

void thread_stopped() {
  for (const Overwrite& overwrite : overwrites) {
    if (overwrite.region->copy[overwrite.offset] == overwrite.earlier) continue;
    fail(overwrite.place, nullptr, "conflicting writes: %s changes byte %zu of %s, which another thread wrote",
         thread_name(running.thread).chars, overwrite.offset, name_of(*overwrite.region).chars);
  }
  overwrites.clear();
}

void passed_block_barrier() { block_synced[running.rank] = ++now; }

void passed_warp_barrier() { known[running.thread / kWarp % kWarps].times[running.thread / kWarp % kWarps] = ++now; }

static void merge(Clock& into, const Clock& from) {
  for (size_t i = 0; i < std::size(into.times); ++i) into.times[i] = std::max(into.times[i], from.times[i]);
}

void publish(Clock& barrier) { merge(barrier, known[running.thread / kWarp]); }
void learn(const Clock& barrier) { merge(known[running.thread / kWarp], barrier); }

void start_copy(unsigned address, size_t bytes, const void* place) {
  check_shared({reinterpret_cast<uintptr_t>(shared_at(address)), bytes, Use::write, place});
  for (size_t byte = address; byte < address + bytes; ++byte) histories[byte] = {{kNever, kCopier, 0, place}, {}, {}};
}

void finish_copy(unsigned address, size_t bytes, unsigned mbarrier, Clock& clock) {
  for (size_t byte = address; byte < address + bytes; ++byte) {
    histories[byte].write.time = now;
    histories[byte].write.thread = kCopier + mbarrier;
  }
  clock.times[kWarps + mbarrier] = ++now;
}

unsigned tick() { return ++now; }

void passed_proxy_fence() { proxy_fenced[running.thread] = ++now; }

// Tiles are written in aligned pieces, so the two ends stand for the rest. That makes the check eight times as fast.
void read_in_background(unsigned address, unsigned since, const void* place) {
  for (const unsigned byte : {address, address + 15}) {
    const Event& write = histories[byte].write;
    if (write.time >= since && write.time != kNever) {
      fail(place, write.place, "missing wait: byte %u of %s is written while a wgmma reads it", byte, shared_name(0).chars);
    }
    check_shared({reinterpret_cast<uintptr_t>(shared_at(byte)), 1, Use::read, place});
    if (write.thread < kCopier && write.time >= std::max(proxy_fenced[write.thread], proxy_fenced[running.thread])) {
      fail(place, write.place, "missing fence: a wgmma reads byte %u of %s, which %s wrote with no proxy fence after it",
           byte, shared_name(0).chars, thread_name(write.thread).chars);
    }
  }
}

void passed_cluster_barrier(bool orders_memory) {
  peers_started = true;
  if (!orders_memory) return;
  cluster_synced = ++now;
  unfenced_peer_access = {};
}

void end_cluster() {
  if (!unfenced_peer_access.time) return;
  fail(unfenced_peer_access.place, nullptr,
       "the other block may have exited: no cluster_sync() follows the access to its shared memory by %s",
       thread_name(unfenced_peer_access.thread).chars);
}

void end_launch() {
  for (const Region& region : regions) {
    if (const void* unwritten = region.writers ? std::memchr(region.writers, 0, region.bytes) : nullptr) {
      fail(nullptr, nullptr, "unwritten output: no thread wrote byte %td of %s",
           static_cast<const unsigned char*>(unwritten) - region.writers, name_of(region).chars);
    }
    if (region.writable) std::copy_n(region.copy, region.bytes, region.original);
  }
}

void release() {
  std::free(arena);
  std::free(std::exchange(global_histories, nullptr));
  regions.clear();
  pointers.clear();
  overwrites.clear();
}

// ---- What g++'s instrumentation calls ----

#define ACCESS_HOOKS(bytes)                                                                        \
  EXPORT void __tsan_read##bytes(void* address) { access(address, bytes, Use::read, CALLER); }     \
  EXPORT void __tsan_write##bytes(void* address) { access(address, bytes, Use::write, CALLER); }
ACCESS_HOOKS(1)
ACCESS_HOOKS(2)
ACCESS_HOOKS(4)
ACCESS_HOOKS(8)
ACCESS_HOOKS(16)

EXPORT void __tsan_read_range(void* address, size_t bytes) { access(address, bytes, Use::read, CALLER); }
EXPORT void __tsan_write_range(void* address, size_t bytes) { access(address, bytes, Use::write, CALLER); }
EXPORT void __tsan_init() {}

struct TypeMismatch {
  const char* file;
  unsigned line, column;
  const void* type;
  unsigned char log2_alignment;
};

EXPORT void __ubsan_handle_type_mismatch_v1(const TypeMismatch* mismatch, uintptr_t address) {
  misaligned(address, size_t{1} << mismatch->log2_alignment, CALLER);
}

EXPORT void __ubsan_handle_out_of_bounds(const void*, uintptr_t index) {
  fail(CALLER, nullptr, "out of bounds: index %d of an array, by %s", static_cast<int>(index),
       thread_name(running.thread).chars);
}

EXPORT void __ubsan_handle_divrem_overflow(const void*, uintptr_t, uintptr_t) {
  fail(CALLER, nullptr, "integer division by zero, by %s", thread_name(running.thread).chars);
}

}  // namespace fusetrace::checker
