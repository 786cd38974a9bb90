// The epilogue step that adds the product to what the output holds, as a gradient that accumulates. It is a
// residual that may also be fp32. The sum is rounded once.
#pragma once

#include "residual.cuh"

namespace pytk {

template <class Tile>
struct Accumulate : Residual<Tile> {
  static_assert(!Tile::swapped, "an fp32 pair of a swapped tile would lie in two rows");
  using base = Residual<Tile>;
  using params = AccumulateParams;
  static constexpr Features supports = Feature::accumulate, demands = 0;

  PYTK_DEVICE static void gather(const auto& c, Nothing& nothing) {
    if (c.params.residual.type != DType::fp32) return base::gather(c, nothing);
    base::template prefetch_tile<float>(c);
  }

  PYTK_DEVICE static void apply(const auto& c, auto values) {
    if (c.params.residual.type != DType::fp32) return base::apply(c, values);
    constexpr int first = values.begin / 2, count = values.end / 2 - first;
    const int lane = kittens::laneid(), row = c.corner.row + lane / 4, col = c.corner.col + lane % 4 * 2;
    const auto* corner = reinterpret_cast<const float2*>(base::template element_at<float>(c, row, col));
    const int rows_left = c.task.end_row - row, cols_left = c.shape.n - col;
    float2 pairs[count];
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int m = (first + i) % 2 * 8, n = (first + i) / 2 * 8;
      pairs[i] = m < rows_left && n < cols_left
                     ? __ldcg(corner + m / 2 * c.params.residual.row_stride + n / 2)
                     : float2{};
    }
#pragma unroll
    for (int i = 0; i < count; ++i)
      values[2 * (first + i)] += pairs[i].x, values[2 * (first + i) + 1] += pairs[i].y;
  }
};

}  // namespace pytk
