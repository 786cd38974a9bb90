// The tile scheduler of a dense GEMM, or of a batch of them.
#pragma once

#include "../part.cuh"

namespace pytk {

template <class Tile>
struct DenseScheduler : SchedulerBase<Tile> {
  using params = DenseParams;

  PYTK_DEVICE static Task next(const auto& c, Nothing&, int round) { return task_of(c, blockIdx.x, round); }

  PYTK_DEVICE static Task task_of(const auto& c, int block, int round) {
    const TileIndex tile = c.params.order.tile(c.shape.cluster, block, round);
    return {.batch = tile.batch,
            .row = tile.row * Tile::tile_m,
            .col = tile.col * Tile::tile_n,
            .end_row = c.shape.m,
            .k_begin = tile.k_begin,
            .k_iters = tile.k_iters};
  }
};

}  // namespace pytk
