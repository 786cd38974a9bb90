// Epilogue steps for scales and bias. The producer gathers a tile's in the handoff as fp32, and each consumer
// warp applies them in registers.
#pragma once

#include "../../abi/test_hooks.h"
#include "../../sm90/factors.cuh"
#include "../part.cuh"

namespace pytk {

// (sums * x_scale * w_scale + bias) * out_scale
template <class Tile>
struct Scale : StepBase<Tile> {
  using params = ScaleParams;
  static constexpr Features supports =
      Feature::scalar_scales | Feature::row_scales | Feature::bias | Feature::out_scale;
  static constexpr bool passes_integers = true;

  // Of the accumulator's rows and columns. Where all columns have one scale, the rows' include it.
  struct alignas(16) handoff {
    float rows[Tile::rows], cols[Tile::cols], bias[Tile::tile_n];
    float out;
  };

  // Prefetches are not merged across lanes, and thousands to one address queue in its L2 slice for 1.5 us. So
  // each line is asked for once.
  PYTK_DEVICE static void prefetch(const auto& c) {
    const ScaleParams& p = c.params;
    if (p.scaling == Scaling::none) return;
    const int offset = 32 * kittens::laneid(), n = c.shape.n;
    const auto ask = [&](const Factors& factors, int first, int count, int limit) {
      if (offset < (factors.row_stride ? count : 1))
        prefetch_factor(factors, c.task.batch, first + offset, limit);
    };
    const auto ask_for_w = [&](const Factors& factors) {
#pragma unroll
      for (int half = 0; half < Tile::halves; ++half)
        ask(factors, c.task.col / Tile::halves + half * (n / 2), Tile::tile_n / Tile::halves, n);
    };
    ask(p.x_scale, c.task.row, Tile::tile_m, c.shape.m);
    ask_for_w(p.w_scale);
    ask_for_w(p.bias);
    ask(p.out_scale, 0, 1, 1);
  }

  PYTK_DEVICE static void gather(const auto& c, handoff& to) {
    const ScaleParams& p = c.params;
    if (p.scaling == Scaling::none) return;
    const int lane = kittens::laneid(), n = c.shape.n, batch = c.task.batch;
    const int w_row = Tile::w_row(c.task.col + lane, n), w_step = 32 / Tile::halves;
    const LaneRows x{p.x_scale, c.task.row + lane, 32, c.shape.m}, w{p.w_scale, w_row, w_step, n};
    const LaneRows bias{p.bias, w_row, w_step - PYTK_HOOKED(gather_the_wrong_bias), n};
    const LaneRows &rows = Tile::swapped ? w : x, &cols = Tile::swapped ? x : w;
    float every_col = 1;
    if (p.scaling == Scaling::by_rows) {
      every_col = read_factor(cols.factors, batch, 0, 1);
    } else {
      copy(to.cols, cols, batch);
    }
    copy(to.rows, rows, batch, every_col);
    if (Tile::swapped || p.scaling == Scaling::with_column_bias) copy(to.bias, bias, batch);
    if (p.scales_output && lane == 0) to.out = read_factor(p.out_scale, 0, 0, 1);
  }

  // Every path rounds in the same places, so a row's bits do not depend on which kernel made it.
  PYTK_DEVICE static void apply(const auto& c, auto values) {
    const ScaleParams& p = c.params;
    const handoff& from = c.handoff;
    if (p.scaling == Scaling::none) return;
    const int lane = kittens::laneid(), row = 16 * c.warp + lane / 4;
    const float row_scale[] = {from.rows[row], from.rows[row + 8 - PYTK_HOOKED(take_a_neighbours_scale)]};
    const float row_bias[] = {Tile::swapped ? from.bias[row] : no_bias,
                              Tile::swapped ? from.bias[row + 8] : no_bias};
    const auto by_columns = [&](bool has_bias) {
#pragma unroll
      for (int i = values.begin; i < values.end; i += 2) {
        const int col = i / 4 * 8 + lane % 4 * 2, lower = i / 2 % 2;
        const float2 scale = reinterpret_cast<const float2&>(from.cols[col]);
        const float2 bias = has_bias ? reinterpret_cast<const float2&>(from.bias[col])
                                     : float2{row_bias[lower], row_bias[lower]};
        values[i] = __fmaf_rn(values[i], __fmul_rn(row_scale[lower], scale.x), bias.x);
        values[i + 1] = __fmaf_rn(values[i + 1], __fmul_rn(row_scale[lower], scale.y), bias.y);
      }
    };
    if (p.scaling == Scaling::by_rows) {
#pragma unroll
      for (int i = values.begin; i < values.end; ++i)
        values[i] = __fmaf_rn(values[i], row_scale[i / 2 % 2], row_bias[i / 2 % 2]);
    } else if (Tile::swapped || p.scaling == Scaling::by_columns) {
      by_columns(false);
    } else {
      by_columns(true);
    }
    if (p.scales_output) {
#pragma unroll
      for (int i = values.begin; i < values.end; ++i) values[i] *= from.out;
    }
  }

 private:
  // A lane reads rows first, first + step, ...
  struct LaneRows {
    const Factors& factors;
    int first, step, limit;
  };

  template <int Length>
  PYTK_DEVICE static void copy(float (&to)[Length], const LaneRows& from, int batch, float multiplier = 1) {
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

// The same with no bias and no scale for each row, for a kernel that has no shared memory left for them.
template <class Tile>
struct ScalarScale : StepBase<Tile> {
  using params = ScaleParams;
  static constexpr Features supports = Feature::scalar_scales | Feature::out_scale;
  static constexpr bool passes_integers = true;

  struct handoff {
    float product, out;
  };

  PYTK_DEVICE static void gather(const auto& c, handoff& to) {
    const ScaleParams& p = c.params;
    if (p.scaling == Scaling::none || kittens::laneid() > 0) return;
    to = {__fmul_rn(read_factor(p.x_scale, c.task.batch, 0, 1), read_factor(p.w_scale, c.task.batch, 0, 1)),
          read_factor(p.out_scale, 0, 0, 1)};
  }

  PYTK_DEVICE static void apply(const auto& c, auto values) {
    if (c.params.scaling == Scaling::none) return;
#pragma unroll
    for (int i = values.begin; i < values.end; ++i)
      values[i] = __fmul_rn(__fmul_rn(values[i], c.handoff.product), c.handoff.out);
  }
};

}  // namespace pytk
