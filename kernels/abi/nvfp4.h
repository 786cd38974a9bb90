// NVFP4 operands: e2m1 codes, two to a byte, and an e4m3 scale for each 16 along K.
#pragma once

#include "../schedule/divisor.h"
#include "gemm.h"

namespace pytk {

inline constexpr int nvfp4_block = 16;
// Four blocks make a slab: one swizzled row of 16-bit values, and one word of scales.
inline constexpr int nvfp4_slab = 64;

// Decoding leaves every value this many times too small. The epilogue puts that back.
inline constexpr float decoding_deficit = 128;

// docs/nvfp4.md describes each. In the first two, codes are plain rows.
enum class Nvfp4Layout : int32_t { linear, blocked, prepacked };

// Blocked scales come in atoms of 128 rows by one slab.
inline constexpr int atom_rows = 128, atom_bytes = 512;
// Prepacked operands come in pieces of one warp's 16 rows by one slab.
inline constexpr int piece_rows = 16, piece_code_bytes = 512, piece_scale_bytes = 64;

// The copy engine moves no less than this of a row of linear scales.
inline constexpr int linear_scale_box = 16;

// A packed x is fetched and decoded by single warps, in shares of this size.
inline constexpr int share_rows = 32, share_slabs = 2;

struct TiledScales {
  Nvfp4Layout layout;
  int batch_step;
};

struct Nvfp4GemmGlobals : GemmGlobals {
  CUtensorMap x_scale_map, w_scale_map;  // x's is set only where x is NVFP4
  TiledScales x_blocks, w_blocks;
  int k_blocks;
  int share_bytes;
};

struct ByteMatrices {
  const uint8_t* data;
  int64_t batch_stride, row_stride;
};

// Linear or blocked scales. row_stride holds within 32 rows, and these step over 32 rows, 128 rows and a
// slab.
struct ScaleBytes : ByteMatrices {
  uint64_t quarter_stride, atom_stride;
  uint32_t slab_stride;
};

// A warp takes this many rows of a GEMV's matrix, and a block at most this many warps.
inline constexpr int gemv_rows = 8, gemv_warps = 8;

// Enough for a thread to have a load of every row in flight. An SM then holds 20 warps.
inline constexpr int gemv_registers = 96;

struct GemvGlobals {
  ByteMatrices a, b;
  ScaleBytes a_scale, b_scale;
  Factors global_scale;
  Output out;
  int rows, k_blocks;
  Divisor blocks_per_batch;
};

}  // namespace pytk
