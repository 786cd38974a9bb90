// The globals and limits of the two families for few rows of x: the skinny GEMM and the GEMV.
#pragma once

#include "four_bit.h"
#include "gemm.h"

namespace pytk {

struct ByteMatrices {
  const uint8_t* data;
  int64_t batch_stride, row_stride;
};

inline constexpr Name skinny_family{"skinny"};

// How many pieces of w a block may take. The catalog has a kernel for each.
inline constexpr int skinny_pieces[] = {1, 2, 3, 4, 6};

// A block may ask for more shared memory than it uses, up to all that there is.
inline constexpr int skinny_most_bytes = 227 * 1024;

struct SkinnyOperands {
  ByteMatrices x, codes, scales;
  Factors global_scale, bias;
  Output out;
  float decoding_factor;  // of both operands
  int n, k, slabs;
};

struct SkinnyGlobals : SkinnyOperands {
  int m;
  Divisor blocks_per_batch;
};

inline constexpr Name gemv_family{"gemv"};

// A warp takes this many rows of a GEMV's matrix, and a block at most this many warps.
inline constexpr int gemv_rows = 8, gemv_warps = 8;

// The codes that share a scale of one byte.
inline constexpr int gemv_block = 16;

// Enough for a thread to have a load of every row in flight. An SM then holds 20 warps.
inline constexpr int gemv_registers = 96;

// Block scales, in plain rows or in tiles. row_stride holds within 32 rows, and the others step over 32 rows,
// 128 rows and a slab.
struct ScaleBytes : ByteMatrices {
  uint64_t stride_of_32, stride_of_128;
  uint32_t slab_stride;
};

struct GemvGlobals {
  ByteMatrices a, b;
  ScaleBytes a_scale, b_scale;
  Factors global_scale;
  Output out;
  int rows, k_blocks;
  Divisor blocks_per_batch;
};

}  // namespace pytk
