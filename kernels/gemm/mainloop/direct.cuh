// The tensor cores keep the running sum. That is exact for int8 and fp32-accurate for 16-bit inputs.
// For FP8 they keep only 13 fraction bits, so this is `fast_accum`.
#pragma once

#include "../part.cuh"

namespace pytk {

template <class Tile>
struct DirectMainloop : MainloopBase<Tile> {
  static_assert(Tile::cols <= max_wgmma_cols || Tile::swapped, "one wgmma has at most 256 columns");
  static constexpr Accumulation accumulation = Accumulation::direct;
  static constexpr int registers = Tile::sums::size;
  // A lone warpgroup has no other to fill the gap between its stages. Small tiles wait on their loads anyway.
  static constexpr bool frees_late = Tile::warps == 4 && !is_small_tile(Tile::tile_m, Tile::tile_n);
  static constexpr bool overwrites_sums = true;

  struct consumer_state {
    bool has_sums;  // until it has, wgmma ignores what the registers hold
  };

  PYTK_DEVICE static void begin(const auto&, consumer_state& state) { state.has_sums = false; }

  PYTK_DEVICE static void step(const auto&, consumer_state& state, typename Tile::sums& sums,
                               typename Tile::operand_a a, typename Tile::operand_b b, auto release) {
    const auto issue = [&] {
#pragma unroll
      for (int slab = 0; slab < Tile::slabs; ++slab) {
        multiply_slab<Tile::a_type, Tile::b_type>(sums, a.skip_rows(slab * Tile::rows),
                                                  b.skip_rows(slab * Tile::cols), state.has_sums || slab > 0);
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
    state.has_sums = true;
    release();
  }
};

}  // namespace pytk
