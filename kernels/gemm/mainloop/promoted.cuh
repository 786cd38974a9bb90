// FP8 tensor cores truncate their running sum to 13 fraction bits, so each 128 of K is summed afresh and
// added to an fp32 total. One warpgroup adds while the other multiplies.
#pragma once

#include "../part.cuh"

namespace pytk {

template <class Tile>
struct PromotedMainloop : MainloopBase<Tile> {
  static_assert(is_fp8(Tile::x_type) && is_fp8(Tile::w_type), "only FP8 sums are promoted or scaled along K");
  static constexpr Accumulation accumulation = Accumulation::promoted;
  // Past 200 columns the total and a whole partial sum do not fit in the registers, so halves take turns.
  static constexpr int turns = Tile::cols > 200 ? 2 : 1;
  using partial_sums = Fragment<float, Tile::cols / turns>;
  static constexpr int registers = Tile::sums::size + Tile::slabs * partial_sums::size;

  PYTK_DEVICE static void step(const auto&, Nothing&, typename Tile::sums& sums, typename Tile::operand_a a,
                               typename Tile::operand_b b, auto release) {
    promote(sums, a, b, release, [](float total, float partial, int, int) { return total + partial; });
  }

  // `join(total, partial, slab, element)` gives an element's new total.
  PYTK_DEVICE static void promote(typename Tile::sums& sums, typename Tile::operand_a a,
                                  typename Tile::operand_b b, auto release, auto join) {
#pragma unroll
    for (int turn = 0; turn < turns; ++turn) {
      partial_sums partial[Tile::slabs];
      run_wgmma(partial, Tile::slabs, [&] {
#pragma unroll
        for (int slab = 0; slab < Tile::slabs; ++slab) {
          multiply_slab<Tile::a_type, Tile::b_type>(
              partial[slab], a.skip_rows(slab * Tile::rows),
              b.skip_rows(slab * Tile::cols + turn * Tile::cols / turns), false);
        }
      });
      if (turn == turns - 1) release();
#pragma unroll
      for (int slab = 0; slab < Tile::slabs; ++slab) {
#pragma unroll
        for (int i = 0; i < partial_sums::size; ++i) {
          const int element = turn * partial_sums::size + i;
          sums.at[element] = join(sums.at[element], partial[slab].at[i], slab, element);
        }
      }
      sums.pin();
    }
  }
};

}  // namespace pytk
