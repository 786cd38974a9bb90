// Scales a tile in registers and stores it asynchronously, so the stores drain behind the next tile's wgmma.
// Each warp fills its own slots and the copy engine frees them. Warps never wait for each other.
#pragma once

#include "../hopper/sync.cuh"
#include "chunk.cuh"
#include "scaling.cuh"

namespace pytk {

template <class Tile, int Slots, class Scaler = Scaling<Tile>>
struct TileStoreEpilogue {
  // It must start on a multiple of 1024 bytes, where the swizzle does.
  struct scratch_block {
    alignas(16) char slots[Tile::warps][Slots][chunk_slot_bytes];
  };
  using scaling = Scaler;
  using values_type = Fragment<float, Tile::cols>;
  static constexpr FusedTraits fused{};
  static constexpr bool holds_whole_tile = false;

  // `at` is the warp's corner in the output, and lies inside it.
  PYTK_DEVICE static void finish(const GemmGlobals& g, const TileWork& work, int warp, tma::Corner at,
                                 typename Tile::sums& sums, const typename scaling::factors& factors,
                                 scratch_block& scratch) {
    if (g.groups.ends) at.batch = 0;
    values_type values;
    finish_from<0>(g, work, warp, at, sums, values, factors, shared_address(scratch.slots[warp]));
  }

  // Shared memory must outlive the stores that read it.
  PYTK_DEVICE static void drain() { tma::wait_for_store_reads(); }

 protected:
  static constexpr int slot_cols = chunk_slot_bytes / 16 / 2;  // of 16-bit outputs

  // Columns go out a slots' worth at a time, so the later ones are scaled while the earlier ones drain.
  template <int FirstCol>
  PYTK_DEVICE static void finish_from(const GemmGlobals& g, const TileWork& work, int warp, tma::Corner at,
                                      const typename Tile::sums& sums, values_type& values,
                                      const typename scaling::factors& factors, uint32_t slots) {
    constexpr int end_col = std::min(FirstCol + Slots * slot_cols, Tile::cols);
    // An int32 output takes integer sums as they are; the binding allows it no scale or bias.
    if (std::is_same_v<typename Tile::sum_type, int> && g.out.type == DType::int32) {
#pragma unroll
      for (int i = FirstCol / 2; i < end_col / 2; ++i) values.at[i] = __int_as_float(sums.at[i]);
    } else {
#pragma unroll
      for (int i = FirstCol / 2; i < end_col / 2; ++i) values.at[i] = sums.at[i];
      scaling::template apply<FirstCol, end_col>(g, factors, warp, values);
    }
    with_output_type(g.out.type, [&](auto type) {
      store<type.value, Tile::cols, FirstCol, end_col>(g, work, at, g.n, values, slots);
    });
    if constexpr (end_col < Tile::cols) finish_from<end_col>(g, work, warp, at, sums, values, factors, slots);
  }

  // The fence and the wait are slow, so all slots are filled and sent together.
  template <DType Type, int Cols, int FirstCol = 0, int EndCol = Cols>
  PYTK_DEVICE static void store(const GemmGlobals& g, const TileWork& work, tma::Corner at, int n,
                                const Fragment<float, Cols>& values, uint32_t slots) {
    using chunks = Chunks<size_of(Type), Cols, Tile::swapped>;
    const bool needs_help = work.blank | !chunks::can_copy(g, at, Tile::swapped ? Cols : 16,
                                                           Tile::swapped ? 16 : Cols, work.end_row);
#pragma unroll
    for (int first = FirstCol / chunks::width; first < ceil_div(EndCol, chunks::width); first += Slots) {
      const int end = min(first + Slots, ceil_div(EndCol, chunks::width));
      const tma::Corner corner = chunks::corner(at, first);
      if (first > 0 && (Tile::swapped ? corner.row >= work.end_row : corner.col >= n)) return;
      tma::wait_for_store_reads();
#pragma unroll
      for (int slot = 0; slot < Slots; ++slot) {
        if (first + slot < end)
          chunks::template stage<Type>(slots + slot * chunk_slot_bytes, values, first + slot);
      }
      fence_for_tma();
      __syncwarp();
      if (__builtin_expect(needs_help, false)) {
        chunks::store_near_edge(g, at, first, end, work.end_row, n, slots, work.blank);
      } else if (elect_one()) {
#pragma unroll
        for (int slot = 0; slot < Slots; ++slot) {
          if (first + slot < end)
            tma::store(g.out_map, chunks::corner(at, first + slot), g.out_policy,
                       slots + slot * chunk_slot_bytes);
        }
      }
      tma::end_store_group();
    }
  }
};

}  // namespace pytk
