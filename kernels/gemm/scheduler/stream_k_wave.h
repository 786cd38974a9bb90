// How stream-K deals out a last wave that has fewer patches than there are clusters. Host code runs it too,
// so CI can test it.
//
// Each patch's K is cut into a few long ranges, a cluster to each. The clusters left over are spares: they
// take a short last range of several patches in turn. Here 8 clusters share 3 patches:
//
//     patch 0   | 5         | 2         | 0 |
//     patch 1   | 6         | 3         | 1 |
//     patch 2   | 7         | 4         | 0 |
//
// Clusters that work side by side are thus at the same K, and share their inputs in L2. With one even cut
// through all the patches, each would be at a K of its own and read its inputs from device memory.
//
// The first range's cluster owns the patch and waits for the others' partial sums. Those have lower numbers,
// so they started no later than it did, and they wait for nothing.
#pragma once

#include "../../abi/gemm.h"

namespace pytk {

// A cluster's task in that wave. Range 0 is the owner's.
struct StreamKShare {
  int patch, range;
  int k_begin, k_iters;  // in stages; k_iters is 0 when no work is left
};

struct StreamKWave {
  static constexpr int never = 0x7fffffff;

  int round = never;  // the whole waves before it
  Divisor patches;
  int long_ranges, spares;
  int owner_iters, long_iters, spare_iters;

  PYTK_SHARED bool exists() const { return round != never; }
  // Those that each owner waits for.
  PYTK_SHARED int partials() const { return exists() ? long_ranges - 1 + (spares > 0) : 0; }
  PYTK_SHARED int clusters() const { return spares + long_ranges * patches.value; }

  // `turn` counts the cluster's tasks in this wave.
  PYTK_SHARED StreamKShare share(int cluster, int turn) const {
    int patch = cluster - spares, range = long_ranges, k_iters = spare_iters;
    if (patch < 0) {
      patch = turn * spares + cluster;
      if (patch >= patches.value) return {};
    } else {
      range -= 1 + patches.split(patch);
      if (turn > 0 || range < 0) return {};
      k_iters = range ? long_iters : owner_iters;
    }
    return {patch, range, range ? owner_iters + (range - 1) * long_iters : 0, k_iters};
  }
};

// One warp's partial sums in the workspace are a line that holds their flag, and then its 16 rows.
inline constexpr int partial_flag_bytes = 128;
PYTK_SHARED constexpr int partial_bytes(int accumulator_cols) {
  return partial_flag_bytes + 16 * accumulator_cols * 4;
}

// An owner's lanes watch one flag each.
inline constexpr int most_partials = 32;

}  // namespace pytk
