// A batch of 4-bit matrices times one vector each, straight from global memory to registers.
//
// A block takes eight rows and its warps share K. A lane holds the same stretch of K for every row, so it
// decodes its part of the vector once. Four rows measured 12 to 17% slower. A format's `Dot` does the
// arithmetic.
#pragma once

#include "../abi/description.h"
#include "../sm90/convert.cuh"
#include "../sm90/factors.cuh"
#include "../sm90/sync.cuh"
#include "code_run.cuh"

namespace pytk {

// A warp's sums of its rows, over its share of K. `Whole` spares most blocks the edge's address arithmetic.
template <bool Whole, class Dot>
PYTK_DEVICE void sum_rows(const GemvGlobals& g, int batch, int first_row, Dot& dot) {
  const uint8_t* codes = batch_start(g.a, batch) + uint32_t(first_row) * uint64_t(g.a.row_stride);
  const uint8_t* scales = row_start(g.a_scale, batch, first_row);
  const uint8_t *values = batch_start(g.b, batch), *value_scales = batch_start(g.b_scale, batch);
  const int last = g.rows - 1 - first_row;
#pragma unroll 1
  for (uint32_t start = uniform_warp_id() * 32 * Dot::blocks; start < g.k_blocks;
       start += blockDim.x * Dot::blocks) {
    // A lane past the end repeats the last run, against a vector of zeros. Rows past the edge repeat too.
    const uint32_t wanted = start + kittens::laneid() * Dot::blocks,
                   block = min(wanted, g.k_blocks - Dot::blocks);
    const uint8_t *code = codes + uint64_t{block} * 8, *scale = scale_in(scales, g.a_scale, block);
    CodeRun<Dot::blocks> rows[gemv_rows];
#pragma unroll
    for (int row = 0; row < gemv_rows; ++row) {
      rows[row].load(code, scale);
      if (Whole || row < last) code += g.a.row_stride, scale += g.a_scale.row_stride;
    }
    // Where the registers allow, this stops ptxas holding back the last rows' loads until the first have
    // come.
    if constexpr (Whole && Dot::registers == gemv_registers) __syncwarp();
    typename Dot::Vector vector;
    vector.load(values + uint64_t{block} * Dot::vector_block_bytes, scale_in(value_scales, g.b_scale, block),
                wanted == block);
    dot.add(rows, vector);
  }
}

// Leaves row r's sum over the warp in quad r. Each exchange halves the rows that a lane keeps.
template <class Dot>
PYTK_DEVICE float add_across_lanes(const Dot& dot) {
  float sums[gemv_rows];
#pragma unroll
  for (int row = 0; row < gemv_rows; ++row) sums[row] = dot.part(row);
#pragma unroll
  for (int kept = gemv_rows / 2; kept > 0; kept /= 2) {
    const bool upper = kittens::laneid() & 4 * kept;
#pragma unroll
    for (int i = 0; i < kept; ++i) {
      sums[i] = (upper ? sums[i + kept] : sums[i]) +
                __shfl_xor_sync(~0u, upper ? sums[i] : sums[i + kept], 4 * kept);
    }
  }
  sums[0] += __shfl_xor_sync(~0u, sums[0], 2);
  return sums[0] + __shfl_xor_sync(~0u, sums[0], 1);
}

template <class Dot>
__global__ __maxnreg__(Dot::registers) void gemv(const __grid_constant__ GemvGlobals g) {
  int tile = blockIdx.x;
  const int batch = g.blocks_per_batch.split(tile), first_row = tile * gemv_rows;
  const int row = first_row + threadIdx.x;
  follow_previous_kernel();
  Dot dot;
  first_row + gemv_rows <= g.rows ? sum_rows<true>(g, batch, first_row, dot)
                                  : sum_rows<false>(g, batch, first_row, dot);

  const EarlyFactor scale(g.global_scale, batch, row, g.rows, threadIdx.x < gemv_rows);
  __shared__ float parts[gemv_warps][gemv_rows];
  const float part = add_across_lanes(dot);
  if (kittens::laneid() % 4 == 0) parts[kittens::warpid()][kittens::laneid() / 4] = part;
  __syncthreads();
  if (threadIdx.x >= gemv_rows || row >= g.rows) return;

  float total = 0;
#pragma unroll 1
  for (int warp = 0; warp < blockDim.x / 32; ++warp) total += parts[warp][threadIdx.x];
  store_element(g.out, batch * g.out.batch_stride + row * g.out.col_stride,
                total * Dot::factor * scale.value());
}

template <class Dot>
struct GemvLaunch {
  static constexpr GemmTraits traits{
      .family = gemv_family,
      .x = Dot::x,
      .w = Dot::w,
      .supports = Feature::x_is_vector | Feature::scalar_scales | Feature::row_scales,
      .demands = Feature::x_is_vector | (Dot::blocks > 1 ? Feature::wide_loads : 0),
      .tile_m = 1,
      .tile_n = gemv_rows,
      .tile_k = 32 * Dot::blocks * gemv_block,
      .stages = 1};

  static constexpr auto kernel() { return gemv<Dot>; }
  static constexpr KernelDescription describe() { return {32 * gemv_warps, 0, 1, traits}; }
};

}  // namespace pytk
