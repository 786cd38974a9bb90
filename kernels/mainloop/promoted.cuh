// FP8 tensor cores truncate their running sum to 13 fraction bits, so each 128 of K is summed afresh and
// added to an fp32 total. One warpgroup adds while the other multiplies.
#pragma once

#include "../hopper/tile.cuh"
#include "unaided.cuh"

namespace pytk {

template <class Tile>
struct PromotedMainloop : UnaidedMainloop {
  static constexpr Accumulation accumulation = Accumulation::promoted;
  // Past 200 columns the total and a whole partial sum do not fit in the registers, so halves take turns.
  static constexpr int parts = Tile::cols > 200 ? 2 : 1;
  using partial_sums = Fragment<float, Tile::cols / parts>;
  static constexpr int registers = Tile::sums::size + Tile::slabs * partial_sums::size;

  template <class Release>
  PYTK_DEVICE static void step(typename Tile::sums& sums, typename Tile::operand_a a,
                               typename Tile::operand_b b, consumer_state&, const scratch_block&,
                               Release release_stage) {
    promote(sums, a, b, release_stage, [](float total, float partial, int, int) { return total + partial; });
  }

  // `join(total, partial, slab, element)` gives an element's new total.
  template <class Release, class Join>
  PYTK_DEVICE static void promote(typename Tile::sums& sums, typename Tile::operand_a a,
                                  typename Tile::operand_b b, Release release_stage, Join join) {
#pragma unroll
    for (int part = 0; part < parts; ++part) {
      partial_sums partial[Tile::slabs];
      run_wgmma(partial, Tile::slabs, [&] {
#pragma unroll
        for (int slab = 0; slab < Tile::slabs; ++slab) {
          multiply_slab<Tile::a_type, Tile::b_type>(
              partial[slab], a.skip_rows(slab * Tile::rows),
              b.skip_rows(slab * Tile::cols + part * Tile::cols / parts), false);
        }
      });
      if (part == parts - 1) release_stage();
#pragma unroll
      for (int slab = 0; slab < Tile::slabs; ++slab) {
#pragma unroll
        for (int i = 0; i < partial_sums::size; ++i) {
          const int element = part * partial_sums::size + i;
          sums.at[element] = join(sums.at[element], partial[slab].at[i], slab, element);
        }
      }
      sums.pin();
    }
  }
};

}  // namespace pytk
