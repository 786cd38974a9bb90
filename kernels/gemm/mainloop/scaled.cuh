// Promotion with group (1 x 128) and block (128 x 128) scales: each slab's sum is scaled as it joins the
// total.
//
// Helper warps leave the scales as fp32 in a ring beside the stages, and a stage's own semaphores cover its
// scales. scale_readers.cuh and scale_copier.cuh each add such helpers to this base.
//
// With block scales on w, a thread has few products of scales, and the promotion is one FMA an element. Only
// a swapped tile can also take a scale for each row of w, which costs a product for each element.
#pragma once

#include <numeric>

#include "promoted.cuh"

namespace pytk {

// `ByTma` says that TMA fetches x's scales, and `WGroups` that each row of w may have its own.
template <class Tile, bool ByTma, bool WGroups>
struct ScaledMainloopBase : MainloopBase<Tile> {
  static_assert(Tile::swapped || !WGroups, "only a swapped tile takes a scale for each row of w");
  using promotion = PromotedMainloop<Tile>;
  static constexpr Accumulation accumulation = Accumulation::scaled;
  static constexpr Features supports = WGroups ? Feature::w_group_scales : 0;
  static constexpr int helper_registers = 56;

  // Rows of w that are sure to share a scale, wherever the tile starts. The ring holds one for each such run.
  static constexpr int w_run = WGroups ? 1 : std::gcd(Tile::tile_n / Tile::halves, scale_group);
  static constexpr int w_count = Tile::tile_n / w_run;
  // The up rows must start where a run does.
  static constexpr bool pairs_runs = Tile::gated && !WGroups;
  static constexpr int n_multiple = pairs_runs ? 2 * w_run : 1;

  static constexpr int col_count = Tile::swapped ? Tile::cols / 4 : w_count;
  static constexpr int registers = promotion::registers + Tile::slabs * (col_count + 2);

  struct alignas(ByTma ? 128 : 16) SlabScales {
    float x[Tile::tile_m + ByTma * scale_box_slack], w[w_count];
  };
  struct scratch_block {
    SlabScales ring[Tile::stages][Tile::slabs];
  };
  struct consumer_state {
    int stage = 0;
    // How many of x's scales lie in the ring ahead of the tile's first: a byte for each of the next four
    // slabs, after which they repeat.
    uint32_t leads;
  };

  PYTK_DEVICE static int next(int stage) { return stage == Tile::stages - 1 ? 0 : stage + 1; }

  // In a gated tile, runs of the gate's rows and of the up rows alternate.
  PYTK_DEVICE static constexpr int run_of_col(int col) {
    return pairs_runs ? col / (2 * w_run) * 2 + col / gate_run % 2 : col / w_run;
  }

  // A row of w in this run. Runs past the edge repeat the last row.
  PYTK_DEVICE static int row_of_run(const auto& c, int run) {
    const int col = pairs_runs ? run / 2 * 2 * w_run + run % 2 * gate_run : run * w_run;
    return Tile::w_row(min(c.task.col + col, c.shape.n - 1), c.shape.n);
  }

  PYTK_DEVICE static void begin(const auto& c, consumer_state& state) {
    state.leads = 0;
#pragma unroll
    for (int iter = 0; iter < ByTma * scale_box_slack; ++iter)
      state.leads |= first_scale(c, iter) % scale_box_slack << 8 * iter;
  }

  // The index in memory of x's scale for the tile's first row.
  PYTK_DEVICE static unsigned first_scale(const auto& c, int iter) {
    const KScales& x = c.params.x;
    return c.task.batch * unsigned(x.factors.batch_stride) + (c.task.k_begin + iter) * unsigned(x.k_stride) +
           c.task.row;
  }

  PYTK_DEVICE static void skip(consumer_state& state) { state.stage = next(state.stage); }

  // Holding these reads back until the wgmma had been issued measured no faster.
  PYTK_DEVICE static void step(const auto& c, consumer_state& state, typename Tile::sums& sums,
                               typename Tile::operand_a a, typename Tile::operand_b b, auto release) {
    float of_row[Tile::slabs][2], of_col[Tile::slabs][col_count];
    const int row = state.leads % 256 + threadIdx.x / 32 * 16 + kittens::laneid() / 4,
              col = kittens::laneid() % 4 * 2;
#pragma unroll
    for (int slab = 0; slab < Tile::slabs; ++slab) {
      const SlabScales& scales = c.scratch.ring[state.stage][slab];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        of_row[slab][i] = !Tile::swapped ? scales.x[row + 8 * i]
                          : WGroups      ? scales.w[row + 8 * i]
                                         : scales.w[run_of_col(16 * c.warp) + pairs_runs * i];
      }
#pragma unroll
      for (int i = 0; i < col_count; ++i)
        of_col[slab][i] = Tile::swapped ? scales.x[i / 2 * 8 + col + i % 2] : scales.w[i];
    }
    state.stage = next(state.stage);
    state.leads = ByTma ? __funnelshift_r(state.leads, state.leads, 8) : 0;
    promotion::promote(sums, a, b, release, [&](float total, float partial, int slab, int i) {
      const float col_scale = of_col[slab][Tile::swapped ? i / 4 * 2 + i % 2 : run_of_col(i / 4 * 8)];
      return __fmaf_rn(partial, __fmul_rn(of_row[slab][i / 2 % 2], col_scale), total);
    });
  }
};

}  // namespace pytk
