// The products of tensor cores, and ldmatrix. Each is done once for a whole warp.
//
// A wgmma is done as late as it can be: in the wait for it. So a kernel that fails to wait reads the old sums, and one
// that gives up an operand too early gets a wrong product.

#include <cmath>
#include <cstring>
#include <vector>

#include "launch.h"

namespace fusetrace {
namespace {

constexpr int kRows = 16, kMostColumns = 256, kDepthBytes = 32;

// A float with a sign, an exponent of this width, and a mantissa. Only e4m3 has no infinity.
float small_float(unsigned bits, int exponent_bits, int mantissa_bits) {
  const unsigned top = (1 << exponent_bits) - 1, fraction = bits & ((1 << mantissa_bits) - 1);
  const unsigned exponent = bits >> mantissa_bits & top;
  const int scale = int(exponent ? exponent : 1) - int(top / 2) - mantissa_bits;
  float magnitude = std::ldexp(float(fraction + (exponent ? 1 << mantissa_bits : 0)), scale);
  if (exponent == top && exponent_bits != 4) magnitude = fraction ? NAN : INFINITY;
  if (exponent == top && exponent_bits == 4 && fraction == 7) magnitude = NAN;
  return bits >> (exponent_bits + mantissa_bits) & 1 ? -magnitude : magnitude;
}

double decode(Format format, const unsigned char* bytes) {
  unsigned bits = 0;
  switch (format) {
    case Format::bf16: bits = bytes[0] << 16 | unsigned(bytes[1]) << 24; break;
    case Format::f32: std::memcpy(&bits, bytes, 4); bits &= ~0x1fffu; break;
    case Format::f16: return small_float(bytes[0] | bytes[1] << 8, 5, 10);
    case Format::f8e4m3fn: return small_float(*bytes, 4, 3);
    case Format::f8e5m2: return small_float(*bytes, 5, 2);
    case Format::i8: return static_cast<signed char>(*bytes);
    case Format::u8: return *bytes;
  }
  float value;
  std::memcpy(&value, &bits, 4);
  return value;
}

// The operands of one warp's product, by term and then by line.
double rows[kDepthBytes][kRows], columns[kDepthBytes][kMostColumns];

// Lane l has rows l / 4 and 8 more, and in each group of 8 columns the two from 2 * (l % 4) on.
void multiply(Format format, int column_count, bool accumulates, void* const* sums) {
  const int terms = kDepthBytes / bytes_of(format);
  for (int row = 0; row < kRows; ++row) {
    double totals[kMostColumns];
    std::fill_n(totals, column_count, 0.0);
    for (int term = 0; term < terms; ++term) {
      for (int column = 0; column < column_count; ++column) totals[column] += rows[term][row] * columns[term][column];
    }
    for (int column = 0; column < column_count; ++column) {
      void* own = sums[row % 8 * 4 + column % 8 / 2];
      const int place = column / 8 * 4 + row / 8 * 2 + column % 2;
      if (format >= Format::i8) {
        unsigned& sum = static_cast<unsigned*>(own)[place];
        sum = (accumulates ? sum : 0) + int(totals[column]);
      } else {
        float& sum = static_cast<float*>(own)[place];
        sum = (accumulates ? sum : 0) + totals[column];
      }
    }
  }
}

// ---- mma.sync ----

struct Fragments {
  Format format;
  void* sums;
  unsigned left[4], right[2];
};

// Puts a lane's share of some lines into an operand. Word i has the line 8 * (i % strips) further down.
template <size_t Lines>
void read_fragment(double (&into)[kDepthBytes][Lines], Format format, const unsigned* words, int strips, unsigned lane) {
  for (int word = 0; word < 2 * strips; ++word) {
    for (int byte = 0, size = bytes_of(format); byte < 4; byte += size) {
      const int term = (word / strips * 16 + lane % 4 * 4 + byte) / size;
      into[term][lane / 4 + word % strips * 8] = decode(format, reinterpret_cast<const unsigned char*>(words + word) + byte);
    }
  }
}

void run_mma(void* const* lanes) {
  const Format format = static_cast<const Fragments*>(lanes[0])->format;
  void* sums[kWarp];
  for (unsigned lane = 0; lane < kWarp; ++lane) {
    const Fragments& own = *static_cast<const Fragments*>(lanes[lane]);
    sums[lane] = own.sums;
    read_fragment(rows, format, own.left, 2, lane);
    read_fragment(columns, format, own.right, 1, lane);
  }
  multiply(format, 8, true, sums);
}

struct MatrixRow {
  unsigned* words;
  unsigned short elements[8];
  bool transposes;
};

void run_ldmatrix(void* const* lanes) {
  const auto row = [&](unsigned lane) -> const MatrixRow& { return *static_cast<const MatrixRow*>(lanes[lane]); };
  for (unsigned lane = 0; lane < kWarp; ++lane) {
    for (unsigned matrix = 0; matrix < 4; ++matrix) {
      const auto element = [&](unsigned column) -> unsigned {
        return row(0).transposes ? row(8 * matrix + column).elements[lane / 4] : row(8 * matrix + lane / 4).elements[column];
      };
      row(lane).words[matrix] = element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
    }
  }
}

// ---- wgmma ----

struct Wgmma {
  void* sums;
  unsigned long long left, right;  // The left one is 0 for an operand in registers.
  bool accumulates;
  WgmmaShape shape;
  const void* place;
  unsigned fragment[4], group, since;
};

struct Queue {
  std::vector<Wgmma> started;
  unsigned committed;  // groups
  int pending;         // what its wait allows
  bool is_fenced;
};

Queue queues[kMaxBlock];
bool is_used;

// Calls visit(shared address, first line, first term) for each 16 bytes of some lines of an operand.
template <class Visit>
void each_chunk(unsigned long long descriptor, Format format, bool transposed, int first, int count, Visit visit) {
  const unsigned start = (descriptor & 0x3fff) * 16, slab = (descriptor >> 16 & 0x3fff) * 16;
  const unsigned run = (descriptor >> 32 & 0x3fff) * 16;
  for (int line = first; line < first + count; line += transposed ? 8 : 1) {
    if (transposed) {
      for (int term = 0; term < 16; ++term) {
        visit(swizzle(start + line / 64 * slab + term / 8 * run + term % 8 * 128 + line % 64 * 2), line - first, term);
      }
    } else {
      for (int byte : {0, 16}) visit(swizzle(start + line / 8 * run + line % 8 * 128 + byte), line - first, byte / bytes_of(format));
    }
  }
}

int first_row() { return running.thread / kWarp % 4 * kRows; }

void check_operands(const Wgmma& wgmma) {
  const WgmmaShape& shape = wgmma.shape;
  const auto check = [&](unsigned address, int, int) { checker::read_in_background(address, wgmma.since, wgmma.place); };
  if (wgmma.left) each_chunk(wgmma.left, shape.left, shape.left_transposed, first_row(), kRows, check);
  each_chunk(wgmma.right, shape.right, shape.right_transposed, 0, shape.columns, check);
}

template <size_t Lines>
void read_operand(double (&into)[kDepthBytes][Lines], unsigned long long descriptor, Format format, bool transposed, int first, int count) {
  each_chunk(descriptor, format, transposed, first, count, [&](unsigned address, int line, int term) {
    for (unsigned i = 0, size = bytes_of(format); i * size < 16; ++i) {
      (transposed ? into[term][line + i] : into[term + i][line]) = decode(format, shared_at(address) + i * size);
    }
  });
}

void run_wgmmas(void* const* lanes) {
  const auto queue = [&](unsigned lane) -> Queue& { return *static_cast<Queue*>(lanes[lane]); };
  size_t done = 0;
  for (; done < queue(0).started.size() && queue(0).started[done].group + queue(0).pending < queue(0).committed; ++done) {
    const Wgmma& wgmma = queue(0).started[done];
    const WgmmaShape& shape = wgmma.shape;
    void* sums[kWarp];
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      const std::vector<Wgmma>& own = queue(lane).started;
      if (own.size() != queue(0).started.size() || own[done].left != wgmma.left || own[done].right != wgmma.right) {
        fail(wgmma.place, nullptr, "divergent wgmma: the lanes of a warp give it different operands");
      }
      sums[lane] = own[done].sums;
      if (!wgmma.left) read_fragment(rows, shape.left, own[done].fragment, 2, lane);
    }
    if (running.launch.checked) check_operands(wgmma);
    if (wgmma.left) read_operand(rows, wgmma.left, shape.left, shape.left_transposed, first_row(), kRows);
    read_operand(columns, wgmma.right, shape.right, shape.right_transposed, 0, shape.columns);
    multiply(shape.left, shape.columns, wgmma.accumulates, sums);
  }
  for (unsigned lane = 0; lane < kWarp; ++lane) {
    queue(lane).started.erase(queue(lane).started.begin(), queue(lane).started.begin() + done);
  }
}

void enqueue(Wgmma wgmma) {
  Queue& queue = queues[running.thread];
  if (!queue.is_fenced) fail(wgmma.place, nullptr, "missing fence: a wgmma starts before any wgmma_fence()");
  if ((wgmma.left && wgmma.left >> 62 != 1) || wgmma.right >> 62 != 1) fail(wgmma.place, nullptr, "the emulator has only the 128-byte swizzle");
  wgmma.group = queue.committed;
  wgmma.since = running.launch.checked ? checker::tick() : 0;
  queue.started.push_back(wgmma);
  // A GPU may read the operands at any time from now until the wait.
  if (running.launch.checked && running.thread % kWarp == kWarp - 1) check_operands(wgmma);
}

}  // namespace

