// Promotion with group (1 x 128) and block (128 x 128) scales: each slab's sum is scaled as it joins the
// total.
//
// Three producer warps take turns to read a stage's scales, whatever their strides and type, and leave them
// as fp32 in a ring beside the stages. A warp starts its reads three stages early, so their latency is
// hidden. The stage's own semaphores cover its slot of the ring.
//
// Operand a's rows each have their own scale. So do operand b's when the tile is swapped. Otherwise b is w
// and must have block scales, which makes the promotion one FMA an element.
#pragma once

#include <numeric>

#include "../hopper/factors.cuh"
#include "promoted.cuh"

namespace pytk {

template <class Tile, int Stages>
struct ScaledMainloop {
  using promotion = PromotedMainloop<Tile>;
  static constexpr Accumulation accumulation = Accumulation::scaled;
  static constexpr int helper_warps = 3;
  // Rows of w that are sure to share a scale, wherever the tile starts.
  static constexpr int w_run = Tile::swapped ? 1 : std::gcd(Tile::tile_n, scale_group);
  static constexpr int w_count = Tile::tile_n / w_run, col_count = Tile::swapped ? Tile::cols / 4 : w_count;
  static constexpr int registers = promotion::registers + Tile::slabs * (col_count + 2);

  struct alignas(16) SlabScales {
    float x[Tile::tile_m], w[w_count];
  };
  struct scratch_block {
    SlabScales ring[Stages][Tile::slabs];
  };
  struct consumer_state {
    int slot = 0;
  };
  struct helper_state {
    int slot = 0, turn;
    uint32_t x[Tile::slabs][ceil_div(Tile::tile_m, 32)], w[Tile::slabs][ceil_div(w_count, 32)];
  };

  PYTK_DEVICE static void help_begin(const GemmGlobals& g, const TileWork& work, helper_state& state,
                                     int helper) {
    state.turn = helper;
    fetch(g, work, state);
  }

  // Every helper calls this for every stage, once the stage is free and before it arrives on it.
  PYTK_DEVICE static void help_load(const GemmGlobals& g, const TileWork& work, helper_state& state,
                                    scratch_block& scratch, int iter, kittens::semaphore& arrived) {
    const bool has_turn = iter == state.turn;
    if (has_turn) {
#pragma unroll
      for (int slab = 0; slab < Tile::slabs; ++slab) {
        publish(scratch.ring[state.slot][slab].x, state.x[slab], g.x_groups.factors.type);
        publish(scratch.ring[state.slot][slab].w, state.w[slab], g.w_groups.factors.type);
      }
    }
    __syncwarp();
    if (kittens::laneid() == 0) kittens::arrive(arrived);
    state.slot = next(state.slot);
    if (has_turn) {
      state.turn += helper_warps;
      fetch(g, work, state);
    }
  }

  template <class Release>
  PYTK_DEVICE static void step(typename Tile::sums& sums, typename Tile::operand_a a,
                               typename Tile::operand_b b, consumer_state& state,
                               const scratch_block& scratch, Release release_stage) {
    float of_row[Tile::slabs][2], of_col[Tile::slabs][col_count];
    const auto read_scales = [&] {
      const int row = threadIdx.x / 32 * 16 + kittens::laneid() / 4, col = kittens::laneid() % 4 * 2;
#pragma unroll
      for (int slab = 0; slab < Tile::slabs; ++slab) {
        const SlabScales& scales = scratch.ring[state.slot][slab];
        const float* rows = Tile::swapped ? scales.w : scales.x;
        of_row[slab][0] = rows[row], of_row[slab][1] = rows[row + 8];
#pragma unroll
        for (int i = 0; i < col_count; ++i)
          of_col[slab][i] = Tile::swapped ? scales.x[i / 2 * 8 + col + i % 2] : scales.w[i];
      }
      state.slot = next(state.slot);
    };
    promotion::promote(
        sums, a, b, read_scales, release_stage, [&](float total, float partial, int slab, int i) {
          const float col_scale = of_col[slab][Tile::swapped ? i / 4 * 2 + i % 2 : i / 4 * 8 / w_run];
          return __fmaf_rn(partial, __fmul_rn(of_row[slab][i / 2 % 2], col_scale), total);
        });
  }

 private:
  PYTK_DEVICE static int next(int slot) { return slot == Stages - 1 ? 0 : slot + 1; }

  PYTK_DEVICE static void fetch(const GemmGlobals& g, const TileWork& work, helper_state& state) {
    if (state.turn >= work.k_iters) return;
    const int lane = kittens::laneid();
#pragma unroll
    for (int slab = 0; slab < Tile::slabs; ++slab) {
      // A slab past the end of K sums to zero, so any scale of its own rows will do.
      const int group = min((work.k_begin + state.turn) * Tile::slabs + slab, g.k_groups - 1);
      fetch_rows(state.x[slab], g.x_groups, work.batch, group, work.row + lane, 32, work.end_row);
      fetch_rows(state.w[slab], g.w_groups, work.batch, group, work.col + min(lane, w_count - 1) * w_run, 32,
                 g.n);
    }
  }

  // It only starts the loads: nothing touches the bits until they are published.
  template <int Count>
  PYTK_DEVICE static void fetch_rows(uint32_t (&bits)[Count], const GroupFactors& from, int batch, int group,
                                     int first, int step, int rows) {
    const Factors& factors = from.factors;
    const int64_t base = batch * factors.batch_stride + group * from.k_stride;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const int row = min(first + i * step, rows - 1) >> from.row_shift;
      bits[i] = factors.data ? factor_bits(factors.data, factors.type, base + row * factors.row_stride)
                             : __float_as_uint(1.f);
    }
  }

  template <int Length, int Count>
  PYTK_DEVICE static void publish(float (&to)[Length], const uint32_t (&bits)[Count], DType type) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const int index = 32 * i + kittens::laneid();
      if (index < Length) to[index] = factor_value(bits[i], type);
    }
  }
};

}  // namespace pytk
