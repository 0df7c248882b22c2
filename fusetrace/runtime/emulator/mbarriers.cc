// Barriers in shared memory, barriers of a team, and the asynchronous copies that complete on the former.
//
// A copy is made as late as it can be: when a thread waits for the phase that it belongs to. So a kernel that fails to
// wait reads what was there before.

#include <algorithm>
#include <cstring>
#include <vector>

#include "launch.h"

namespace fusetrace {
namespace {

constexpr unsigned kRowBytes = 128, kChunkBytes = 16, kTeamBarriers = 16;

// One row of a box, or one cp.async. What follows the bytes that exist is zero.
struct Copy {
  unsigned to, bytes;
  const unsigned char* from;
  unsigned existing;
  bool is_box, rounds;
};

struct Barrier {
  unsigned address, phase;
  int arrivals, missing;
  long expected_bytes;
  std::vector<Copy> copies;
  checker::Clock gathering, ended;
  const void* place;  // of the last copy

  void end_phase() {
    ++phase;
    missing = arrivals;
    ended = gathering;
  }
};

Barrier barriers[kMaxMbarriers], team_barriers[kTeamBarriers];
unsigned barrier_count;
std::vector<Copy> unclaimed[kMaxBlock];  // each thread's cp.asyncs that no barrier waits for yet
bool is_used;

void require_lone_block(const void* place) {
  is_used = true;
  if (running.launch.cluster_size > 1) fail(place, nullptr, "the emulator has no mbarriers or team barriers in clusters");
}

Barrier* find(unsigned address) {
  return std::find_if(barriers, barriers + barrier_count, [=](const Barrier& each) { return each.address == address; });
}

Barrier& at(unsigned address, const void* place) {
  Barrier* barrier = find(address);
  if (barrier == barriers + barrier_count) fail(place, nullptr, "no mbarrier has been initialised at byte %u", address);
  return *barrier;
}

void make(const Copy& copy) {
  unsigned words[kRowBytes / 4] = {};
  if (copy.existing) std::memcpy(words, copy.from, copy.existing);
  if (copy.rounds) std::transform(words, std::end(words), words, tf32_bits);
  for (unsigned byte = 0; byte < copy.bytes; byte += kChunkBytes) {
    std::memcpy(shared_at(copy.is_box ? swizzle(copy.to + byte) : copy.to), words + byte / 4, kChunkBytes);
  }
}

void start(const Copy& copy, std::vector<Copy>& queue, const void* place) {
  if (running.launch.checked) {
    if (copy.existing) checker::access(copy.from, copy.existing, checker::Use::read, place);
    checker::start_copy(copy.to, copy.bytes, place);
  }
  queue.push_back(copy);
}

void finish_copies(Barrier& barrier) {
  for (const Copy& copy : barrier.copies) {
    make(copy);
    barrier.expected_bytes -= copy.is_box ? copy.bytes : 0;
    if (running.launch.checked) checker::finish_copy(copy.to, copy.bytes, &barrier - barriers, barrier.gathering);
  }
  barrier.copies.clear();
}

void arrive(Barrier& barrier, const void* place) {
  if (barrier.missing-- == 0) fail(place, nullptr, "wrong phase: an mbarrier gets more than its %d arrivals", barrier.arrivals);
  if (!barrier.missing && !barrier.expected_bytes && barrier.copies.empty()) barrier.end_phase();
}

struct Wait {
  Barrier* barrier;
  unsigned parity;
};

bool has_ended(const void* state) {
  const auto [barrier, parity] = *static_cast<const Wait*>(state);
  if (barrier->phase % 2 == parity && !barrier->missing) {
    finish_copies(*barrier);
    if (!barrier->expected_bytes) barrier->end_phase();
  }
  return barrier->phase % 2 != parity;
}

void wait(Barrier& barrier, unsigned parity, const char* what, const void* place) {
  const Wait state = {&barrier, parity};
  block_until(has_ended, &state, what, place);
  if (running.launch.checked) checker::learn(barrier.ended);
}

}  // namespace

void mbarriers::begin_block() {
  if (!is_used) return;
  barrier_count = 0;
  for (Barrier& barrier : team_barriers) barrier = {};
  for (auto& copies : unclaimed) copies.clear();
  is_used = false;
}

void mbarriers::end_block() {
  for (unsigned i = 0; i < barrier_count; ++i) {
    if (!barriers[i].copies.empty()) fail(barriers[i].place, nullptr, "missing wait: the block ends before a copy does");
  }
}

void builtins::team_barrier(int number, int threads) {
  require_lone_block(CALLER);
  Barrier& barrier = team_barriers[number % kTeamBarriers];
  join_warp(nullptr, nullptr, CALLER);
  if (!barrier.arrivals) barrier.missing = barrier.arrivals = threads;
  if (running.launch.checked) checker::publish(barrier.gathering);
  const unsigned parity = barrier.phase % 2;
  arrive(barrier, CALLER);
  wait(barrier, parity, "a team's barrier", CALLER);
}

void builtins::mbarrier_init(unsigned address, int arrivals) {
  require_lone_block(CALLER);
  if (arrivals < 1) fail(CALLER, nullptr, "an mbarrier that expects no arrival");
  if (running.launch.checked) checker::access(shared_at(address), 8, checker::Use::write, CALLER);
  Barrier* barrier = find(address);
  if (barrier == std::end(barriers)) fail(CALLER, nullptr, "the emulator has at most %u mbarriers", kMaxMbarriers);
  barrier_count += barrier == barriers + barrier_count;
  *barrier = {address, 0, arrivals, arrivals};
}

void builtins::mbarrier_arrive(unsigned address) {
  Barrier& barrier = at(address, CALLER);
  if (running.launch.checked) checker::publish(barrier.gathering);
  arrive(barrier, CALLER);
}

void builtins::mbarrier_arrive_after_copies(unsigned address) {
  Barrier& barrier = at(address, CALLER);
  std::vector<Copy>& own = unclaimed[running.thread];
  barrier.copies.insert(barrier.copies.end(), own.begin(), own.end());
  barrier.place = CALLER;
  own.clear();
  arrive(barrier, CALLER);
}

void builtins::mbarrier_expect(unsigned address, unsigned bytes) { at(address, CALLER).expected_bytes += bytes; }

void builtins::mbarrier_wait(unsigned address, unsigned parity) {
  wait(at(address, CALLER), parity, "a wait for an mbarrier", CALLER);
}

void builtins::fence_async_proxy() {
  if (running.launch.checked) checker::passed_proxy_fence();
}

void builtins::copy_async(unsigned to, const void* from, bool exists) {
  require_lone_block(CALLER);
  if ((to | (exists ? reinterpret_cast<uintptr_t>(from) : 0)) % kChunkBytes) fail(CALLER, nullptr, "misaligned: a cp.async");
  const Copy copy = {to, kChunkBytes, static_cast<const unsigned char*>(from), exists * kChunkBytes, false, false};
  start(copy, unclaimed[running.thread], CALLER);
}

void builtins::copy_box(unsigned to, const void* opaque, unsigned address, int rank, const int* corner) {
  const TensorMap& map = *static_cast<const TensorMap*>(opaque);
  const int64_t size = bytes_of(Format(map.format));
  if (rank != map.rank) fail(CALLER, nullptr, "%d coordinates for a tensor map of %ld dimensions", rank, map.rank);
  if (to % 1024 || corner[0] * size % kChunkBytes || corner[0] < 0) fail(CALLER, nullptr, "misaligned: a box");
  Barrier& barrier = at(address, CALLER);
  barrier.place = CALLER;
  for (int row = 0; row < map.box[1]; ++row) {
    int64_t element = map.offset + corner[0], length = std::clamp<int64_t>(map.extents[0] - corner[0], 0, map.box[0]);
    for (int axis = 1; axis < rank; ++axis) {
      const int64_t coordinate = corner[axis] + (axis == 1 ? row : 0);
      if (coordinate < 0 || coordinate >= map.extents[axis]) length = 0;
      element += coordinate * map.strides[axis];
    }
    const auto* from = static_cast<const unsigned char*>(running.parameters[map.buffer]) + element * size;
    const bool rounds = Format(map.format) == Format::f32;
    start({to + row * kRowBytes, kRowBytes, from, unsigned(length * size), true, rounds}, barrier.copies, CALLER);
  }
}

}  // namespace fusetrace
