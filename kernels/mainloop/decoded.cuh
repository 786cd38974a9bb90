// NVFP4 weights, decoded into wgmma's register operand. The tensor cores keep an fp32 sum.
//
// A stage is taken in parts, and each is decoded while the one before it is multiplied. Where there are
// stages to spare, that goes on across stages, and a stage is freed during the next one.
#pragma once

#include "../hopper/nvfp4_operand.cuh"
#include "../hopper/tile.cuh"
#include "unaided.cuh"

namespace pytk {

template <class Tile, int Stages>
struct DecodedMainloop : UnaidedMainloop {
  static_assert(Tile::swapped && size_of(Tile::x_type) == 2,
                "w must be the register operand, of a 16-bit type");
  static constexpr Accumulation accumulation = Accumulation::direct;
  static constexpr DType type = Tile::x_type;
  static constexpr bool frees_late = Stages > 3;
  static constexpr int slab_steps = nvfp4_slab / nvfp4_block;
  static constexpr int parts = std::max(2, Tile::slabs), part_steps = Tile::slabs * slab_steps / parts;
  static constexpr int piece_cols = Tile::cols / ceil_div(Tile::cols, max_piece);
  static constexpr int registers = Tile::sums::size + 2 * 4 * part_steps;

  template <class Codes, class Release>
  PYTK_DEVICE static void step(typename Tile::sums& sums, const Codes& a, typename Tile::operand_b b,
                               consumer_state&, const scratch_block&, Release release_stage) {
#pragma unroll
    for (int part = 0; part < parts; ++part) {
      const int slab = part * part_steps / slab_steps, first = part * part_steps % slab_steps;
      WeightStep weights[part_steps];
#pragma unroll
      for (int step = 0; step < part_steps; ++step) weights[step] = a.step(part * part_steps + step);
      fence_wgmma(weights, part_steps);
#pragma unroll
      for (int step = 0; step < part_steps; ++step) {
#pragma unroll
        for (int col = 0; col < Tile::cols; col += piece_cols) {
          wgmma_from_registers<type, piece_cols>::issue(
              sums.at + col / 2, weights[step].at, b.skip_rows(slab * Tile::cols + col).k_step(first + step));
        }
      }
      kittens::warpgroup::mma_commit_group();
      // wgmma reads its registers until it is done. This frees those of the part before.
      kittens::warpgroup::mma_async_wait<1>();
      if (frees_late && part == 0) release_stage();
    }
    if constexpr (!frees_late) {
      finish_wgmma(sums);
      release_stage();
    }
  }
};

}  // namespace pytk
