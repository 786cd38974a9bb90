// To and from NVFP4. Two neighbouring threads share each block of 16. pytk/_ops/nvfp4/plain.py gives the
// same bits.
#pragma once

#include "../abi/nvfp4.h"
#include "kernels.cuh"

namespace pytk {

// The nearest code to a value of any size. Ties go to the even code.
PYTK_DEVICE uint32_t to_e2m1(float value) {
  const float size = fabsf(value);
  return (size > 0.25f) + (size >= 0.75f) + (size > 1.25f) + (size >= 1.75f) + (size > 2.5f) +
         (size >= 3.5f) + (size > 5.f) + 8 * (value < 0);
}

PYTK_DEVICE float from_e2m1(uint32_t code) {
  return __half2float(__ushort_as_half((code & 8) << 12 | (code & 7) << 9)) * 0x1p14f;
}

// It follows find_maxima, as quantize_tensor does.
template <class T>
__global__ __launch_bounds__(256) void quantize_nvfp4(const __grid_constant__ QuantizeGlobals g) {
  follow_previous_kernel();
  const float largest = __uint_as_float(largest_of_tensor(g));
  // The floor keeps the product of both scales a normal number.
  const float global =
      isfinite(largest) ? fmaxf(__fdiv_rn(largest, 6 * 448), 0x1p-117f) : __uint_as_float(0x7fc00000);
  if (blockIdx.x == 0 && threadIdx.x == 0) *g.global_scale = global;
  for (unsigned done = blockIdx.x; done < patch_count(g); done += gridDim.x) {
    const auto pieces = load_patch<T>(g, g.wide, patch_count(g) - 1 - done);
#pragma unroll
    for (int i = 0; i < pieces_per_thread; ++i) {
      const float size = __uint_as_float(team_max<2>(pieces.at[i].largest()));
      const float wanted = size == 0 || isnan(global) ? 1 : fmaxf(__fdiv_rn(size, 6 * global), 0x1p-9f);
      const uint8_t scale = pack_pair<DType::e4m3>(wanted, 0);
      const float step = decode(scale, DType::e4m3) * global;
      uint32_t codes = 0;
#pragma unroll
      for (int j = 0; j < piece_cols; ++j) codes |= to_e2m1(__fdiv_rn(pieces.at[i].value(j), step)) << 4 * j;
      const Place at = pieces.spots[i];
      if (at.row >= g.rows || at.col >= g.cols) continue;
      *reinterpret_cast<uint32_t*>(address_of<uint8_t>(g.narrow, {at.batch, at.row, at.col / 2})) = codes;
      if (threadIdx.x % 2 == 0)
        *address_of<uint8_t>(g.scale, {at.batch, at.row, at.col / nvfp4_block}) = scale;
    }
  }
}

template <class T>
__global__ __launch_bounds__(256) void dequantize_nvfp4(const __grid_constant__ QuantizeGlobals g) {
  follow_previous_kernel();
  const PatchSpots spots{first_in_patch(g, blockIdx.x)};
  if (spots.first.row >= g.rows) return;
  const float global = read_factor(g.row_scale, spots.first.batch, spots.first.row, g.rows);
  Piece<T> wide[pieces_per_thread];
#pragma unroll
  for (int i = 0; i < pieces_per_thread; ++i) {
    const Place at = spots[i];
    if (at.col >= g.cols) continue;
    const uint32_t codes =
        *reinterpret_cast<const uint32_t*>(address_of<uint8_t>(g.narrow, {at.batch, at.row, at.col / 2}));
    const float scale =
        decode(*address_of<uint8_t>(g.scale, {at.batch, at.row, at.col / nvfp4_block}), DType::e4m3);
    wide[i] = rounded_piece<T>([&](int j) { return __fmul_rn(from_e2m1(codes >> 4 * j) * scale, global); });
  }
  spots.store(wide, g, g.wide);
}

}  // namespace pytk
