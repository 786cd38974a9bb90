// A plan's epilogue: out = Plan::epilogue(alpha * sums + beta * c), with every type fixed at compile time.
#pragma once

#include "../abi/fusion.h"
#include "tile_store.cuh"

namespace pytk {

template <class Tile, int Slots, class Plan>
struct FusedEpilogue : TileStoreEpilogue<Tile, Slots, Scaling<Tile, Plan::gated>> {
  using base = TileStoreEpilogue<Tile, Slots, Scaling<Tile, Plan::gated>>;
  using typename base::scaling;
  using values_type = Fragment<float, Tile::cols>;
  static constexpr FusedTraits fused{Plan::out, Plan::c, Plan::gated};
  static constexpr bool exact = Plan::out == DType::int32, holds_whole_tile = true;

  PYTK_DEVICE static void finish(const FusedGlobals& g, const TileWork& work, int warp, tma::Corner at,
                                 typename Tile::sums& sums, const typename scaling::factors& factors,
                                 typename base::scratch_block& scratch) {
    auto& slots = scratch.slots[warp];
    values_type values;
    if constexpr (exact) {
      finish_in_doubles(g, at, sums, values);
    } else {
#pragma unroll
      for (int i = 0; i < values.size; ++i) values.at[i] = accumulated(sums.at[i]);
      scaling::apply(g, factors, warp, values);
      add_c(g, at, values);
    }
    if constexpr (!Plan::gated) {
      if constexpr (!exact) {
#pragma unroll
        for (float& value : values.at) value = Plan::epilogue(value);
      }
      base::template store<Plan::out>(g, work, at, g.n, values, shared_address(slots));
    } else if constexpr (Tile::swapped) {
      store_gated_rows(g, at, values);
    } else {
      Fragment<float, Tile::cols / 2> joined;
#pragma unroll
      for (int i = 0; i < joined.size; ++i)
        joined.at[i] = Plan::epilogue(values.at[i / 4 * 8 + i % 4], values.at[i / 4 * 8 + i % 4 + 4]);
      base::template store<Plan::out>(g, work, {at.col / 2, at.row, at.batch}, g.n / 2, joined,
                                      shared_address(slots));
    }
  }

 private:
  // Enough loads in flight to hide their latency, and few enough to fit beside the sums.
  static constexpr int c_batch = 16;

  PYTK_DEVICE static float accumulated(typename Tile::sum_type sum) {
    return Plan::accumulator == DType::fp16 ? __half2float(__float2half_rn(sum)) : float(sum);
  }

  // Calls use(element, c) for each of a lane's elements. Outside the matrix, c is zero.
  template <class Use>
  PYTK_DEVICE static void with_c(const FusedGlobals& g, tma::Corner at, Use use) {
    using bits = bits_of_size<size_of(Plan::c)>;
    const Addend& c = g.fusion.c;
    const int lane = kittens::laneid(), down = lane / 4, across = lane % 4 * 2;
    const int row = at.row + (Tile::swapped ? across : down);
    const int col = at.col / (Plan::gated ? 2 : 1) + (Tile::swapped ? down : across);
    const int rows_left = g.m - row, cols_left = g.n / (Plan::gated ? 2 : 1) - col;
    const bits* next = static_cast<const bits*>(c.data) + at.batch * c.batch_stride + row * c.row_stride +
                       col * c.col_stride;
    const int64_t to_up = g.n / 2 * c.col_stride, to_right = Tile::swapped ? c.row_stride : c.col_stride;
    const int64_t to_lower = !Tile::swapped ? 8 * c.row_stride : Plan::gated ? to_up : 8 * c.col_stride;
#pragma unroll
    for (int first = 0; first < values_type::size; first += c_batch) {
      bits loaded[c_batch];
#pragma unroll
      for (int i = first; i < first + c_batch; ++i) {
        // As the loop's bound, this would stop it unrolling, and `loaded` would go to local memory.
        if (i >= values_type::size) continue;
        const int in_rows = i / 2 % 2 * 8, in_cols = i / 4 * 8 + i % 2;
        const int m = Tile::swapped ? in_cols : in_rows, tile_n = Tile::swapped ? in_rows : in_cols;
        const int n = Plan::gated ? tile_n / (2 * gate_run) * gate_run + tile_n % gate_run : tile_n;
        loaded[i - first] =
            m < rows_left && n < cols_left ? __ldca(next + i % 2 * to_right + i / 2 % 2 * to_lower) : 0;
        if (i % 4 < 3) continue;
        next += !Plan::gated || Tile::swapped ? 8 * to_right : i / 4 % 2 ? 8 * to_right - to_up : to_up;
        // Or the compiler works out every address at once, and spills.
        asm volatile("" : "+l"(next));
      }
#pragma unroll
      for (int i = first; i < first + c_batch; ++i) {
        if (i < values_type::size) use(i, from_bits<Plan::c>(loaded[i - first]));
      }
    }
  }

  PYTK_DEVICE static float read_beta(const FusedGlobals& g) {
    return g.fusion.c.data ? read_factor(g.fusion.beta, 0, 0, 1) : 0;
  }

  PYTK_DEVICE static void add_c(const FusedGlobals& g, tma::Corner at, values_type& values) {
    if (g.fusion.alpha.data || g.fusion.alpha.value != 1) {
      const float alpha = read_factor(g.fusion.alpha, 0, 0, 1);
#pragma unroll
      for (float& value : values.at) value *= alpha;
    }
    const float beta = read_beta(g);
    if (beta != 0) with_c(g, at, [&](int i, float c) { values.at[i] = fmaf(beta, c, values.at[i]); });
  }

  // fp32 would lose the low bits of an int32. The results travel on as bits.
  PYTK_DEVICE static void finish_in_doubles(const FusedGlobals& g, tma::Corner at, typename Tile::sums& sums,
                                            values_type& values) {
    const double alpha = read_factor(g.fusion.alpha, 0, 0, 1), beta = read_beta(g);
    const auto finish = [&](int i, double addend) {
      values.at[i] = __int_as_float(__double2int_rn(Plan::epilogue(fma(alpha, double(sums.at[i]), addend))));
    };
    if (beta != 0) {
      with_c(g, at, [&](int i, double c) { finish(i, beta * c); });
    } else if (alpha != 1) {
#pragma unroll
      for (int i = 0; i < values.size; ++i) finish(i, 0);
    } else {
#pragma unroll
      for (int i = 0; i < values.size; ++i) values.at[i] = __int_as_float(Plan::epilogue(sums.at[i]));
    }
  }

  // A warp is left with eight columns of the output, too narrow for the copy engine.
  PYTK_DEVICE static void store_gated_rows(const FusedGlobals& g, tma::Corner at, const values_type& values) {
    const Output& out = g.out;
    const int lane = kittens::laneid(), row = at.row + lane % 4 * 2;
    auto* corner = static_cast<bits_of_size<size_of(Plan::out)>*>(out.data) + at.batch * out.batch_stride +
                   row * out.row_stride + (at.col / 2 + lane / 4) * out.col_stride;
#pragma unroll
    for (int i = 0; i < values.size / 2; ++i) {
      const int m = i / 2 * 8 + i % 2, gate = i / 2 * 4 + i % 2;
      if (row + m < g.m)
        corner[m * out.row_stride] = to_bits<Plan::out>(Plan::epilogue(values.at[gate], values.at[gate + 2]));
    }
  }
};

}  // namespace pytk
