// The schedule of a grouped GEMM, worked out on the device so that a captured graph follows new offsets.
//
// Patches are numbered group after group, and within a group as in a dense schedule. A warp looks at 32
// groups at a time and remembers where it got to. Each offset is first raised to the one before it and cut to
// the number of rows, so no offset can lead outside a tensor.
#pragma once

#include "../abi/gemm.h"

namespace pytk {

// The first of the 32 groups in view, with its first row and first patch.
struct GroupCursor {
  int group, row, patch;
};

struct GroupTask {
  Task task;  // tile_row counts from the group's first row
  int first_row, end_row;
};

template <class Combine>
PYTK_DEVICE int scan_warp(int value, Combine combine) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int earlier = __shfl_up_sync(~0u, value, step);
    if (threadIdx.x % 32 >= step) value = combine(value, earlier);
  }
  return value;
}

// The whole warp calls it, with rounds in order, in a cluster of at most two along M. The rows after the last
// offset are group `groups.count`.
template <int TileM>
PYTK_DEVICE GroupTask next_group_task(const Groups& groups, const DenseSchedule& dense, int rows,
                                      GroupCursor& cursor, int block, int round) {
  const int lane = threadIdx.x % 32;
  int rank = block;
  const int index = round * dense.clusters + dense.cluster_size.split(rank);
  const auto patch_rows = [&](int count) {
    return (ceil_div(count, TileM) + dense.cluster.m - 1) >> (dense.cluster.m - 1);
  };
  if (round == 0) cursor = {};
  while (cursor.group <= groups.count) {
    const int group = cursor.group + lane;
    const int offset = group < groups.count     ? __ldca(groups.ends + group * groups.stride)
                       : groups.zeroes_the_rest ? rows
                                                : 0;
    const int end = scan_warp(min(max(offset, cursor.row), rows), [](int a, int b) { return max(a, b); });
    const int before = __shfl_up_sync(~0u, end, 1), begin = lane ? before : cursor.row;
    const int patches = patch_rows(end - begin) * dense.patch_cols;
    const int through = cursor.patch + scan_warp(patches, [](int a, int b) { return a + b; });
    const int found = __popc(__ballot_sync(~0u, index >= through));
    if (found == 32) {
      cursor = {cursor.group + 32, __shfl_sync(~0u, end, 31), __shfl_sync(~0u, through, 31)};
      continue;
    }
    const int first_row = __shfl_sync(~0u, begin, found), end_row = __shfl_sync(~0u, end, found);
    int in_band = index - __shfl_sync(~0u, through - patches, found);
    const int band_row = dense.per_band.split(in_band) * dense.band_rows.value;
    const int height = min(dense.band_rows.value, patch_rows(end_row - first_row) - band_row);
    // The shuffle marks the quotient, which comes through the float unit, as the same in every lane.
    const int col = __shfl_sync(~0u, in_band / height, 0);
    return {dense.task_in_patch(cursor.group + found, band_row + in_band - col * height, col, rank),
            first_row, end_row};
  }
  return {};
}

}  // namespace pytk
