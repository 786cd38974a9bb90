// The tile scheduler of a grouped GEMM. It reads the offsets on the device, so a captured graph follows new
// ones.
//
// Patches are numbered group after group, and within a group in the dense order. A warp looks at 32 groups at
// a time and remembers where it got to. Each offset is first raised to the one before it and clamped to the
// number of rows, so no offset can lead outside a tensor.
#pragma once

#include "../part.cuh"

namespace pytk {

template <class Combine>
PYTK_DEVICE int scan_warp(int value, Combine combine) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int earlier = __shfl_up_sync(~0u, value, step);
    if (threadIdx.x % 32 >= step) value = combine(value, earlier);
  }
  return value;
}

// It runs in clusters of at most two along M.
template <class Tile>
struct GroupedScheduler : SchedulerBase<Tile> {
  using params = GroupedParams;
  static constexpr Features supports = Feature::groups, demands = Feature::groups;

  // The first of the 32 groups in view, with its first row and first patch.
  struct cursor {
    int group, row, patch;
  };

  PYTK_DEVICE static bool reads_memory(const auto&) { return true; }

  PYTK_DEVICE static Task next(const auto& c, cursor& at, int round) {
    const GroupTile found = find(c, at, round);
    return task_of(found, found.tile.batch == c.params.groups.count);
  }

 protected:
  struct GroupTile {
    TileIndex tile;  // its row counts from the group's first
    int first_row, end_row;
  };

  // A blank task still takes one stage, since a task with none would end the block's work.
  PYTK_DEVICE static Task task_of(const GroupTile& found, bool blank) {
    const auto& [tile, first_row, end_row] = found;
    return {.batch = tile.batch - blank,
            .row = first_row + tile.row * Tile::tile_m,
            .col = tile.col * Tile::tile_n,
            .end_row = end_row,
            .k_begin = tile.k_begin,
            .k_iters = blank ? 1 : tile.k_iters,
            .blank = blank};
  }

  // The rows after the last offset are group `groups.count`.
  PYTK_DEVICE static GroupTile find(const auto& c, cursor& at, int round) {
    const Groups& groups = c.params.groups;
    const TileOrder& order = c.params.order;
    const Cluster& cluster = c.shape.cluster;
    const int lane = threadIdx.x % 32, rows = c.shape.m;
    int rank = blockIdx.x;
    const int index = round * order.clusters + cluster.blocks.split(rank);
    const auto patch_rows = [&](int count) {
      return (ceil_div(count, Tile::tile_m) + cluster.m - 1) >> (cluster.m - 1);
    };
    if (round == 0) at = {};
    while (at.group <= groups.count) {
      const int group = at.group + lane;
      const int offset = group < groups.count     ? __ldca(groups.ends + group * groups.stride)
                         : groups.zeroes_the_rest ? rows
                                                  : 0;
      const int end = scan_warp(min(max(offset, at.row), rows), [](int a, int b) { return max(a, b); });
      const int before = __shfl_up_sync(~0u, end, 1), begin = lane ? before : at.row;
      const int patches = patch_rows(end - begin) * order.patch_cols;
      const int through = at.patch + scan_warp(patches, [](int a, int b) { return a + b; });
      const int found = __popc(__ballot_sync(~0u, index >= through));
      if (found == 32) {
        at = {at.group + 32, __shfl_sync(~0u, end, 31), __shfl_sync(~0u, through, 31)};
        continue;
      }
      const int first_row = __shfl_sync(~0u, begin, found), end_row = __shfl_sync(~0u, end, found);
      int in_band = index - __shfl_sync(~0u, through - patches, found);
      const int band_row = order.per_band.split(in_band) * order.band_rows.value;
      const int height = min(order.band_rows.value, patch_rows(end_row - first_row) - band_row);
      // The division runs on the float unit. The shuffle tells the compiler that every lane has one result.
      const int col = __shfl_sync(~0u, in_band / height, 0);
      return {order.tile_in_patch(cluster, at.group + found, band_row + in_band - col * height, col, rank),
              first_row, end_row};
    }
    return {};
  }
};

// It serves both kinds of call, so that the catalog need not hold each kernel twice.
template <class Tile>
struct DenseOrGroupedScheduler : GroupedScheduler<Tile> {
  using grouped = GroupedScheduler<Tile>;
  static constexpr Features demands = 0;

  PYTK_DEVICE static bool reads_memory(const auto& c) { return c.params.groups.ends; }

  PYTK_DEVICE static Task next(const auto& c, typename grouped::cursor& at, int round) {
    const Groups& groups = c.params.groups;
    const auto found = groups.ends
                           ? grouped::find(c, at, round)
                           : typename grouped::GroupTile{
                                 c.params.order.tile(c.shape.cluster, blockIdx.x, round), 0, c.shape.m};
    return grouped::task_of(found, groups.ends && found.tile.batch == groups.count);
  }
};

}  // namespace pytk
