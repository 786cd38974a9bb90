// For a w that its loader decodes into registers. The tensor cores keep an fp32 sum.
//
// A stage is taken in turns, and each turn's weights are decoded while those of the turn before are
// multiplied. Where there are stages to spare, that goes on across stages, and a stage is freed during the
// next one.
#pragma once

#include "../part.cuh"

namespace pytk {

template <class Tile>
struct RegisterMainloop : MainloopBase<Tile> {
  static_assert(size_of(Tile::x_type) == 2, "FP8 sums must be promoted");
  static constexpr Accumulation accumulation = Accumulation::direct;
  static constexpr bool takes_registers = true, frees_late = Tile::stages > 3;
  static constexpr int turns = std::max(2, Tile::slabs), turn_steps = Tile::slabs * slab_steps / turns;
  // A taller tile uses each decoded weight in two wgmma.
  static constexpr int wgmma_cols = Tile::cols / ceil_div(Tile::cols, max_wgmma_cols);
  static constexpr int registers = Tile::sums::size + 2 * RegisterStep::size * turn_steps;

  // `a.step(i)` gives the RegisterStep for step i of the stage.
  PYTK_DEVICE static void step(const auto&, Nothing&, typename Tile::sums& sums, const auto& a,
                               typename Tile::operand_b b, auto release) {
#pragma unroll
    for (int turn = 0; turn < turns; ++turn) {
      const int slab = turn * turn_steps / slab_steps, first = turn * turn_steps % slab_steps;
      RegisterStep weights[turn_steps];
#pragma unroll
      for (int step = 0; step < turn_steps; ++step) weights[step] = a.step(turn * turn_steps + step);
      fence_wgmma(weights, turn_steps);
#pragma unroll
      for (int step = 0; step < turn_steps; ++step) {
#pragma unroll
        for (int col = 0; col < Tile::cols; col += wgmma_cols) {
          wgmma_from_registers<Tile::x_type, wgmma_cols>::issue(
              sums.at + col / 2, weights[step].at, b.skip_rows(slab * Tile::cols + col).k_step(first + step),
              true);
        }
      }
      kittens::warpgroup::mma_commit_group();
      // wgmma reads its registers until it is done. This frees those of the turn before.
      kittens::warpgroup::mma_async_wait<1>();
      if (frees_late && turn == 0) release();
    }
    if constexpr (!frees_late) {
      finish_wgmma(sums);
      release();
    }
  }
};

}  // namespace pytk
