// MXFP4 weights: e2m1 codes, times 2^(byte - 127) for each block along K.
#pragma once

#include "../pieces/abi.h"

namespace pytk::mxfp4 {

inline constexpr int block_codes = 32;

// A record holds the bytes of each row side by side. For FP8 it covers the K whose sums share a factor.
inline constexpr PieceFacts wide{{"mxfp4"}, slab_codes, slab_codes / block_codes * piece_rows, false},
    fp8{{"mxfp4_fp8"}, 2 * wide.record_codes, 2 * wide.record_bytes, true};

}  // namespace pytk::mxfp4
