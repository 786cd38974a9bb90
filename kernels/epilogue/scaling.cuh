// Scales and bias. The producer gathers a tile's in shared memory as fp32, and each consumer warp applies
// them to its finished sums in registers.
#pragma once

#include "../abi/fusion.h"
#include "../hopper/factors.cuh"
#include "../hopper/tile.cuh"

namespace pytk {

template <class Tile, bool Gated = false>
struct Scaling {
  static constexpr bool scalars_only = false;

  // Of the accumulator's rows and columns. Where all columns have one scale, the rows' include it.
  struct alignas(16) factors {
    float rows[Tile::rows], cols[Tile::cols], bias[Tile::tile_n];
    float out;
  };

  // Prefetches are not merged across lanes and thousands to one address stall its L2 slice, so each line is
  // asked for once.
  PYTK_DEVICE static void prefetch(const GemmGlobals& g, const TileWork& work) {
    if (g.adjustment == Adjustment::none) return;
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

  PYTK_DEVICE static void gather(const GemmGlobals& g, const TileWork& work, factors& to) {
    if (g.adjustment == Adjustment::none) return;
    const int lane = kittens::laneid();
    const Side x{g.x_scale, work.row + lane, 32, g.m}, bias{g.bias, work.col + lane, 32, g.n};
    const Side w{g.w_scale, Gated ? row_of_w(g, work.col + lane) : work.col + lane, Gated ? 16 : 32, g.n};
    const Side &rows = Tile::swapped ? w : x, &cols = Tile::swapped ? x : w;
    float every_col = 1;
    if (g.adjustment == Adjustment::by_rows) {
      every_col = read_factor(cols.factors, work.batch, 0, 1);
    } else {
      copy(to.cols, cols, work.batch);
    }
    copy(to.rows, rows, work.batch, every_col);
    if (Tile::swapped || g.adjustment == Adjustment::with_column_bias) copy(to.bias, bias, work.batch);
    if (g.scales_output && lane == 0) to.out = read_factor(g.out_scale, 0, 0, 1);
  }

  // Every path rounds in the same places, so a row's bits do not depend on which kernel made it.
  template <int FirstCol = 0, int EndCol = Tile::cols>
  PYTK_DEVICE static void apply(const GemmGlobals& g, const factors& from, int warp,
                                Fragment<float, Tile::cols>& values) {
    if (g.adjustment == Adjustment::none) return;
    const int lane = kittens::laneid(), row = 16 * warp + lane / 4;
    const float row_scale[] = {from.rows[row], from.rows[row + 8]};
    const float row_bias[] = {Tile::swapped ? from.bias[row] : no_bias,
                              Tile::swapped ? from.bias[row + 8] : no_bias};
    const auto by_columns = [&](bool has_bias) {
#pragma unroll
      for (int i = FirstCol / 2; i < EndCol / 2; i += 2) {
        const int col = i / 4 * 8 + lane % 4 * 2, lower = i / 2 % 2;
        const float2 scale = reinterpret_cast<const float2&>(from.cols[col]);
        const float2 bias = has_bias ? reinterpret_cast<const float2&>(from.bias[col])
                                     : float2{row_bias[lower], row_bias[lower]};
        values.at[i] = __fmaf_rn(values.at[i], __fmul_rn(row_scale[lower], scale.x), bias.x);
        values.at[i + 1] = __fmaf_rn(values.at[i + 1], __fmul_rn(row_scale[lower], scale.y), bias.y);
      }
    };
    if (g.adjustment == Adjustment::by_rows) {
#pragma unroll
      for (int i = FirstCol / 2; i < EndCol / 2; ++i)
        values.at[i] = __fmaf_rn(values.at[i], row_scale[i / 2 % 2], row_bias[i / 2 % 2]);
    } else if (Tile::swapped || g.adjustment == Adjustment::by_columns) {
      by_columns(false);
    } else {
      by_columns(true);
    }
    if (g.scales_output) {
#pragma unroll
      for (int i = FirstCol / 2; i < EndCol / 2; ++i) values.at[i] *= from.out;
    }
  }

 private:
  // A lane reads rows first, first + step, ...
  struct Side {
    const Factors& factors;
    int first, step, limit;
  };

  // The row of a gated w that gave this column of the sums.
  PYTK_DEVICE static int row_of_w(const GemmGlobals& g, unsigned col) {
    return col / (2 * gate_run) * gate_run + col % gate_run + col / gate_run % 2 * (g.n / 2);
  }

  template <int Length>
  PYTK_DEVICE static void copy(float (&to)[Length], const Side& from, int batch, float multiplier = 1) {
    // The producer has registers for only a few loads at a time.
    constexpr int each = ceil_div(Length, 32), at_once = ceil_div(each, ceil_div(each, 4));
#pragma unroll 1
    for (int done = 0; done < each; done += at_once) {
      float values[at_once];
      read_factors(values, from.factors, batch, from.first + done * from.step, from.step, from.limit);
#pragma unroll
      for (int i = 0; i < at_once; ++i) {
        const int place = 32 * (done + i) + kittens::laneid();
        if (place < Length) to[place] = __fmul_rn(values[i], multiplier);
      }
    }
  }
};

// For a kernel that has no shared memory left for vectors.
struct ScalarScaling {
  static constexpr bool scalars_only = true;

  struct factors {
    float product, out;
  };

  PYTK_DEVICE static void prefetch(const GemmGlobals&, const TileWork&) {}

  PYTK_DEVICE static void gather(const GemmGlobals& g, const TileWork& work, factors& to) {
    if (g.adjustment == Adjustment::none || kittens::laneid() > 0) return;
    to = {__fmul_rn(read_factor(g.x_scale, work.batch, 0, 1), read_factor(g.w_scale, work.batch, 0, 1)),
          read_factor(g.out_scale, 0, 0, 1)};
  }

  template <int FirstCol, int EndCol, class Values>
  PYTK_DEVICE static void apply(const GemmGlobals& g, const factors& from, int, Values& values) {
    if (g.adjustment == Adjustment::none) return;
#pragma unroll
    for (int i = FirstCol / 2; i < EndCol / 2; ++i)
      values.at[i] = __fmul_rn(__fmul_rn(values.at[i], from.product), from.out);
  }
};

}  // namespace pytk
