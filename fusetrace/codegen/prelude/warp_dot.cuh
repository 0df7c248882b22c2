// Matrix products on any GPU from sm_80 on: asynchronous copies (cp.async), and the products of a warp (mma.sync).

// The emulator has a twin of each of these instructions.
#ifdef __CUDA_ARCH__
// Copies 16 bytes, or writes as many zeros.
DEVICE void copy_async(unsigned to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(to), "l"(from), "r"(exists ? 16 : 0) : "memory");
}

// Four matrices of 8 x 8 16-bit elements. Lane 8*i + j gives the address of row j of matrix i, and gets a word of each.
DEVICE void load_matrices(unsigned* words, unsigned row, bool transposes) {
#define LOAD_MATRICES(modifier)                                                        \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(row) : "memory")
  if (transposes) LOAD_MATRICES(".trans");
  else LOAD_MATRICES("");
}

// Adds the product of 16 rows and 8 columns, over 32 bytes of each.
#define MMA(name, Sum, constraint, shape_and_types)                                                          \
  DEVICE void name(Sum* sums, const unsigned* left, unsigned right_low, unsigned right_high) {               \
    asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : constraint(sums[0]), constraint(sums[1]), constraint(sums[2]), constraint(sums[3])                 \
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_low), "r"(right_high));          \
  }
MMA(mma_bf16, float, "+f", "m16n8k16.row.col.f32.bf16.bf16.f32")
MMA(mma_f16, float, "+f", "m16n8k16.row.col.f32.f16.f16.f32")
MMA(mma_f32, float, "+f", "m16n8k8.row.col.f32.tf32.tf32.f32")
MMA(mma_i8, int, "+r", "m16n8k32.row.col.s32.s8.s8.s32")
MMA(mma_u8, int, "+r", "m16n8k32.row.col.s32.u8.u8.s32")
#endif

// 16 lines by 32 bytes. Words 0 and 2 are of the first 8 lines, and words 0 and 1 of the first 16 bytes.
template <class Operand> DEVICE void load_fragment(unsigned* words, const Operand& operand, int line, int byte) {
  const int lane = threadIdx.x % 32, row = lane % 8;
  line += operand.line + lane / 8 % 2 * 8 + (Operand::transposed ? 0 : row);
  byte += lane / 16 * 16 + (Operand::transposed ? 2 * row : 0);
  load_matrices(words, operand.tile + (Operand::offset(line, byte) ^ row * 16), Operand::transposed);
  if constexpr (Operand::Format::bits == 32) {
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = __float_as_uint(round_to_tf32(__uint_as_float(words[i])));
  }
}

template <class F, int Terms> DEVICE void load_fragment(unsigned* words, const Fragments<F, Terms>& operand, int, int byte) {
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = operand.words[byte / 8 + i];
}

// Adds the products of Strips strips of 16 rows with Columns columns, over DepthBytes of each.
template <auto mma, int Strips, int Columns, int DepthBytes, class Sum, class Left, class Right>
DEVICE void warp_dot(Sum* sums, const Left& left, Right right) {
#pragma unroll
  for (int byte = 0; byte < DepthBytes; byte += 32) {
    unsigned columns[Columns / 16][4];
#pragma unroll
    for (int i = 0; i < Columns / 16; ++i) load_fragment(columns[i], right, 16 * i, byte);
#pragma unroll
    for (int strip = 0; strip < Strips; ++strip) {
      unsigned rows[4];
      load_fragment(rows, left, 16 * strip, byte);
#pragma unroll
      for (int i = 0; i < Columns / 8; ++i) {
        mma(sums + strip * Columns / 2 + 4 * i, rows, columns[i / 2][i % 2], columns[i / 2][i % 2 + 2]);
      }
    }
  }
}
