// For a w that is decoded into a type which cannot hold its scales. The steps that share a factor are summed
// afresh, and added to an fp32 total times that factor. For FP8 that is the promotion too.
#pragma once

#include "../part.cuh"

namespace pytk {

template <class Tile>
struct PromotedRegisterMainloop : MainloopBase<Tile> {
  static constexpr Accumulation accumulation = Accumulation::promoted;
  static constexpr bool takes_registers = true;
  // Where the total, a whole partial sum and the weights do not fit in the registers, halves take turns.
  static constexpr int turns = Tile::cols > (Tile::warps > 8 ? 96 : 176) ? 2 : 1,
                       turn_cols = Tile::cols / turns;
  using partial_sums = Fragment<float, turn_cols>;
  static constexpr int registers =
      Tile::sums::size + partial_sums::size + 2 * RegisterStep::size * slab_steps;

  // For step i of the stage, `a` gives `unscaled_step(i)` and its two rows' `factors(i)`. Those hold for
  // `factor_steps`.
  template <class Operand>
  PYTK_DEVICE static void step(const auto&, Nothing&, typename Tile::sums& sums, const Operand& a,
                               typename Tile::operand_b b, auto release) {
    constexpr int span = Operand::factor_steps, steps = Tile::slabs * slab_steps;
#pragma unroll
    for (int first = 0; first < steps; first += span) {
      RegisterStep weights[span];
#pragma unroll
      for (int turn = 0; turn < turns; ++turn) {
        const auto x = b.skip_rows(first / slab_steps * Tile::cols + turn * turn_cols);
        partial_sums partial;
        partial.pin();
#pragma unroll
        for (int step = 0; step < span; ++step) {
          // Each step is decoded while the one before is multiplied.
          if (turn == 0) weights[step] = a.unscaled_step(first + step);
          if (turn == 0 || step == 0) fence_wgmma(weights + step, 1);
          wgmma_from_registers<Tile::x_type, turn_cols>::issue(partial.at, weights[step].at,
                                                               x.k_step(first % slab_steps + step), step > 0);
        }
        kittens::warpgroup::mma_commit_group();
        const float2 factors = a.factors(first);
        finish_wgmma(partial);
        if (first + span == steps && turn == turns - 1) release();
#pragma unroll
        for (int i = 0; i < partial_sums::size; ++i) {
          float& total = sums.at[turn * partial_sums::size + i];
          total = __fmaf_rn(partial.at[i], i / 2 % 2 ? factors.y : factors.x, total);
        }
        sums.pin();
      }
    }
  }
};

}  // namespace pytk
