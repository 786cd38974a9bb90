// Which tile and which range of K a block takes next. Host code runs it too, so CI can test it.
//
// Clusters take patches of tiles in turn. Patches are numbered down a band of a few rows and then across,
// so that one wave covers a near-square region and shares its inputs in L2. Odd bands run right to left
// and so begin on the columns of w that the last band left there.
//
//     0  2  4  6
//     1  3  5  7
//    14 12 10  8
//    15 13 11  9
#pragma once

#include "../abi/common.h"
#include "divisor.h"

namespace pytk {

inline constexpr int max_cluster_size = 8;

// A cluster's blocks either form a grid, sharing w along M and x along N, or all split K.
struct ClusterShape {
  int m = 1, n = 1, k = 1;
  PYTK_SHARED int size() const { return m * n * k; }
  PYTK_SHARED bool multicasts() const { return m + n > 2; }
  bool operator==(const ClusterShape&) const = default;
};

// Of a block in its cluster's grid. Ranks run down first.
struct Seat {
  int down, across;
};

struct Task {
  int batch, tile_row, tile_col;
  int k_begin, k_iters;  // in stages; k_iters is 0 when no work is left
};

struct DenseSchedule {
  ClusterShape cluster;
  int clusters, patches, patch_cols, full_bands;
  int k_iters_each, k_iters_left_over;
  Divisor cluster_size, cluster_rows, per_batch, per_band, band_rows, last_band_rows;

  static DenseSchedule make(int batches, int tile_rows, int tile_cols, int k_iters, ClusterShape cluster,
                            int clusters, int band) {
    const int rows = ceil_div(tile_rows, cluster.m), cols = ceil_div(tile_cols, cluster.n);
    band = band < rows ? band : rows;
    return {.cluster = cluster,
            .clusters = clusters,
            .patches = batches * rows * cols,
            .patch_cols = cols,
            .full_bands = rows / band,
            .k_iters_each = k_iters / cluster.k,
            .k_iters_left_over = k_iters % cluster.k,
            .cluster_size = Divisor::of(cluster.size()),
            .cluster_rows = Divisor::of(cluster.m),
            .per_batch = Divisor::of(rows * cols),
            .per_band = Divisor::of(band * cols),
            .band_rows = Divisor::of(band),
            .last_band_rows = Divisor::of(rows % band ? rows % band : band)};
  }

  // A patch at the edge may hold a tile outside the matrix. Its block still loads its share for the others.
  PYTK_SHARED Task task(int block, int round) const {
    int rank = block;
    int index = round * clusters + cluster_size.split(rank);
    if (index >= patches) return {};
    const int batch = per_batch.split(index);
    const int band = per_band.split(index);
    int col = (band < full_bands ? Divisor(band_rows) : Divisor(last_band_rows)).split(index);
    if (band % 2) col = patch_cols - 1 - col;
    return task_in_patch(batch, band * band_rows.value + index, col, rank);
  }

  PYTK_SHARED Seat seat(int rank) const {
    int down = cluster.k > 1 ? 0 : rank;
    const int across = cluster_rows.split(down);
    return {down, across};
  }

  PYTK_SHARED Task task_in_patch(int batch, int row, int col, int rank) const {
    const int part = cluster.k > 1 ? rank : 0;
    const auto [down, across] = seat(rank);
    return {.batch = batch,
            .tile_row = row * cluster.m + down,
            .tile_col = col * cluster.n + across,
            .k_begin = part * k_iters_each + (part < k_iters_left_over ? part : k_iters_left_over),
            .k_iters = k_iters_each + (part < k_iters_left_over)};
  }
};

}  // namespace pytk
