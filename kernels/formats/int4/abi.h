// INT4 weights: (code - zero point) * scale, with both for each group along K.
#pragma once

#include "../pieces/abi.h"

namespace pytk::integer4 {

// For a piece's rows: their fp32 scales, and then a byte for each zero point.
inline constexpr int zeros_at = 4 * piece_rows, group_bytes = zeros_at + piece_rows;

constexpr PieceFacts facts_for(Name name, int group, bool for_fp8) {
  const int groups = ceil_div(slab_codes, group);
  return {name, groups * group, groups * group_bytes, for_fp8};
}

inline constexpr PieceFacts g32 = facts_for({"int4_g32"}, 32, false),
                            g64 = facts_for({"int4_g64"}, 64, false),
                            g128 = facts_for({"int4_g128"}, 128, false),
                            g32_fp8 = facts_for({"int4_g32_fp8"}, 32, true),
                            g64_fp8 = facts_for({"int4_g64_fp8"}, 64, true),
                            g128_fp8 = facts_for({"int4_g128_fp8"}, 128, true);

}  // namespace pytk::integer4
