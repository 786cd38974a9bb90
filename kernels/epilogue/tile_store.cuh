// Scales a tile in registers and stores it asynchronously, so the stores drain behind the next tile's wgmma.
// Each warp fills its own ring of slots and the copy engine frees them. Warps never wait for each other.
#pragma once

#include "../hopper/sync.cuh"
#include "chunk.cuh"
#include "scaling.cuh"

namespace pytk {

template <class Tile, int Slots>
struct TileStoreEpilogue {
  // It must start on a multiple of 1024 bytes, where the swizzle does.
  struct scratch_block {
    alignas(16) char slots[Tile::warps][Slots][chunk_slot_bytes];
  };
  using values_type = Fragment<float, Tile::cols>;
  static constexpr FusedTraits fused{};

  PYTK_DEVICE static void prefetch(const GemmGlobals& g, const TileWork& work) {
    Scaling<Tile>::prefetch(g, work);
  }

  // `at` is the warp's corner in the output, and lies inside it.
  PYTK_DEVICE static void finish(const GemmGlobals& g, const TileWork& work, tma::Corner at,
                                 typename Tile::sums& sums, scratch_block& scratch) {
    auto& slots = scratch.slots[uniform_warp_id()];
    tma::wait_for_store_reads<0>();
    values_type values;
    // An int32 output takes integer sums as they are; the binding allows it no scale or bias.
    if (std::is_same_v<typename Tile::sum_type, int> && g.out.type == DType::int32) {
#pragma unroll
      for (int i = 0; i < values.size; ++i) values.at[i] = __int_as_float(sums.at[i]);
    } else {
#pragma unroll
      for (int i = 0; i < values.size; ++i) values.at[i] = sums.at[i];
      Scaling<Tile>::apply(g, at, values, slots[0]);
    }
    if (work.blank) values = {};
    if (g.groups.ends) at.batch = 0;
    with_output_type(g.out.type, [&](auto type) {
      store<type.value>(g, at, work.end_row, g.n, values, shared_address(slots));
    });
  }

  // Shared memory must outlive the stores that read it.
  PYTK_DEVICE static void drain() { tma::wait_for_store_reads<0>(); }

 protected:
  template <DType Type, int Cols>
  PYTK_DEVICE static void store(const GemmGlobals& g, tma::Corner at, int end_row, int n,
                                const Fragment<float, Cols>& values, uint32_t ring) {
    constexpr int width = chunk_width(Cols, size_of(Type));
    using chunk = Chunk<size_of(Type), width, Tile::swapped>;
#pragma unroll
    for (int index = 0; index < ceil_div(Cols, width); ++index) {
      // Where the tile is no multiple of the chunk, the last one overlaps its neighbour and repeats its
      // values.
      const int first_col = min(index * width, Cols - width);
      tma::Corner corner = at;
      (Tile::swapped ? corner.row : corner.col) += first_col;
      if (index > 0 && (Tile::swapped ? corner.row >= end_row : corner.col >= n)) return;
      const uint32_t slot = ring + index % Slots * chunk_slot_bytes;
      if (index >= Slots) tma::wait_for_store_reads<Slots - 1>();
      chunk::template stage<Type>(slot, values, first_col);
      fence_for_tma();
      __syncwarp();
      // The copy engine clips at the matrix's last row, but knows nothing of a group's.
      if (corner.col + chunk::out_cols > g.out.tma_cols ||
          (end_row < g.m && corner.row + chunk::out_rows > end_row)) {
        chunk::store_by_hand(g.out, corner, end_row, n, slot);
      } else if (elect_one()) {
        tma::store(g.out_map, corner, g.out_policy, slot);
      }
      tma::end_store_group();
    }
  }
};

}  // namespace pytk
