// Where a block's rows of a dense operand come from, for one task.
#pragma once

#include "../hopper/tma.cuh"

namespace pytk {

struct TileSource {
  const CUtensorMap* map;
  int row;
  int skip;         // rows of the tile that the other block of a pair loads, before this block's
  int bytes_saved;  // of a stage, by the edge's shorter box

  // A pair's block whose tile lies outside the matrix loads the last one again.
  PYTK_DEVICE static TileSource of(const InputMaps& maps, const Input& input, int row, bool shared) {
    const bool is_edge = row >= input.last_tile_row && input.edge_bytes_saved;
    const int skip = shared && blockIdx.x % 2 ? (is_edge ? input.edge_box_rows : input.box_rows) : 0;
    return {is_edge ? &maps.edge : &maps.whole, min(row, input.last_tile_row), skip,
            is_edge ? input.edge_bytes_saved : 0};
  }

  PYTK_DEVICE static void prefetch(const InputMaps& maps, const Input& input) {
    tma::prefetch_map(maps.whole);
    if (input.edge_bytes_saved) tma::prefetch_map(maps.edge);
  }
};

}  // namespace pytk
