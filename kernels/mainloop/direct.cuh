// The tensor cores keep the running sum. That is exact for int8 and fp32-accurate for 16-bit inputs.
// For FP8 they keep only 13 fraction bits, so this is `fast_accum`.
#pragma once

#include "../hopper/tile.cuh"
#include "unaided.cuh"

namespace pytk {

template <class Tile>
struct DirectMainloop : UnaidedMainloop {
  static constexpr Accumulation accumulation = Accumulation::direct;
  static constexpr int registers = Tile::sums::size;

  template <class Release>
  PYTK_DEVICE static void step(typename Tile::sums& sums, typename Tile::operand_a a,
                               typename Tile::operand_b b, consumer_state&, const scratch_block&,
                               Release release_stage) {
    run_wgmma(&sums, 1, [&] {
#pragma unroll
      for (int slab = 0; slab < Tile::slabs; ++slab) {
        multiply_slab<Tile::a_type, Tile::b_type>(sums, a.skip_rows(slab * Tile::rows),
                                                  b.skip_rows(slab * Tile::cols), true);
      }
    });
    release_stage();
  }
};

}  // namespace pytk
