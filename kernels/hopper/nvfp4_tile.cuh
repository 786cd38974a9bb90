// A stage's share of an NVFP4 operand: how the copy engine fills it, and where threads find things in it.
#pragma once

#include "e2m1.cuh"
#include "tma.cuh"

namespace pytk {

// With blocked scales it must lie in one row of atoms, which the planner sees to.
template <int Rows, int Slabs>
struct Nvfp4Tile {
  static constexpr int pitch = Slabs * nvfp4_slab / 2;
  static constexpr int slabs_in_box = linear_scale_box / 4;
  static_assert(slabs_in_box % Slabs == 0, "a stage must lie in one box of linear scales");

  uint8_t codes[Rows * pitch];
  uint8_t scales[std::max(slabs_in_box * atom_bytes, Rows* linear_scale_box)];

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

  // The rest serves the layouts whose codes are plain rows.

  // 32 codes of a row, in the copy engine's swizzle.
  PYTK_DEVICE const uint4& chunk(int row, int index) const {
    const uint32_t swizzle = row * pitch / 128 % (pitch / 16);
    return *reinterpret_cast<const uint4*>(codes + row * pitch + (index ^ swizzle) * 16);
  }

  // A block's scale lies this far from its slab's first; blocks past the fourth run on into the next slabs.
  // That of row + 8 lies 128 bytes on.
  PYTK_DEVICE static uint32_t scale_offset(Origin at, int row, int block) {
    const unsigned in_atom = unsigned(at.row) % atom_rows + row;
    return at.layout == Nvfp4Layout::blocked
               ? block / 4 * atom_bytes + in_atom % 32 * 16 + in_atom / 32 * 4 + block % 4
               : row * linear_scale_box + block;
  }

  PYTK_DEVICE const uint8_t* slab_scales(Origin at, int slab) const {
    return scales + (at.layout == Nvfp4Layout::blocked
                         ? slab * atom_bytes
                         : ((Slabs == slabs_in_box ? 0 : unsigned(at.slab) % slabs_in_box) + slab) * 4);
  }

  // Past the end of K, blocked scales hold padding or other rows' values, which may be NaN.
  PYTK_DEVICE static int blocks_left(Origin at, int block) { return at.k_blocks - 4 * at.slab - block; }

  // Of the four scales from this block on, it keeps those inside K.
  PYTK_DEVICE static uint32_t scale_mask(Origin at, int block) {
    return __funnelshift_rc(~0u, 0, max(32 - 8 * blocks_left(at, block), 0));
  }
};

}  // namespace pytk
