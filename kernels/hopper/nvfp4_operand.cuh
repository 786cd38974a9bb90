// A warp's 16 rows of an NVFP4 tile, as wgmma's operand a. Lane l has rows l / 4 and l / 4 + 8.
//
// wgmma deals K out to a quad two values at a time, while a word of a plain row holds eight neighbours. So
// either the lanes gather their pairs, or operand b is laid out to suit the words.
#pragma once

#include "mma.cuh"
#include "nvfp4_tile.cuh"

namespace pytk {

using WeightStep = Fragment<uint32_t, 8>;

// One of a slab's four steps. `slab` holds both rows for the first 32 of K, then for the second. A quad needs
// the same eight scales, so lane t widens both rows' of block t and they are passed round.
template <DType Type>
PYTK_DEVICE WeightStep gathered_step(const uint4& slab, uint32_t two_scales, int step) {
  const uint32_t words[] = {slab.x, slab.y, slab.z, slab.w};
  const uint32_t scales = __shfl_sync(~0u, widen_scales<Type>(two_scales), step, 4);
  WeightStep weights;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    weights.at[i] = Decoded<Type>(words[(step & 2) + i % 2]).scaled(step % 2 * 2 + i / 2, scales, i % 2);
  return weights;
}

// For an operand b in natural order. Prepacking does the gathering ahead of time.
template <DType Type, int Rows, int Slabs>
class GatheredOperand {
 public:
  using tile_type = Nvfp4Tile<Rows, Slabs>;

  // It holds for a whole task.
  PYTK_DEVICE static uint32_t scale_offset(typename tile_type::Origin at, int warp) {
    const int lane = kittens::laneid();
    return tile_type::scale_offset(at, 16 * warp + lane / 4, lane % 4);
  }

  PYTK_DEVICE GatheredOperand(const tile_type& tile, typename tile_type::Origin at, int warp,
                              uint32_t scale_offset) {
    const int lane = kittens::laneid();
    if (at.layout == Nvfp4Layout::prepacked) {
#pragma unroll
      for (int slab = 0; slab < Slabs; ++slab) {
        words_[slab] =
            reinterpret_cast<const uint4*>(tile.codes)[(slab * Rows / piece_rows + warp) * 32 + lane];
        scales_[slab] = reinterpret_cast<const uint16_t*>(tile.scales)[(warp * Slabs + slab) * 32 + lane];
      }
    } else {
#pragma unroll
      for (int slab = 0; slab < Slabs; ++slab) {
        const auto word = [&](int i) {
          return gather_pairs(tile.chunk(16 * warp + lane / 4 + i % 2 * 8, 2 * slab + i / 2), lane % 4);
        };
        const uint8_t* scales = tile.slab_scales(at, slab) + scale_offset;
        const uint32_t both = __byte_perm(scales[0], scales[128], 0x40);
        words_[slab] = {word(0), word(1), word(2), word(3)};
        scales_[slab] = tile.blocks_left(at, 4 * slab + lane % 4) > 0 ? both : 0;
      }
    }
  }

  PYTK_DEVICE WeightStep step(int index) const {
    return gathered_step<Type>(words_[index / 4], scales_[index / 4], index % 4);
  }

 private:
  uint4 words_[Slabs];
  uint32_t scales_[Slabs];
};

// For plain rows and an operand b that is permuted within each 128 of K: lane t of a quad takes chunk t, and
// step s takes half of its word s / 2. A lane then needs only its own scales.
template <DType Type, int Rows, int Slabs>
class ChunkOperand {
 public:
  using tile_type = Nvfp4Tile<Rows, Slabs>;

  PYTK_DEVICE static uint32_t scale_offset(typename tile_type::Origin at, int warp) {
    const int lane = kittens::laneid();
    return tile_type::scale_offset(at, 16 * warp + lane / 4, lane % 4 * 2);
  }

  PYTK_DEVICE ChunkOperand(const tile_type& tile, typename tile_type::Origin at, int warp,
                           uint32_t scale_offset) {
    const int lane = kittens::laneid();
#pragma unroll
    for (int run = 0; run < Slabs / 2; ++run) {
      const uint8_t* scales = tile.slab_scales(at, 2 * run) + scale_offset;
      const uint32_t mask = tile.scale_mask(at, 8 * run + lane % 4 * 2);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        words_[run][row] = tile.chunk(16 * warp + lane / 4 + 8 * row, 4 * run + lane % 4);
        scales_[run][row] = *reinterpret_cast<const uint16_t*>(scales + 128 * row) & mask;
      }
    }
  }

  PYTK_DEVICE WeightStep step(int index) const {
    WeightStep weights;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4& chunk = words_[index / 8][i % 2];
      const uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
      weights.at[i] =
          Decoded<Type>(words[index % 8 / 2])
              .scaled(index % 2 * 2 + i / 2, widen_scales<Type>(scales_[index / 8][i % 2]), index % 8 / 4);
    }
    return weights;
  }

 private:
  uint4 words_[Slabs / 2][2];
  uint32_t scales_[Slabs / 2][2];
};

}  // namespace pytk
