// Promotion with group scales on both operands, as a block-scaled weight gradient has. Both are fp32 with
// neighbouring rows' side by side, and one helper warp has TMA fetch them to a ring beside the stages.
//
// Each element has its own product of two scales. A thread makes them while its wgmma runs, and so has
// registers for a tile of only 128 columns. Wider tiles that make them during the promotion, or in halves,
// were no faster.
#pragma once

#include "../../sm90/sync.cuh"
#include "../part.cuh"

namespace pytk {

template <class Tile>
struct GroupScaledMainloop : MainloopBase<Tile> {
  static_assert(!Tile::swapped && !Tile::gated && Tile::slabs == 1,
                "it needs one slab a stage, and a tile that is neither swapped nor gated");
  static_assert(is_fp8(Tile::x_type) && is_fp8(Tile::w_type), "only FP8 sums are scaled along K");
  using params = GroupScalesParams;
  static constexpr Accumulation accumulation = Accumulation::scaled;
  static constexpr Features supports = Feature::w_group_scales, demands = Feature::group_scales_fit_tma;
  static constexpr int helper_warps = 1, registers = 3 * Tile::sums::size;

  struct SlabScales {
    alignas(128) float x[Tile::tile_m];
    alignas(128) float w[Tile::tile_n];
  };
  struct scratch_block {
    SlabScales ring[Tile::stages];
  };
  struct producer_state {
    int stage = 0;
  };
  using consumer_state = producer_state;

  PYTK_DEVICE static void prefetch_maps(const auto& c) {
    tma::prefetch_map(c.maps.x), tma::prefetch_map(c.maps.w);
  }

  PYTK_DEVICE static void help_begin(const auto&, producer_state&, int) {}

  PYTK_DEVICE static void help_load(const auto& c, producer_state& state, Nothing&, int, int iter,
                                    kittens::semaphore& arrived) {
    SlabScales& to = c.scratch.ring[state.stage];
    const int slab = c.task.k_begin + iter, batch = c.task.batch;
    fence_before_refill();
    if (elect_one()) {
      tma::expect(arrived, sizeof to.x + sizeof to.w);
      tma::load<false>(shared_address(to.x), c.maps.x, {c.task.row, slab, batch * c.params.x_batch_step},
                       L2Policy::normal, shared_address(&arrived));
      tma::load<false>(shared_address(to.w), c.maps.w, {c.task.col, slab, batch * c.params.w_batch_step},
                       L2Policy::normal, shared_address(&arrived));
    } else if (arrivals_per_warp > 1) {
      kittens::arrive(arrived);
    }
    __syncwarp();
    skip(state);
  }

  PYTK_DEVICE static void skip(consumer_state& state) {
    state.stage = state.stage == Tile::stages - 1 ? 0 : state.stage + 1;
  }

  PYTK_DEVICE static void step(const auto& c, consumer_state& state, typename Tile::sums& sums,
                               typename Tile::operand_a a, typename Tile::operand_b b, auto release) {
    const SlabScales& scales = c.scratch.ring[state.stage];
    const int row = threadIdx.x / 32 * 16 + kittens::laneid() / 4;
    const float2* pairs = reinterpret_cast<const float2*>(scales.w) + kittens::laneid() % 4;
    const float of_row[] = {scales.x[row], scales.x[row + 8]};
    skip(state);
    typename Tile::sums partial, products;
    fence_wgmma(&partial, 1);
    multiply_slab<Tile::a_type, Tile::b_type>(partial, a, b, false);
    kittens::warpgroup::mma_commit_group();
#pragma unroll
    for (int i = 0; i < products.size; ++i) {
      const float2 pair = pairs[i / 4 * 4 + PYTK_HOOKED(take_a_neighbours_group_scale)];
      products.at[i] = __fmul_rn(of_row[i / 2 % 2], i % 2 ? pair.y : pair.x);
    }
    products.pin();
    finish_wgmma(partial);
    __syncwarp();
    release();
#pragma unroll
    for (int i = 0; i < sums.size; ++i) sums.at[i] = __fmaf_rn(partial.at[i], products.at[i], sums.at[i]);
    sums.pin();
  }
};

}  // namespace pytk