void wgmmas::begin_block() {
  if (is_used) std::fill_n(queues, kMaxBlock, Queue{});
  is_used = false;
}

void wgmmas::end_block() {
  for (unsigned thread = 0; is_used && thread < kMaxBlock; ++thread) {
    if (!queues[thread].started.empty()) fail(queues[thread].started[0].place, nullptr, "missing wait: the block ends before a wgmma does");
  }
}

const void* wgmmas::writer_of(const void* address) {
  if (!is_used) return nullptr;
  for (const Wgmma& wgmma : queues[running.thread].started) {
    if (size_t(static_cast<const char*>(address) - static_cast<const char*>(wgmma.sums)) < 2u * wgmma.shape.columns) return wgmma.place;
  }
  return nullptr;
}

void builtins::wgmma_fence() { is_used = queues[running.thread].is_fenced = true; }

void builtins::wgmma_commit() { ++queues[running.thread].committed; }

void start_wgmma(void* sums, unsigned long long left, unsigned long long right, bool accumulates, WgmmaShape shape) {
  enqueue({sums, left, right, accumulates, shape, CALLER, {}, 0, 0});
}

void start_wgmma(void* sums, const unsigned* left, unsigned long long right, bool accumulates, WgmmaShape shape) {
  enqueue({sums, 0, right, accumulates, shape, CALLER, {left[0], left[1], left[2], left[3]}, 0, 0});
}

void wait_for_wgmmas(int pending) {
  queues[running.thread].pending = pending;
  join_warp(&queues[running.thread], run_wgmmas, CALLER);
}

void multiply_fragments(Format format, void* sums, const unsigned* left, unsigned right_low, unsigned right_high) {
  Fragments own = {format, sums, {left[0], left[1], left[2], left[3]}, {right_low, right_high}};
  join_warp(&own, run_mma, CALLER);
}

void builtins::load_matrices(unsigned* words, unsigned address, bool transposes) {
  if (address % 16) fail(CALLER, nullptr, "misaligned: a row of an ldmatrix");
  if (running.launch.checked) checker::access(shared_at(address), 16, checker::Use::read, CALLER);
  MatrixRow own = {words, {}, transposes};
  std::memcpy(own.elements, shared_at(address), 16);
  join_warp(&own, run_ldmatrix, CALLER);
}

}  // namespace fusetrace
