// The GEMM for a few rows of an 8-bit x and a small w. A layer gives it x in floats, and saves the launch and
// the workspace of a quantiser, which cost the host more than such a GEMM costs the GPU.
//
// A block takes one strip of w and four rows of x, and its warps share K. Columns 2i and 2i + 1 of mma.sync
// both take row i, so lane i of each quad ends with that row's sums.
#pragma once

#include "../abi/description.h"
#include "vectors.cuh"

namespace pytk {

template <class Strip, Accumulation Sums>
__global__ __launch_bounds__(32 * most_strip_warps) void few_rows(const __grid_constant__ FewRowsGlobals g) {
  constexpr DType type = Strip::vector_type;
  using Sum = std::conditional_t<type == DType::int8, int, float>;
  extern __shared__ __align__(1024) char dynamic_shared[];
  __shared__ Sum shares[most_strip_warps][strip_vectors][strip_rows];
  __shared__ float ones[Strip::turn_k / scale_group];
  const int lane = kittens::laneid(), warp = uniform_warp_id(), warps = g.warps_per_strip.value;
  const int first_row = blockIdx.y * strip_vectors, count = min(strip_vectors, g.m - first_row);
  int first_col = blockIdx.x * strip_rows;
  if (threadIdx.x < Strip::turn_k / scale_group) ones[threadIdx.x] = 1;
  follow_previous_kernel();

  Strip strip;
  if (warp < g.turns) strip.load(g, 0, first_col, warp);
  const int col = first_col + threadIdx.x % strip_rows;
  if (threadIdx.x == 0) prefetch_factor(g.row_scales, 0, col, g.n), prefetch_factor(g.bias, 0, col, g.n);
  const bool by_groups = Sums == Accumulation::scaled && g.quantizing == Quantizing::group;
  const Vectors<half, type> vectors(g, count, dynamic_shared);
  const auto quantize = [&](const auto& floats) { floats.start_loads(first_row), floats.finish(); };
  if (g.from.type == DType::bf16) {
    quantize(Vectors<nv_bfloat16, type>(g, count, dynamic_shared));
  } else if (g.from.type == DType::fp16) {
    quantize(vectors);
  } else {
    vectors.take_codes(first_row, [&](int row, int group) {
      const KScales& groups = g.x_group_scales;
      const Factors& from = by_groups ? groups.factors : g.x_scale;
      return from.data ? load_factor(from, row * from.row_stride + group * groups.k_stride) : from.value;
    });
  }

  Sum sums[2] = {};
#pragma unroll 1
  for (int turn = warp; turn < g.turns;) {
    const int k = turn * Strip::turn_k;
    strip.multiply(sums, vectors.values(min(lane / 8, count - 1), k),
                   by_groups ? vectors.scales(min(lane % 4, count - 1), k) : ones);
    turn += warps;
    keep_in_register(first_col);
    if (turn < g.turns) strip.load(g, 0, first_col, turn);
  }
  const EarlyFactor w_scale(g.row_scales, 0, col, g.n, warp < 2), bias(g.bias, 0, col, g.n, warp < 2);
#pragma unroll
  for (int i = 0; i < 2; ++i) shares[warp][lane % 4][lane / 4 + 8 * i] = sums[i];
  __syncthreads();

  const int vector = threadIdx.x / strip_rows;
  if (vector >= count) return;
  Sum total = 0;
#pragma unroll 4
  for (int from = PYTK_HOOKED(drop_a_warps_share); from < warps; ++from)
    total += shares[from][vector][threadIdx.x % strip_rows];
  const float x_scale = by_groups ? 1 : *vectors.scales(vector, 0);
  store_element(g.to, (first_row + vector) * g.to.row_stride + col * g.to.col_stride,
                __fmaf_rn(total, __fmul_rn(w_scale.value(), x_scale), bias.value()));
}

template <class Strip, Accumulation Sums>
struct FewRowsLaunch {
  static constexpr GemmTraits traits{
      .family = strips_family,
      .x = {plain_format, variant_bits(PlainVariant::k_major), Strip::vector_type},
      .w = Strip::traits,
      .accumulation = Sums,
      .supports = Feature::scalar_scales | Feature::row_scales | Feature::bias,
      .n_multiple = strip_rows,
      .tile_m = strip_vectors,
      .tile_n = strip_rows,
      .tile_k = Strip::turn_k,
      .stages = 1};

  static constexpr auto kernel() { return few_rows<Strip, Sums>; }
  static constexpr KernelDescription describe() {
    return {32 * most_strip_warps, most_vector_bytes, 1, traits};
  }
};

}  // namespace pytk
