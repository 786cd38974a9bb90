// Scales along K with far less work, where x's are fp32 and neighbouring rows' lie side by side. One helper
// warp has TMA fetch x's. Its lanes hold w's for 32 stages ahead, one stage each.
#pragma once

#include "../../sm90/factors.cuh"
#include "../../sm90/sync.cuh"
#include "scaled.cuh"

namespace pytk {

template <class Tile>
struct TmaScaledMainloop : ScaledMainloopBase<Tile, true, false> {
  static_assert(!Tile::swapped && Tile::slabs == 1,
                "it needs one slab a stage, and a tile that is not swapped");
  using base = ScaledMainloopBase<Tile, true, false>;
  using base::w_count;
  using params = TmaKScalesParams;
  static constexpr Features demands = Feature::x_scales_fit_tma;
  static constexpr int helper_warps = 1;

  struct producer_state {
    int stage = 0;
    uint32_t w[w_count];
  };

  PYTK_DEVICE static void prefetch_maps(const auto& c) { tma::prefetch_map(c.maps.x); }

  PYTK_DEVICE static void help_begin(const auto& c, producer_state& state, int) { fetch_w(c, state, 0); }

  PYTK_DEVICE static void help_load(const auto& c, producer_state& state, Nothing&, int, int iter,
                                    kittens::semaphore& arrived) {
    typename base::SlabScales& to = c.scratch.ring[state.stage][0];
    fence_before_refill();
    if (elect_one()) {
      const tma::Corner at{int(base::first_scale(c, iter)) & -scale_box_slack};
      tma::load<false>(shared_address(to.x), c.maps.x, at, L2Policy::normal, shared_address(&arrived));
    }
    const unsigned turn = iter % 32u;
    if (turn == 0) {
#pragma unroll
      for (uint32_t& bits : state.w) bits = __float_as_uint(factor_value(bits, c.params.w.factors.type));
    }
    // The lane that writes w's scales makes the warp's arrival.
    if (kittens::laneid() == turn) {
#pragma unroll
      for (int i = 0; i < w_count; ++i) to.w[i] = __uint_as_float(state.w[i]);
      tma::expect(arrived, sizeof(to.x));
    } else if (arrivals_per_warp > 1) {
      kittens::arrive(arrived);
    }
    __syncwarp();
    state.stage = base::next(state.stage);
    if (turn == 31 + PYTK_HOOKED(keep_old_w_scales) && iter + 1 < c.task.k_iters) fetch_w(c, state, iter + 1);
  }

 private:
  PYTK_DEVICE static void fetch_w(const auto& c, producer_state& state, int iter) {
    const Factors& factors = c.params.w.factors;
    const int slab = min(c.task.k_begin + iter + kittens::laneid(), c.params.slabs - 1);
    const auto fetch_as = [&](const auto* data) {
      data += c.task.batch * factors.batch_stride + slab * c.params.w.k_stride;
#pragma unroll
      for (int i = 0; i < w_count; ++i)
        state.w[i] = load_bits(data + base::row_of_run(c, i) / scale_group * factors.row_stride);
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
