// Scales along K for a GatheredXLoader. One helper warp copies them, which must be fp32, straight to the
// ring.
#pragma once

#include "../../abi/moe.h"
#include "../../sm90/cp_async.cuh"
#include "scaled.cuh"

namespace pytk {

template <class Tile>
struct GatheredScaledMainloop : ScaledMainloopBase<Tile, false, false> {
  using base = ScaledMainloopBase<Tile, false, false>;
  static_assert(Tile::slabs == 1 && Tile::tile_m % 32 == 0 && base::w_count <= 32,
                "it needs one slab a stage, and whole warps of rows");
  using params = GatheredScalesParams;
  static constexpr Features supports = Feature::gathered_x, demands = Feature::gathered_x;
  static constexpr int helper_warps = 1, arrivals_per_helper = 32, rows_per_lane = Tile::tile_m / 32;

  struct producer_state {
    int stage = 0;
    uint32_t sources[rows_per_lane];
    const float* w;
  };

  PYTK_DEVICE static void help_begin(const auto& c, producer_state& state, int) {
    const int lane = kittens::laneid();
#pragma unroll
    for (int i = 0; i < rows_per_lane; ++i) {
      const int row = c.task.row + 32 * i + lane;
      state.sources[i] = row < c.task.end_row ? __ldca(c.params.source_rows + row) : 0;
    }
    const Factors& w = c.params.w.factors;
    state.w = static_cast<const float*>(w.data) + c.task.batch * w.batch_stride +
              base::row_of_run(c, min(lane, base::w_count - 1)) / scale_group * w.row_stride;
  }

  PYTK_DEVICE static void help_load(const auto& c, producer_state& state, Nothing&, int, int iter,
                                    kittens::semaphore& arrived) {
    typename base::SlabScales& to = c.scratch.ring[state.stage][0];
    const int lane = kittens::laneid(), slab = c.task.k_begin + iter;
    const KScales& x = c.params.x;
    const float* from = static_cast<const float*>(x.factors.data) + slab * x.k_stride;
#pragma unroll
    for (int i = 0; i < rows_per_lane; ++i) {
      if (c.task.row + 32 * i + lane < c.task.end_row)
        copy_word_async(to.x + 32 * i + lane,
                        from + uint64_t{state.sources[i]} * uint32_t(x.factors.row_stride));
    }
    if (lane < base::w_count) copy_word_async(to.w + lane, state.w + slab * c.params.w.k_stride);
    arrive_after_copies(arrived);
    state.stage = base::next(state.stage);
  }
};

}  // namespace pytk
