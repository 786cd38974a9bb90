// The order in which clusters take tiles. Host code runs it too, so CI can test it.
//
// A patch is the tiles that one cluster takes at once. Patches are numbered down a band of a few rows and
// then across, so that one wave covers a near-square region and shares its inputs in L2. Odd bands run right
// to left and so begin on the columns of w that the last band left there.
//
//     0  2  4  6
//     1  3  5  7
//    14 12 10  8
//    15 13 11  9
#pragma once

#include "../../abi/gemm.h"

namespace pytk {

// A task, counted in tiles.
struct TileIndex {
  int batch, row, col;
  int k_begin, k_iters;  // in stages; k_iters is 0 when no work is left
};

struct TileOrder {
  int clusters, patches, patch_cols, full_bands;
  int k_iters_each, k_iters_left_over;
  Divisor per_batch, per_band, band_rows, last_band_rows;

  static TileOrder make(int batches, int tile_rows, int tile_cols, int k_iters, ClusterShape cluster,
                        int clusters, int band) {
    const int rows = ceil_div(tile_rows, cluster.m), cols = ceil_div(tile_cols, cluster.n);
    band = band < rows ? band : rows;
    return {.clusters = clusters,
            .patches = batches * rows * cols,
            .patch_cols = cols,
            .full_bands = rows / band,
            .k_iters_each = k_iters / cluster.k,
            .k_iters_left_over = k_iters % cluster.k,
            .per_batch = Divisor::of(rows * cols),
            .per_band = Divisor::of(band * cols),
            .band_rows = Divisor::of(band),
            .last_band_rows = Divisor::of(rows % band ? rows % band : band)};
  }

  // A patch at the edge may hold a tile outside the matrix. Its block still loads its share for the others.
  PYTK_SHARED TileIndex tile(const Cluster& cluster, int block, int round) const {
    int rank = block;
    int index = round * clusters + cluster.blocks.split(rank);
    if (index >= patches) return {};
    const int batch = per_batch.split(index);
    const int band = per_band.split(index);
    int col = (band < full_bands ? Divisor(band_rows) : Divisor(last_band_rows)).split(index);
    if (band % 2) col = patch_cols - 1 - col;
    return tile_in_patch(cluster, batch, band * band_rows.value + index, col, rank);
  }

  PYTK_SHARED TileIndex tile_in_patch(const Cluster& cluster, int batch, int row, int col, int rank) const {
    const int split = cluster.k > 1 ? rank : 0;
    const auto [down, across] = cluster.position(rank);
    return {.batch = batch,
            .row = row * cluster.m + down,
            .col = col * cluster.n + across,
            .k_begin = split * k_iters_each + (split < k_iters_left_over ? split : k_iters_left_over),
            .k_iters = k_iters_each + (split < k_iters_left_over)};
  }
};

}  // namespace pytk
