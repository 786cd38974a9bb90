// The tile scheduler of a weight gradient. Each batch is one group's matrix, and takes only that group's
// range of K; abi/k_groups.h has the layout. With no groups it is the dense scheduler.
#pragma once

#include "dense.cuh"

namespace pytk {

template <class Tile>
struct DenseOrKGroupedScheduler : DenseScheduler<Tile> {
  static_assert(Tile::tile_k == scale_group, "a stage must be one slab of 128, or it would hold two groups");
  using params = KGroupedParams;
  static constexpr Features supports = Feature::k_groups;

  PYTK_DEVICE static bool reads_memory(const auto& c) { return c.params.groups.ends; }

  PYTK_DEVICE static Task next(const auto& c, Nothing&, int round) {
    Task task = DenseScheduler<Tile>::task_of(c, blockIdx.x, round);
    if (!reads_memory(c) || task.k_iters == 0) return task;
    const KGroup group = c.params.groups[task.batch];
    // The shuffles tell the compiler that every lane has one result.
    task.k_begin = __shfl_sync(~0u, group.first_slab(), 0);
    task.k_iters = __shfl_sync(~0u, group.slabs() + PYTK_HOOKED(take_the_next_groups_slab), 0);
    return task;
  }
};

}  // namespace pytk
