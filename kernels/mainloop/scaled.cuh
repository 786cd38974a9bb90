// Promotion with group (1 x 128) and block (128 x 128) scales: each slab's sum is scaled as it joins the
// total.
//
// Three producer warps take turns to read scales, whatever their strides and type, and leave them as fp32 in
// a ring beside the stages. A warp starts its next reads as its turn ends, so their latency is hidden. The
// stage's own semaphores cover its slot of the ring.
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
  static constexpr bool frees_late = false;
  // Rows of w that are sure to share a scale, wherever the tile starts.
  static constexpr int w_run = Tile::swapped ? 1 : std::gcd(Tile::tile_n, scale_group);
  static constexpr int w_count = Tile::tile_n / w_run, col_count = Tile::swapped ? Tile::cols / 4 : w_count;
  // Reads queue behind the stages' own loads, so they start about as many stages early as there are, where
  // the helpers' registers allow.
  static constexpr int turn_stages = Tile::tile_m + w_count > 192 ? 1 : (Stages - 1) / 2;
  static constexpr int turn_slabs = turn_stages * Tile::slabs;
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

  // A lane's share of one operand's scales. Nothing touches the bits between `fetch` and `publish`, and spare
  // lanes repeat the last one's work. With a branch in `publish`, ptxas cannot tell that the old loads are
  // done, and makes w's new ones wait for x's.
  template <int Length>
  struct LaneScales {
    static_assert(Length < 32 || Length % 32 == 0);
    static constexpr int count = ceil_div(Length, 32);
    const char* rows[count];
    uint32_t bits[turn_slabs][count];

    PYTK_DEVICE static int lane() { return min(kittens::laneid(), Length - 1); }

    PYTK_DEVICE void aim(const GroupFactors& from, int batch, int first, int step, int limit) {
      const Factors& factors = from.factors;
#pragma unroll
      for (int i = 0; i < count; ++i) {
        const int row = min(first + (lane() + 32 * i) * step, limit - 1) >> from.row_shift;
        const int64_t index = batch * factors.batch_stride + row * factors.row_stride;
        rows[i] = static_cast<const char*>(factors.data) + index * size_of(factors.type);
        // An operand with no such scales has the type fp32, and keeps these.
#pragma unroll
        for (auto& slab : bits) slab[i] = __float_as_uint(1);
      }
    }

    // The type is chosen outside the loops. Chosen for each load, it would make each wait for the last.
    PYTK_DEVICE void fetch(const GroupFactors& from, int first_group, int groups) {
      if (!from.factors.data) return;
      if (from.factors.type == DType::fp32) {
        fetch_as<uint32_t>(from.k_stride, first_group, groups);
      } else {
        fetch_as<uint16_t>(from.k_stride, first_group, groups);
      }
    }

    template <class Bits>
    PYTK_DEVICE void fetch_as(int64_t k_stride, int first_group, int groups) {
#pragma unroll
      for (int slab = 0; slab < turn_slabs; ++slab) {
        // A slab past the end of K sums to zero, so any scale of its own rows will do.
        const int64_t index = min(first_group + slab, groups - 1) * k_stride;
#pragma unroll
        for (int i = 0; i < count; ++i)
          bits[slab][i] = load_bits(reinterpret_cast<const Bits*>(rows[i]) + index);
      }
    }

    PYTK_DEVICE void publish(float (&to)[Length], DType type, int slab) const {
#pragma unroll
      for (int i = 0; i < count; ++i) to[lane() + 32 * i] = select_factor_value(bits[slab][i], type);
    }
  };

  struct helper_state {
    int slot = 0, turn;
    LaneScales<Tile::tile_m> x;
    LaneScales<w_count> w;
  };

  PYTK_DEVICE static void help_begin(const GemmGlobals& g, const TileWork& work, helper_state& state,
                                     int helper) {
    state.turn = helper * turn_stages;
    state.x.aim(g.x_groups, work.batch, work.row, 1, work.end_row);
    state.w.aim(g.w_groups, work.batch, work.col, w_run, g.n);
    fetch(g, work, state);
  }

  // Every helper calls this for every stage, once the stage is free and before it arrives on it.
  PYTK_DEVICE static void help_load(const GemmGlobals& g, const TileWork& work, helper_state& state,
                                    scratch_block& scratch, int iter, kittens::semaphore& arrived) {
    const auto arrive = [&] {
      __syncwarp();
      if (elect_one()) kittens::arrive(arrived);
      state.slot = next(state.slot);
    };
    if (iter < state.turn) return arrive();
#pragma unroll
    for (int stage = 0; stage < turn_stages; ++stage) {
      const bool is_last = stage == turn_stages - 1;
      if (!is_last && iter != state.turn + stage) continue;
#pragma unroll
      for (int slab = 0; slab < Tile::slabs; ++slab) {
        SlabScales& to = scratch.ring[state.slot][slab];
        state.x.publish(to.x, g.x_groups.factors.type, stage * Tile::slabs + slab);
        state.w.publish(to.w, g.w_groups.factors.type, stage * Tile::slabs + slab);
      }
      arrive();
      if (!is_last) return;
    }
    state.turn += helper_warps * turn_stages;
    fetch(g, work, state);
  }

  PYTK_DEVICE static void pass(consumer_state& state) { state.slot = next(state.slot); }

  template <class Release>
  PYTK_DEVICE static void step(typename Tile::sums& sums, typename Tile::operand_a a,
                               typename Tile::operand_b b, consumer_state& state,
                               const scratch_block& scratch, Release release_stage) {
    float of_row[Tile::slabs][2], of_col[Tile::slabs][col_count];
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
    promotion::promote(sums, a, b, release_stage, [&](float total, float partial, int slab, int i) {
      const float col_scale = of_col[slab][Tile::swapped ? i / 4 * 2 + i % 2 : i / 4 * 8 / w_run];
      return __fmaf_rn(partial, __fmul_rn(of_row[slab][i / 2 % 2], col_scale), total);
    });
  }

 private:
  PYTK_DEVICE static int next(int slot) { return slot == Stages - 1 ? 0 : slot + 1; }

  PYTK_DEVICE static void fetch(const GemmGlobals& g, const TileWork& work, helper_state& state) {
    if (state.turn >= work.k_iters) return;
    const int first_group = (work.k_begin + state.turn) * Tile::slabs;
    state.x.fetch(g.x_groups, first_group, g.k_groups);
    state.w.fetch(g.w_groups, first_group, g.k_groups);
  }
};

}  // namespace pytk
