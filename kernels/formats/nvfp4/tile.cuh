// Some rows and slabs of an NVFP4 operand in shared memory: how TMA fills them, and where threads find
// things.
#pragma once

#include "../../sm90/tma.cuh"
#include "../e2m1.cuh"
#include "abi.h"

namespace pytk::nvfp4 {

// Two e4m3 scales, from the low 16 bits, as a pair of 16-bit floats for Decoded::scaled. They are raised to
// make up all that Decoded loses but `decoding_deficit`. Signs and NaN carry over, and every product is
// exact.
template <DType Type>
PYTK_DEVICE uint32_t widen_scales(uint32_t two) {
  const half2 plain = __nv_cvt_fp8x2_to_halfraw2(two, __NV_E4M3);
  if constexpr (Type == DType::fp16) {
    const half2 raised = __hmul2(plain, __float2half2_rn(0x1p14f / decoding_deficit));
    return reinterpret_cast<const uint32_t&>(raised);
  } else {
    constexpr float factor = 0x1p126f / decoding_deficit;
    return pack_pair<Type>(__low2float(plain) * factor, __high2float(plain) * factor);
  }
}

// Where a tile begins in its matrix, and where that matrix's K ends.
struct Origin {
  Layout layout;
  int row, slab, k_blocks;
};

// With blocked scales it must lie in one row of atoms.
template <int Rows, int Slabs>
struct CodedTile {
  static constexpr int pitch = Slabs * slab_codes / 2;
  static constexpr int slabs_in_box = linear_scale_box / 4;
  static_assert(slabs_in_box % Slabs == 0, "a stage must lie in one box of linear scales");

  uint8_t codes[Rows * pitch];
  uint8_t scales[std::max(slabs_in_box * atom_bytes, Rows* linear_scale_box)];

  // One thread calls it.
  PYTK_DEVICE void load(const WParams& from, const WParams::Maps& maps, Origin at, int batch,
                        uint32_t arrived) {
    const int code_batch = batch * from.code_batch_step, scale_batch = batch * from.scale_batch_step;
    tma::Corner of_scales{at.slab / slabs_in_box * linear_scale_box, at.row, scale_batch};
    if (at.layout == Layout::prepacked) {
      // Both maps count words.
#pragma unroll
      for (int slab = 0; slab < Slabs; ++slab) {
        tma::load<false>(shared_address(codes) + slab * sizeof codes / Slabs, maps.codes,
                         {(at.slab + slab) * (piece_code_bytes / 4), at.row / piece_rows, code_batch},
                         from.policy, arrived);
      }
      of_scales = {at.slab * (piece_scale_bytes / 4), at.row / piece_rows, scale_batch};
    } else {
      tma::load<false>(shared_address(codes), maps.codes, {at.slab * (slab_codes / 2), at.row, code_batch},
                       from.policy, arrived);
      if (at.layout == Layout::blocked)
        of_scales = {0, at.row / atom_rows * ceil_div(at.k_blocks, 4) + at.slab, scale_batch};
    }
    // Later stages or other tiles read the rest of these lines, so L2 should keep them.
    tma::load<false>(shared_address(scales), maps.scales, of_scales, L2Policy::normal, arrived);
  }

  // The rest serves the layouts whose codes are plain rows.

  // A segment is 32 codes of a row. TMA swizzles them.
  PYTK_DEVICE const uint4& segment(int row, int index) const {
    const uint32_t swizzle = row * pitch / 128 % (pitch / 16);
    return *reinterpret_cast<const uint4*>(codes + row * pitch + (index ^ swizzle) * 16);
  }

  // A block's scale lies this far from its slab's first; blocks past the fourth run on into the next slabs.
  // That of row + 8 lies 128 bytes on.
  PYTK_DEVICE static uint32_t scale_offset(Origin at, int row, int block) {
    const unsigned in_atom = unsigned(at.row) % atom_rows + row;
    return at.layout == Layout::blocked
               ? block / 4 * atom_bytes + in_atom % 32 * 16 + in_atom / 32 * 4 + block % 4
               : row * linear_scale_box + block;
  }

  PYTK_DEVICE const uint8_t* slab_scales(Origin at, int slab) const {
    return scales + (at.layout == Layout::blocked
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

}  // namespace pytk::nvfp4
