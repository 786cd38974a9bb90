// The globals of the kernels that multiply strips of w by vectors in shared memory.
#pragma once

#include "fused.h"
#include "gemm_params.h"
#include "small_m.h"

namespace pytk {

inline constexpr Name strips_family{"strips"};

// A strip is the rows of w that a warp multiplies at once. A warp takes its K in turns, each as long as its
// registers hold.
inline constexpr int strip_rows = 16;
PYTK_SHARED constexpr int strip_turn_k(bool is_decoded, DType type) {
  return is_decoded ? 256 : 256 / size_of(type);
}
// The most that a block has. The bytes are those of its vectors.
inline constexpr int most_strip_warps = 32, most_vector_bytes = 96 * 1024;

struct StripGlobals {
  StridedMatrices from;  // its rows are the vectors
  Quantizing quantizing;
  Output to;
  ByteMatrices codes, coded_scales;
  KScales block_scales;
  Factors row_scales, bias;
  int n, k, turns;
  Divisor warps_per_strip;  // they take turns in turn
  Divisor vector_packets;   // in one padded vector
};

// A block of the GEMM for a few rows takes this many of x: one for each lane of a quad.
inline constexpr int strip_vectors = 4;

struct FewRowsGlobals : StripGlobals {
  int m;
  // Of an x that is quantised already.
  Factors x_scale;
  KScales x_group_scales;
};

}  // namespace pytk
