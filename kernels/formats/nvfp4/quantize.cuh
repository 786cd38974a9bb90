// To and from NVFP4. Two neighbouring threads share each block of 16. pytk/_ops/nvfp4/plain.py gives the
// same bits.
#pragma once

#include "../../rowwise/quantize.cuh"
#include "../e2m1.cuh"
#include "abi.h"

namespace pytk::nvfp4 {

// It follows find_maxima, as quantize_tensor does.
template <class T>
__global__ __launch_bounds__(256) void quantize(const __grid_constant__ QuantizeGlobals g) {
  follow_previous_kernel();
  const float largest = __uint_as_float(largest_of_tensor(g));
  // The floor keeps the product of both scales a normal number.
  const float global =
      isfinite(largest) ? fmaxf(__fdiv_rn(largest, 6 * 448), 0x1p-117f) : __uint_as_float(0x7fc00000);
  if (blockIdx.x == 0 && threadIdx.x == 0) *g.global_scale = global;
  for (unsigned done = blockIdx.x; done < region_count(g); done += gridDim.x) {
    const auto packets = load_region<T>(g, g.wide, region_count(g) - 1 - done);
#pragma unroll
    for (int i = 0; i < packets_per_thread; ++i) {
      const float size = __uint_as_float(team_max<2>(packets.at[i].largest()));
      const float wanted = size == 0 || isnan(global) ? 1 : fmaxf(__fdiv_rn(size, 6 * global), 0x1p-9f);
      const uint8_t scale = pack_pair<DType::e4m3>(wanted, 0);
      const float step = decode(scale, DType::e4m3) * global;
      uint32_t codes = 0;
#pragma unroll
      for (int j = 0; j < packet_cols; ++j)
        codes |= to_e2m1(__fdiv_rn(packets.at[i].value(j), step)) << 4 * j;
      const Place at = packets.spots[i];
      if (at.row >= g.rows || at.col >= g.cols) continue;
      *reinterpret_cast<uint32_t*>(address_of<uint8_t>(g.narrow, {at.batch, at.row, at.col / 2})) = codes;
      if (threadIdx.x % 2 == 0)
        *address_of<uint8_t>(g.scale, {at.batch, at.row, at.col / block_codes}) = scale;
    }
  }
}

template <class T>
__global__ __launch_bounds__(256) void dequantize(const __grid_constant__ QuantizeGlobals g) {
  follow_previous_kernel();
  const RegionSpots spots{first_in_region(g, blockIdx.x)};
  if (spots.first.row >= g.rows) return;
  const float global = read_factor(g.row_scale, spots.first.batch, spots.first.row, g.rows);
  Packet<T> wide[packets_per_thread];
#pragma unroll
  for (int i = 0; i < packets_per_thread; ++i) {
    const Place at = spots[i];
    if (at.col >= g.cols) continue;
    const uint32_t codes =
        *reinterpret_cast<const uint32_t*>(address_of<uint8_t>(g.narrow, {at.batch, at.row, at.col / 2}));
    const float scale =
        decode(*address_of<uint8_t>(g.scale, {at.batch, at.row, at.col / block_codes}), DType::e4m3);
    wide[i] = rounded_packet<T>([&](int j) { return __fmul_rn(from_e2m1(codes >> 4 * j) * scale, global); });
  }
  spots.store(wide, g, g.wide);
}

}  // namespace pytk::nvfp4
