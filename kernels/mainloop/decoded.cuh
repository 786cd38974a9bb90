// NVFP4 weights, decoded into wgmma's register operand. A slab is decoded while the one before it is
// multiplied, and the tensor cores keep an fp32 sum.
#pragma once

#include "../hopper/nvfp4_tile.cuh"
#include "../hopper/tile.cuh"
#include "unaided.cuh"

namespace pytk {

template <class Tile>
struct DecodedMainloop : UnaidedMainloop {
  static_assert(Tile::swapped && size_of(Tile::x_type) == 2,
                "w must be the register operand, of a 16-bit type");
  static constexpr Accumulation accumulation = Accumulation::direct;
  static constexpr DType type = Tile::x_type;
  static constexpr int steps = nvfp4_slab / nvfp4_block;
  static constexpr int registers = Tile::sums::size + std::min(Tile::slabs, 2) * 4 * steps;

  template <class Codes, class Release>
  PYTK_DEVICE static void step(typename Tile::sums& sums, const Codes& a, typename Tile::operand_b b,
                               consumer_state&, const scratch_block&, Release release_stage) {
    SlabCodes codes[Tile::slabs];
    a.read(codes);
    sums.pin();
#pragma unroll
    for (int slab = 0; slab < Tile::slabs; ++slab) {
      // wgmma reads its registers until it is done. This frees those of the slab before last.
      if (slab >= 2) kittens::warpgroup::mma_async_wait<1>();
      Fragment<uint32_t, 8> weights[steps];
      decode(weights, codes[slab], a);
      fence_wgmma(weights, steps);
#pragma unroll
      for (int step = 0; step < steps; ++step) {
        wgmma_from_registers<type, Tile::cols>::issue(sums.at, weights[step].at,
                                                      b.skip_rows(slab * Tile::cols).k_step(step));
      }
      kittens::warpgroup::mma_commit_group();
    }
    kittens::warpgroup::mma_async_wait();
    sums.pin();
    release_stage();
  }

 private:
  // A quad needs the same eight scales, so each lane widens two and they are passed round.
  template <class Codes>
  PYTK_DEVICE static void decode(Fragment<uint32_t, 8> (&weights)[steps], const SlabCodes& codes,
                                 const Codes& a) {
    const uint32_t widened = widen_scales<type>(codes.scales);
    const uint32_t words[] = {codes.words.x, codes.words.y, codes.words.z, codes.words.w};
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      const uint32_t scales = __shfl_sync(~0u, widened, a.scale_lane(step), 4);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = i % 2;
        weights[step].at[i] =
            Decoded<type>(words[step / 2 * 2 + row]).scaled(step % 2 * 2 + i / 2, scales, row);
      }
    }
  }
};

}  // namespace pytk
