// Where a block's rows of a dense operand come from, for one task.
#pragma once

#include "../hopper/sync.cuh"
#include "../hopper/tma.cuh"

namespace pytk {

struct TileSource {
  const CUtensorMap* map;
  int row;
  int skip;         // rows of the tile before the box that this block loads for all who share it
  int bytes_saved;  // of a stage, by the edge's shorter box
  uint16_t ranks;   // that share it

  // A block whose tile lies outside the matrix loads the last one again. Where the sharers do not divide the
  // tile, the last boxes overlap.
  template <int TileRows>
  PYTK_DEVICE static TileSource of(const InputMaps& maps, const Input& input, int row, int turn,
                                   int first_rank) {
    const bool is_edge = row >= input.last_tile_row && input.edge_bytes_saved;
    const int box = is_edge ? input.edge_box_rows : input.box_rows;
    return {is_edge ? &maps.edge : &maps.whole, min(row, input.last_tile_row),
            min(turn * box, TileRows - box), is_edge ? input.edge_bytes_saved : 0,
            uint16_t(input.sharers << first_rank)};
  }

  template <int TileRows>
  PYTK_DEVICE static TileSource of_x(const GemmGlobals& g, const TileWork& work) {
    const Seat seat = g.schedule.seat(cluster_rank());
    return of<TileRows>(g.x_maps, g.x, work.row, seat.across, seat.down);
  }

  template <int TileRows>
  PYTK_DEVICE static TileSource of_w(const GemmGlobals& g, const TileWork& work) {
    const Seat seat = g.schedule.seat(cluster_rank());
    return of<TileRows>(g.w_maps, g.w, work.col, seat.down, seat.across * g.schedule.cluster.m);
  }

  PYTK_DEVICE static void prefetch(const InputMaps& maps, const Input& input) {
    tma::prefetch_map(maps.whole);
    if (input.edge_bytes_saved) tma::prefetch_map(maps.edge);
  }
};

}  // namespace pytk
