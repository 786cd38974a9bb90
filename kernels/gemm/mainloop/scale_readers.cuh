// Scales along K, whatever their strides and type. Three helper warps take turns to fill the ring. A warp
// starts its next reads as its turn ends, so their latency is hidden. It holds them in registers, which
// measured 4% faster than cp.async.
#pragma once

#include "../../sm90/factors.cuh"
#include "../../sm90/sync.cuh"
#include "scaled.cuh"

namespace pytk {

template <class Tile, bool WGroups>
struct ReadScalesMainloop : ScaledMainloopBase<Tile, false, WGroups> {
  using base = ScaledMainloopBase<Tile, false, WGroups>;
  using base::w_count;
  using params = KScalesParams;
  static constexpr int helper_warps = 3;
  // They hold scales across the scheduler's work, so they take a few more where the consumers can spare them.
  static constexpr int helper_registers =
      base::helper_registers + 8 * (Tile::warps <= 8 && base::registers < (Tile::swapped ? 200 : 168));
  // Reads queue behind the stages' own loads, so they start about as many stages early as there are, where
  // the helpers' registers allow.
  static constexpr int turn_stages = Tile::tile_m + w_count > 192 ? 1 : std::max(1, (Tile::stages - 1) / 2);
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

    // `row_at` gives the operand's row for each place in the ring.
    PYTK_DEVICE void locate(const KScales& from, int batch, auto row_at) {
      const Factors& factors = from.factors;
#pragma unroll
      for (int i = 0; i < count; ++i) {
        const int row = row_at(place(i)) >> from.row_shift;
        const int64_t index = batch * factors.batch_stride + row * factors.row_stride;
        rows[i] = static_cast<const char*>(factors.data) + index * size_of(factors.type);
        // An operand with no such scales has the type fp32, and keeps these.
#pragma unroll
        for (auto& slab : bits) slab[i] = __float_as_uint(1);
      }
    }

    // The type is chosen outside the loops. Chosen for each load, it would make each wait for the last.
    PYTK_DEVICE void fetch(const KScales& from, int first_slab, int slabs) {
      if (!from.factors.data) return;
      if (from.factors.type == DType::fp32) {
        fetch_as<uint32_t>(from.k_stride, first_slab, slabs);
      } else {
        fetch_as<uint16_t>(from.k_stride, first_slab, slabs);
      }
    }

    template <class Bits>
    PYTK_DEVICE void fetch_as(int64_t k_stride, int first_slab, int slabs) {
#pragma unroll
      for (int slab = 0; slab < turn_slabs; ++slab) {
        // A slab past the end of K sums to zero, so any scale of its own rows will do.
        const int64_t index =
            min(first_slab + slab, slabs - 1 - PYTK_HOOKED(repeat_a_slabs_scales)) * k_stride;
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

  struct producer_state {
    int stage = 0;
    int turn;  // the first iteration of this warp's next turn
    LaneScales<Tile::tile_m> x;
    LaneScales<w_count> w;
  };

  PYTK_DEVICE static void help_begin(const auto& c, producer_state& state, int helper) {
    state.turn = helper * turn_stages;
    state.x.locate(c.params.x, c.task.batch,
                   [&](int row) { return min(c.task.row + row, c.task.end_row - 1); });
    state.w.locate(c.params.w, c.task.batch, [&](int run) { return base::row_of_run(c, run); });
    fetch(c, state);
  }

  PYTK_DEVICE static void help_load(const auto& c, producer_state& state, Nothing&, int, int iter,
                                    kittens::semaphore& arrived) {
    const auto arrive = [&] {
      __syncwarp();
      arrive_as_warp(arrived);
      state.stage = base::next(state.stage);
    };
    if (iter < state.turn) return arrive();
#pragma unroll
    for (int stage = 0; stage < turn_stages; ++stage) {
      const bool is_last = stage == turn_stages - 1;
      if (!is_last && iter != state.turn + stage) continue;
#pragma unroll
      for (int slab = 0; slab < Tile::slabs; ++slab) {
        typename base::SlabScales& to = c.scratch.ring[state.stage][slab];
        state.x.publish(to.x, c.params.x.factors.type, stage * Tile::slabs + slab);
        state.w.publish(to.w, c.params.w.factors.type, stage * Tile::slabs + slab);
      }
      arrive();
      if (!is_last) return;
    }
    state.turn += helper_warps * turn_stages;
    fetch(c, state);
  }

 private:
  PYTK_DEVICE static void fetch(const auto& c, producer_state& state) {
    if (state.turn >= c.task.k_iters) return;
    const int first_slab = (c.task.k_begin + state.turn) * Tile::slabs;
    state.x.fetch(c.params.x, first_slab, c.params.slabs);
    state.w.fetch(c.params.w, first_slab, c.params.slabs);
  }
};

// It takes every kind of scale that its tile can.
template <class Tile>
using ScaledMainloop = ReadScalesMainloop<Tile, Tile::swapped>;

// Only for a w with block scales. A swapped tile then needs half as many products of scales.
template <class Tile>
using BlockScaledMainloop = ReadScalesMainloop<Tile, false>;

}  // namespace pytk
