// Scales and bias, applied to a warp's finished sums in registers.
#pragma once

#include "../abi/fusion.h"
#include "../hopper/factors.cuh"
#include "../hopper/tile.cuh"
#include "../hopper/tma.cuh"

namespace pytk {

template <class Tile, bool Gated = false>
struct Scaling {
  using values_type = Fragment<float, Tile::cols>;

  // One warp asks for a tile's factors when the tile begins, so that they are near when it ends. Prefetches
  // are not merged across lanes and thousands to one address stall its L2 slice, so each line is asked for
  // once.
  PYTK_DEVICE static void prefetch(const GemmGlobals& g, const TileWork& work) {
    const int offset = 32 * kittens::laneid();
    const auto ask = [&](const Factors& factors, int first, int count, int limit) {
      if (offset < (factors.row_stride ? count : 1))
        prefetch_factor(factors, work.batch, first + offset, limit);
    };
    ask(g.x_scale, work.row, Tile::tile_m, g.m);
    if constexpr (Gated) {
      ask(g.w_scale, work.col / 2, Tile::tile_n / 2, g.n);
      ask(g.w_scale, work.col / 2 + g.n / 2, Tile::tile_n / 2, g.n);
    } else {
      ask(g.w_scale, work.col, Tile::tile_n, g.n);
    }
    ask(g.bias, work.col, Tile::tile_n, g.n);
    ask(g.out_scale, 0, 1, 1);
  }

  // `at` is the warp's corner in the output. `spare` is 2 KB of shared memory.
  PYTK_DEVICE static void apply(const GemmGlobals& g, tma::Corner at, values_type& values, void* spare) {
    // 8-bit inputs nearly always have scales, and the branch would make their largest tiles spill.
    if (size_of(Tile::x_type) == 2 && g.unscaled) return;
    const Side x{g.x_scale, at.row, g.m}, w{g.w_scale, at.col, g.n};
    const Side &rows = Tile::swapped ? w : x, &cols = Tile::swapped ? x : w;
    const int first_row = rows.first + kittens::laneid() / 4;
    float row_scale[2], row_bias[2] = {no_bias, no_bias};
    if constexpr (Gated && Tile::swapped) {
      read_factors(row_scale, rows.scale, at.batch, row_of_w(g, first_row), g.n / 2, rows.limit);
    } else {
      read_factors(row_scale, rows.scale, at.batch, first_row, 8, rows.limit);
    }
    if constexpr (Tile::swapped) read_factors(row_bias, g.bias, at.batch, first_row, 8, g.n);

    if (cols.scale.row_stride || (!Tile::swapped && g.bias.data)) {
      const float4* pairs = share_columns(g, cols, at.batch, static_cast<float2*>(spare));
#pragma unroll
      for (int i = 0; i < values.size; i += 2) {
        const float4 pair = pairs[i / 4 * 4];
        const int row = i / 2 % 2;
        values.at[i] = scaled(values.at[i], row_scale[row], pair.x, Tile::swapped ? row_bias[row] : pair.y);
        values.at[i + 1] =
            scaled(values.at[i + 1], row_scale[row], pair.z, Tile::swapped ? row_bias[row] : pair.w);
      }
      __syncwarp();
    } else {
      const float col_scale = read_factor(cols.scale, at.batch, 0, 1);
#pragma unroll
      for (int i = 0; i < values.size; ++i) {
        values.at[i] = scaled(values.at[i], row_scale[i / 2 % 2], col_scale, row_bias[i / 2 % 2]);
      }
    }
    if (g.out_scale.data || g.out_scale.value != 1) {
      const float out_scale = read_factor(g.out_scale, 0, 0, 1);
#pragma unroll
      for (float& value : values.at) value *= out_scale;
    }
  }

 private:
  struct Side {
    const Factors& scale;
    int first, limit;
  };

  // The row of a gated w that gave this column of the sums.
  PYTK_DEVICE static int row_of_w(const GemmGlobals& g, unsigned col) {
    return col / (2 * gate_run) * gate_run + col % gate_run + col / gate_run % 2 * (g.n / 2);
  }

  // Every path rounds in the same places, so a row's bits do not depend on which kernel made it.
  PYTK_DEVICE static float scaled(float sum, float row_scale, float col_scale, float bias) {
    return __fmaf_rn(sum, __fmul_rn(row_scale, col_scale), bias);
  }

  // A lane needs a quarter of the columns. The warp reads each once and shares it. Returns the lane's first
  // pair.
  PYTK_DEVICE static const float4* share_columns(const GemmGlobals& g, const Side& cols, int batch,
                                                 float2* shared) {
    constexpr int per_lane = ceil_div(Tile::cols, 32);
    const int lane = kittens::laneid();
    float scale[per_lane], bias[per_lane] = {};
    if constexpr (Gated && !Tile::swapped) {
      read_factors(scale, cols.scale, batch, row_of_w(g, cols.first + lane), 16, cols.limit);
    } else {
      read_factors(scale, cols.scale, batch, cols.first + lane, 32, cols.limit);
    }
    if constexpr (!Tile::swapped) read_factors(bias, g.bias, batch, cols.first + lane, 32, cols.limit);
#pragma unroll
    for (int i = 0; i < per_lane; ++i) shared[32 * i + lane] = {scale[i], bias[i]};
    __syncwarp();
    return reinterpret_cast<const float4*>(shared) + lane % 4;
  }
};

}  // namespace pytk
