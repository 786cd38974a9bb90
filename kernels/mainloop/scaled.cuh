// Promotion with group (1 x 128) and block (128 x 128) scales: each slab's sum is scaled as it joins the
// total.
//
// Producer warps leave the scales as fp32 in a ring beside the stages. A stage's own semaphores cover its
// slot of the ring.
//
// Operand a's rows each have their own scale. So do operand b's when the tile is swapped. Otherwise b is w
// and must have block scales, which makes the promotion one FMA an element.
#pragma once

#include <numeric>

#include "promoted.cuh"

namespace pytk {

template <class Tile, int Stages, bool Copied>
struct ScaleRing {
  static constexpr bool copies_scales = Copied;
  // Rows of w that are sure to share a scale, wherever the tile starts.
  static constexpr int w_run = Tile::swapped ? 1 : std::gcd(Tile::tile_n, scale_group);
  static constexpr int w_count = Tile::tile_n / w_run;

  struct alignas(Copied ? 128 : 16) SlabScales {
    float x[Tile::tile_m + Copied * scale_box_slack], w[w_count];
  };
  struct scratch_block {
    SlabScales ring[Stages][Tile::slabs];
  };

  PYTK_DEVICE static int next(int slot) { return slot == Stages - 1 ? 0 : slot + 1; }
};

// `Feed` is a ScaleRing with the helpers that fill it.
template <class Tile, class Feed>
struct ScaledMainloop : Feed {
  using promotion = PromotedMainloop<Tile>;
  using Feed::next, Feed::w_run;
  using typename Feed::scratch_block, typename Feed::SlabScales;
  static constexpr Accumulation accumulation = Accumulation::scaled;
  static constexpr bool frees_late = false, overwrites_sums = false;
  static constexpr int col_count = Tile::swapped ? Tile::cols / 4 : Feed::w_count;
  static constexpr int registers = promotion::registers + Tile::slabs * (col_count + 2);

  struct consumer_state {
    int slot = 0;
    int rows_before;  // in a slot, ahead of the tile's first
  };

  PYTK_DEVICE static void begin(const TileWork& work, consumer_state& state) {
    state.rows_before = Feed::copies_scales ? unsigned(work.row) % scale_box_slack : 0;
  }

  PYTK_DEVICE static void pass(consumer_state& state) { state.slot = next(state.slot); }

  template <class Release>
  PYTK_DEVICE static void step(typename Tile::sums& sums, typename Tile::operand_a a,
                               typename Tile::operand_b b, consumer_state& state,
                               const scratch_block& scratch, Release release_stage) {
    float of_row[Tile::slabs][2], of_col[Tile::slabs][col_count];
    const int row = state.rows_before + threadIdx.x / 32 * 16 + kittens::laneid() / 4,
              col = kittens::laneid() % 4 * 2;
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
    promotion::promote(sums, a, b, release_stage, [&](float total, float partial, int slab, int i) {
      const float col_scale = of_col[slab][Tile::swapped ? i / 4 * 2 + i % 2 : i / 4 * 8 / w_run];
      return __fmaf_rn(partial, __fmul_rn(of_row[slab][i / 2 % 2], col_scale), total);
    });
  }
};

}  // namespace pytk
