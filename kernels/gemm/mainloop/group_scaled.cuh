// Promotion with group scales on both operands, as a block-scaled weight gradient has. Both are fp32 with
// neighbouring rows' side by side, and one helper warp has TMA fetch them to a ring beside the stages.
//
// Each column has its own scale, and a thread has no registers for them all. So it reads most of them as it
// promotes, and frees the stage only afterwards.
#pragma once

#include "../../sm90/sync.cuh"
#include "promoted.cuh"

namespace pytk {

template <class Tile>
struct GroupScaledMainloop : MainloopBase<Tile> {
  static_assert(!Tile::swapped && !Tile::gated && Tile::slabs == 1,
                "it needs one slab a stage, and a tile that is neither swapped nor gated");
  using promotion = PromotedMainloop<Tile>;
  using params = GroupScalesParams;
  static constexpr Accumulation accumulation = Accumulation::scaled;
  static constexpr Features supports = Feature::w_group_scales, demands = Feature::group_scales_fit_tma;
  // Pairs of columns whose scales are read before the wgmma, so that the promotion can start at once.
  static constexpr int early = 4;
  static constexpr bool may_unroll = promotion::turns == 1;
  static constexpr int helper_warps = 1, registers = promotion::registers + 2 * early + 2;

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
    float2 first_pairs[early];
#pragma unroll
    for (int i = 0; i < early; ++i)
      first_pairs[i] = pairs[4 * i + PYTK_HOOKED(take_a_neighbours_group_scale)];
    skip(state);
    const auto join = [&](float total, float partial, int, int i) {
      float2 pair = first_pairs[i / 4 % early];
      if (i / 4 >= early) pair = pairs[i / 4 * 4];
      return __fmaf_rn(partial, __fmul_rn(of_row[i / 2 % 2], i % 2 ? pair.y : pair.x), total);
    };
    promotion::promote(sums, a, b, [] {}, join);
    __syncwarp();
    release();
  }
};

}  // namespace pytk
