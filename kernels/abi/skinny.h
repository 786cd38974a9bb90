// The kernel for prepacked NVFP4 weights and a few rows of x.
#pragma once

#include "nvfp4.h"

namespace pytk {

// The most rows of x, and how many pieces of w a block may take.
inline constexpr int skinny_tokens = 16, skinny_pieces[] = {1, 2, 3, 4, 6};

// The most warps in a block. There are at least four, which gives each of its rows a thread.
PYTK_SHARED constexpr int skinny_warps(int pieces, int tokens) { return pieces * tokens > 16 ? 8 : 16; }

PYTK_SHARED constexpr int skinny_stages(int pieces) { return pieces > 2 ? 3 : 4; }

PYTK_SHARED constexpr int skinny_stage_bytes(int pieces, int tokens) {
  return tokens * slab_bytes + pieces * (piece_code_bytes + piece_scale_bytes);
}

PYTK_SHARED constexpr int skinny_ring_bytes(int pieces, int tokens) {
  return skinny_stages(pieces) * skinny_stage_bytes(pieces, tokens);
}

// A block may ask for more shared memory than it uses, up to all that there is.
inline constexpr int skinny_most_bytes = 227 * 1024;

struct SkinnyGlobals {
  ByteMatrices x, codes, scales;
  Factors global_scale, bias;
  Output out;
  int m, n, k, slabs;
  Divisor blocks_per_batch;
};

}  // namespace pytk
