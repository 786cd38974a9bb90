// INT4 weights: (code - zero point) * scale, with both for each group along K.
#pragma once

#include "../pieces/abi.h"

namespace pytk::integer4 {

// A record holds its groups' fp32 scales, and then a byte for each zero point. A lane's lie together in both.
inline constexpr int group_bytes = 5 * piece_rows;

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
