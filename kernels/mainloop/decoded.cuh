// NVFP4 weights, decoded into wgmma's register operand. The tensor cores keep an fp32 sum.
//
// A stage is taken in parts, and each is decoded while the one before it is multiplied. Where there are
// stages to spare, that goes on across stages, and a stage is freed during the next one.
#pragma once

#include "../hopper/nvfp4_tile.cuh"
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
  static constexpr int registers = Tile::sums::size + 2 * 4 * part_steps;

  template <class Codes, class Release>
  PYTK_DEVICE static void step(typename Tile::sums& sums, const Codes& a, typename Tile::operand_b b,
                               consumer_state&, const scratch_block&, Release release_stage) {
    SlabCodes codes[Tile::slabs];
    a.read(codes);
#pragma unroll
    for (int part = 0; part < parts; ++part) {
      const int slab = part * part_steps / slab_steps, first = part * part_steps % slab_steps;
      Fragment<uint32_t, 8> weights[part_steps];
      decode(weights, codes[slab], first, a);
      fence_wgmma(weights, part_steps);
#pragma unroll
      for (int step = 0; step < part_steps; ++step) {
        wgmma_from_registers<type, Tile::cols>::issue(sums.at, weights[step].at,
                                                      b.skip_rows(slab * Tile::cols).k_step(first + step));
      }
      kittens::warpgroup::mma_commit_group();
      // wgmma reads its registers until it is done. This frees those of the part before.
      kittens::warpgroup::mma_async_wait<1>();
      if (frees_late && part == 0) release_stage();
    }
    if constexpr (!frees_late) {
      drain(sums);
      release_stage();
    }
  }

  PYTK_DEVICE static void drain(typename Tile::sums& sums) {
    kittens::warpgroup::mma_async_wait();
    sums.pin();
  }

 private:
  // A quad needs the same eight scales, so each lane widens two and they are passed round.
  template <class Codes>
  PYTK_DEVICE static void decode(Fragment<uint32_t, 8> (&weights)[part_steps], const SlabCodes& codes,
                                 int first, const Codes& a) {
    const uint32_t widened = widen_scales<type>(codes.scales);
    const uint32_t words[] = {codes.words.x, codes.words.y, codes.words.z, codes.words.w};
#pragma unroll
    for (int step = first; step < first + part_steps; ++step) {
      const uint32_t scales = __shfl_sync(~0u, widened, a.scale_lane(step), 4);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = i % 2;
        weights[step - first].at[i] =
            Decoded<type>(words[step / 2 * 2 + row]).scaled(step % 2 * 2 + i / 2, scales, row);
      }
    }
  }
};

}  // namespace pytk
