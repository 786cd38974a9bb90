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
  // A lone warpgroup has no other to fill the gap between its stages. Small tiles wait on their loads anyway.
  static constexpr bool frees_late = Tile::warps == 4 && !is_small_tile(Tile::tile_m, Tile::tile_n);

  template <class Release>
  PYTK_DEVICE static void step(typename Tile::sums& sums, typename Tile::operand_a a,
                               typename Tile::operand_b b, consumer_state&, const scratch_block&,
                               Release release_stage) {
    const auto issue = [&] {
#pragma unroll
      for (int slab = 0; slab < Tile::slabs; ++slab) {
        multiply_slab<Tile::a_type, Tile::b_type>(sums, a.skip_rows(slab * Tile::rows),
                                                  b.skip_rows(slab * Tile::cols), true);
      }
    };
    if constexpr (frees_late) {
      fence_wgmma(&sums, 0);
      issue();
      kittens::warpgroup::mma_commit_group();
      kittens::warpgroup::mma_async_wait<1>();
    } else {
      run_wgmma(&sums, 1, issue);
    }
    release_stage();
  }
};

}  // namespace pytk
