// A stage's share of an NVFP4 operand: how the copy engine fills it, and where threads find things in it.
#pragma once

#include "e2m1.cuh"
#include "tma.cuh"

namespace pytk {

template <int Rows, int Slabs>
struct Nvfp4Tile {
  static constexpr int pitch = Slabs * nvfp4_slab / 2;
  static constexpr int slabs_in_box = linear_scale_box / 4;
  static_assert(atom_rows % Rows == 0, "a tile must lie in one row of blocked atoms");
  static_assert(slabs_in_box % Slabs == 0, "a stage must lie in one box of linear scales");

  uint8_t codes[Rows * pitch];
  uint8_t scales[slabs_in_box * atom_bytes];

  // Where a tile begins in its matrix, and where that matrix's K ends.
  struct Origin {
    Nvfp4Layout layout;
    int row, slab, k_blocks;
  };

  // One thread calls it.
  PYTK_DEVICE void load(const CUtensorMap& code_map, const CUtensorMap& scale_map, Origin at, int code_batch,
                        int scale_batch, L2Policy policy, uint32_t arrived) {
    tma::Corner of_scales{at.slab / slabs_in_box * linear_scale_box, at.row, scale_batch};
    if (at.layout == Nvfp4Layout::prepacked) {
      // Both maps count words.
#pragma unroll
      for (int slab = 0; slab < Slabs; ++slab) {
        tma::load<false>(shared_address(codes) + slab * sizeof codes / Slabs, code_map,
                         {(at.slab + slab) * (piece_code_bytes / 4), at.row / piece_rows, code_batch}, policy,
                         arrived);
      }
      of_scales = {at.slab * (piece_scale_bytes / 4), at.row / piece_rows, scale_batch};
    } else {
      tma::load<false>(shared_address(codes), code_map, {at.slab * (nvfp4_slab / 2), at.row, code_batch},
                       policy, arrived);
      if (at.layout == Nvfp4Layout::blocked)
        of_scales = {0, at.row / atom_rows * ceil_div(at.k_blocks, 4) + at.slab, scale_batch};
    }
    // Later stages or other tiles read the rest of these lines.
    tma::load<false>(shared_address(scales), scale_map, of_scales, L2Policy::normal, arrived);
  }

  // The next three serve the layouts whose codes are plain rows.

  // 32 codes of a row, in the copy engine's swizzle.
  PYTK_DEVICE const uint4& chunk(int row, int index) const {
    const uint32_t swizzle = row * pitch / 128 % (pitch / 16);
    return *reinterpret_cast<const uint4*>(codes + row * pitch + (index ^ swizzle) * 16);
  }

  // A slab's four scales. Those of row + 8 lie 128 bytes on.
  PYTK_DEVICE const uint8_t* scales_of(Origin at, int row, int slab) const {
    const unsigned in_atom = unsigned(at.row) % atom_rows + row;
    return scales + (at.layout == Nvfp4Layout::blocked
                         ? slab * atom_bytes + in_atom % 32 * 16 + in_atom / 32 * 4
                         : row * linear_scale_box +
                               ((Slabs == slabs_in_box ? 0 : unsigned(at.slab) % slabs_in_box) + slab) * 4);
  }

  // Past the end of K, blocked scales hold padding or other rows' values, which may be NaN.
  PYTK_DEVICE static bool inside_k(Origin at, int block) { return 4 * at.slab + block < at.k_blocks; }
};

// What a lane of a consumer warp needs of one slab, for its rows r and r + 8.
struct SlabCodes {
  uint4 words;      // r and r + 8 for the first 32 of K, then for the second
  uint32_t scales;  // r's and r + 8's, of the block whose number is this lane's in its quad
};

// A warp's 16 rows of a tile, as wgmma's operand a.
//
// wgmma deals K out to a quad two values at a time, while a word of a plain row holds eight neighbours. If
// operand b is in natural order, a lane must gather its pairs, which prepacking does ahead of time. If
// `Permutable`, b is laid out to suit, and a lane simply takes a word.
template <int Rows, int Slabs, bool Permutable>
struct Nvfp4Operand {
  using tile_type = Nvfp4Tile<Rows, Slabs>;
  const tile_type& tile;
  typename tile_type::Origin origin;
  int warp;

  PYTK_DEVICE void read(SlabCodes (&slabs)[Slabs]) const {
    const int lane = kittens::laneid();
    if (origin.layout == Nvfp4Layout::prepacked) {
#pragma unroll
      for (int slab = 0; slab < Slabs; ++slab) {
        slabs[slab] = {
            reinterpret_cast<const uint4*>(tile.codes)[(slab * Rows / piece_rows + warp) * 32 + lane],
            reinterpret_cast<const uint16_t*>(tile.scales)[(warp * Slabs + slab) * 32 + lane]};
      }
    } else {
#pragma unroll
      for (int slab = 0; slab < Slabs; ++slab) {
        const uint8_t* scales = tile.scales_of(origin, 16 * warp + lane / 4, slab) + lane % 4;
        const uint32_t both = __byte_perm(scales[0], scales[128], 0x40);
        slabs[slab] = {plain_words(slab), tile.inside_k(origin, 4 * slab + lane % 4) ? both : 0};
      }
    }
  }

  // The lane that holds the scales of this lane's codes in a slab's step of 16.
  PYTK_DEVICE int scale_lane(int step) const {
    const bool takes_words = Permutable && origin.layout != Nvfp4Layout::prepacked;
    return takes_words ? step / 2 * 2 + kittens::laneid() % 4 / 2 : step;
  }

 private:
  PYTK_DEVICE uint4 plain_words(int slab) const {
    const int lane = kittens::laneid();
    if constexpr (Permutable) {
      uint4 words;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                   : "r"(shared_address(&tile.chunk(16 * warp + lane % 16, 2 * slab + lane / 16)))
                   : "memory");
      return words;
    } else {
      const auto word = [&](int i) {
        return gather_pairs(tile.chunk(16 * warp + lane / 4 + i % 2 * 8, 2 * slab + i / 2), lane % 4);
      };
      return {word(0), word(1), word(2), word(3)};
    }
  }
};

}  // namespace pytk
