// Fills the ring of scales with far less work, where x's are fp32 and neighbouring rows' lie side by side.
// One warp has the copy engine fetch x's. Its lanes hold w's for 32 stages ahead, one stage each.
#pragma once

#include "../hopper/factors.cuh"
#include "../hopper/sync.cuh"
#include "../hopper/tma.cuh"
#include "scaled.cuh"

namespace pytk {

template <class Tile, int Stages>
struct ScaleCopier : ScaleRing<Tile, Stages, true> {
  static_assert(!Tile::swapped && Tile::slabs == 1);
  using ring = ScaleRing<Tile, Stages, true>;
  using ring::next, ring::w_count, ring::w_run;
  using typename ring::scratch_block, typename ring::SlabScales;
  static constexpr int helper_warps = 1;

  struct helper_state {
    int slot = 0;
    uint32_t w[w_count];
  };

  PYTK_DEVICE static void help_begin(const GemmGlobals& g, const TileWork& work, helper_state& state, int) {
    fetch_w(g, work, state, 0);
  }

  PYTK_DEVICE static void help_load(const GemmGlobals& g, const TileWork& work, helper_state& state,
                                    scratch_block& scratch, int iter, kittens::semaphore& arrived) {
    SlabScales& to = scratch.ring[state.slot][0];
    if (elect_one()) {
      const tma::Corner at{work.row & -scale_box_slack, work.k_begin + iter,
                           g.x_groups.factors.batch_stride ? work.batch : 0};
      tma::load<false>(shared_address(to.x), g.x_groups_map, at, L2Policy::normal, shared_address(&arrived));
    }
    const unsigned turn = iter % 32u;
    if (turn == 0) {
#pragma unroll
      for (uint32_t& bits : state.w) bits = __float_as_uint(factor_value(bits, g.w_groups.factors.type));
    }
    if (kittens::laneid() == turn) {
#pragma unroll
      for (int i = 0; i < w_count; ++i) to.w[i] = __uint_as_float(state.w[i]);
      tma::expect(arrived, sizeof(to.x));
    }
    __syncwarp();
    state.slot = next(state.slot);
    if (turn == 31 && iter + 1 < work.k_iters) fetch_w(g, work, state, iter + 1);
  }

 private:
  PYTK_DEVICE static void fetch_w(const GemmGlobals& g, const TileWork& work, helper_state& state, int iter) {
    const Factors& factors = g.w_groups.factors;
    const int group = min(work.k_begin + iter + kittens::laneid(), g.k_groups - 1);
    const auto fetch_as = [&](const auto* data) {
      data += work.batch * factors.batch_stride + group * g.w_groups.k_stride;
#pragma unroll
      for (int i = 0; i < w_count; ++i)
        state.w[i] = load_bits(data + min(work.col + i * w_run, g.n - 1) / scale_group * factors.row_stride);
    };
    if (!factors.data) {
#pragma unroll
      for (uint32_t& bits : state.w) bits = __float_as_uint(1);
    } else if (factors.type == DType::fp32) {
      fetch_as(static_cast<const uint32_t*>(factors.data));
    } else {
      fetch_as(static_cast<const uint16_t*>(factors.data));
    }
  }
};

}  // namespace pytk
