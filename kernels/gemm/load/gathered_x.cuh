// A loader that takes each row of a tile from the row of x that a table names. TMA cannot, so two helper
// warps copy 16 bytes a thread, into the swizzle that TMA would give. Rows past the group's end keep stale
// values, whose results are never stored.
//
// These copies slow a GEMM that the tensor cores limit by a quarter or more, so it suits one that memory
// limits.
#pragma once

#include "../../abi/moe.h"
#include "../../sm90/cp_async.cuh"
#include "../../sm90/sync.cuh"
#include "../part.cuh"

namespace pytk {

template <class Tile>
struct GatheredXLoader : LoaderBase<Tile> {
  static_assert(Tile::slabs == 1 && Tile::tile_m % 16 == 0,
                "it needs one slab a stage, and 16 rows at a time");
  using params = GatheredXParams;
  static constexpr Side side = Side::x;
  static constexpr Features supports = Feature::gathered_x, demands = Feature::gathered_x;
  static constexpr OperandTraits traits{
      .format = plain_format, .variants = variant_bits(PlainVariant::k_major), .type = Tile::x_type};
  static constexpr int helper_warps = 2, helper_registers = 56, arrivals_per_helper = 32;
  // Eight lanes copy a row, so the helpers together take this many at a time.
  static constexpr int rows_at_once = 4 * helper_warps, copies = Tile::tile_m / rows_at_once;

  using stage = slab_tile<Tile::x_type, Tile::tile_m>;
  // The eight lanes hold their rows' sources between them, since the producer has few registers.
  struct producer_state {
    uint32_t sources[ceil_div(copies, 8)];
  };

  PYTK_DEVICE static void help_begin(const auto& c, producer_state& state, int helper) {
#pragma unroll
    for (int i = 0; i < ceil_div(copies, 8); ++i) {
      const int row = c.task.row + first_row(helper) + (8 * i + kittens::laneid() % 8) * rows_at_once;
      state.sources[i] = row < c.task.end_row ? __ldca(c.params.source_rows + row) : 0;
    }
  }

  PYTK_DEVICE static void help_load(const auto& c, producer_state& state, stage& to, int helper, int iter,
                                    kittens::semaphore& arrived) {
    const int row = first_row(helper), chunk = kittens::laneid() % 8;
    const int at = (c.task.k_begin + iter) * slab_bytes + 16 * chunk,
              rows = c.task.end_row - c.task.row - row;
    const int bytes = min(max(c.params.k_bytes - at, 0), 16);
    const char* from = c.params.data + (bytes ? at : 0);
    const uint32_t place = shared_address(&to) + row * slab_bytes + (chunk ^ row) * 16;
#pragma unroll
    for (int i = 0; i < copies; ++i) {
      const uint64_t source =
          __shfl_sync(~0u, state.sources[i / 8], i % 8 ^ PYTK_HOOKED(gather_another_row), 8);
      if (i * rows_at_once < rows)
        copy_async(place + i * rows_at_once * slab_bytes, from + source * c.params.row_bytes, bytes);
    }
    arrive_after_copies(arrived);
  }

  PYTK_DEVICE static auto operand(const auto&, Nothing&, const stage& from, int) {
    fence_for_tma();
    return SharedOperand<false>::of(&from);
  }

 private:
  PYTK_DEVICE static int first_row(int helper) { return 4 * helper + kittens::laneid() / 8; }
};

}  // namespace pytk
