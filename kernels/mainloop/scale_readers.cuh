// Three producer warps take turns to fill the ring of scales, whatever their strides and type. A warp starts
// its next reads as its turn ends, so their latency is hidden.
#pragma once

#include "../hopper/factors.cuh"
#include "../hopper/sync.cuh"
#include "scaled.cuh"

namespace pytk {

template <class Tile, int Stages>
struct ScaleReaders : ScaleRing<Tile, Stages, false> {
  using ring = ScaleRing<Tile, Stages, false>;
  using ring::next, ring::w_count, ring::w_run;
  using typename ring::scratch_block, typename ring::SlabScales;
  static constexpr int helper_warps = 3;
  // Reads queue behind the stages' own loads, so they start about as many stages early as there are, where
  // the helpers' registers allow.
  static constexpr int turn_stages = Tile::tile_m + w_count > 192 ? 1 : (Stages - 1) / 2;
  static constexpr int turn_slabs = turn_stages * Tile::slabs;

  // A lane's share of one operand's scales. Nothing touches the bits between `fetch` and `publish`, and spare
  // lanes repeat the last one's work. With a branch in `publish`, ptxas cannot tell that the old loads are
  // done, and makes w's new ones wait for x's.
  template <int Length>
  struct LaneScales {
    static constexpr int count = ceil_div(Length, 32);
    const char* rows[count];
    uint32_t bits[turn_slabs][count];

    PYTK_DEVICE static int place(int i) { return min(kittens::laneid(), Length - 1 - 32 * i) + 32 * i; }

    PYTK_DEVICE void aim(const GroupFactors& from, int batch, int first, int step, int limit) {
      const Factors& factors = from.factors;
#pragma unroll
      for (int i = 0; i < count; ++i) {
        const int row = min(first + place(i) * step, limit - 1) >> from.row_shift;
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
      for (int i = 0; i < count; ++i) to[place(i)] = select_factor_value(bits[slab][i], type);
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

 private:
  PYTK_DEVICE static void fetch(const GemmGlobals& g, const TileWork& work, helper_state& state) {
    if (state.turn >= work.k_iters) return;
    const int first_group = (work.k_begin + state.turn) * Tile::slabs;
    state.x.fetch(g.x_groups, first_group, g.k_groups);
    state.w.fetch(g.w_groups, first_group, g.k_groups);
  }
};

}  // namespace pytk
