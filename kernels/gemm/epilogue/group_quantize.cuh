// The epilogue step that quantises a GEMM's result for the next one.
#pragma once

#include "../../abi/fused.h"
#include "../part.cuh"
#include "activations.cuh"

namespace pytk {

// Divides each row's values by a scale that suits e4m3, and stores that scale. They must be one group, which
// a quad of threads then holds.
template <class Tile>
struct GroupQuantize : StepBase<Tile> {
  static_assert(!Tile::swapped && Tile::cols / Tile::halves == scale_group,
                "a row of the tile's output must be one group");
  using params = GroupQuantizeParams;
  static constexpr Features supports = Feature::quantized_out, demands = Feature::quantized_out;
  static constexpr bool takes_whole_tile = true;

  static constexpr Form after(Form taken) {
    return taken == (Tile::gated ? Form::joined : Form::floats) ? taken : Form::refused;
  }

  PYTK_DEVICE static void apply(const auto& c, auto values) {
    using activations::maximum;
    const int lane = kittens::laneid();
    float* scales = c.params.scales + unsigned(c.corner.col) / Tile::cols * c.params.group_stride;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const auto own = [&](int i) -> float& { return values[i / 2 * 4 + 2 * lower + i % 2]; };
      float largest = 0;
#pragma unroll
      for (int i = 0; i < values.end / 2; ++i) largest = maximum(largest, fabsf(own(i)));
      largest = maximum(largest, __shfl_xor_sync(~0u, largest, 1));
      largest = maximum(largest, __shfl_xor_sync(~0u, largest, 2));
      // An infinity leaves a NaN among the codes, and a NaN leaves one in the scale.
      const float scale = maximum(largest * (1 / 448.f), 0x1p-126f), reciprocal = __fdividef(1, scale);
#pragma unroll
      for (int i = 0; i < values.end / 2; ++i) own(i) *= reciprocal;
      const int row = c.corner.row + lane / 4 + 8 * lower;
      if (lane % 4 == 0 && row < c.task.end_row) scales[row] = scale;
    }
  }
};

}  // namespace pytk
