// The kernel for prepacked NVFP4 weights and a few rows of x.
#pragma once

#include "nvfp4.h"

namespace pytk {

// The most rows of x, and the most warps in a block. The number of warps is even.
inline constexpr int skinny_tokens = 16, skinny_warps = 16;

PYTK_SHARED constexpr int skinny_stages(int pieces) { return pieces > 2 ? 3 : 4; }

PYTK_SHARED constexpr int skinny_stage_bytes(int pieces, int tokens) {
  return tokens * slab_bytes + pieces * (piece_code_bytes + piece_scale_bytes);
}

PYTK_SHARED constexpr int skinny_ring_bytes(int pieces, int tokens) {
  return skinny_stages(pieces) * skinny_stage_bytes(pieces, tokens);
}

struct SkinnyGlobals {
  ByteMatrices x, codes, scales;
  Factors global_scale, bias;
  Output out;
  int m, n, k, slabs;
  Divisor blocks_per_batch;
};

}  // namespace pytk
