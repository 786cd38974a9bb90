// Sorts pairs by expert, in one launch and with no memory to clear.
//
// The grid is one cluster. Each block counts a range of the pairs, reads the others' counts from their shared
// memory, and places its range. An expert's rows come in no fixed order. That changes no result, since the
// layer's GEMMs are batch invariant.
#pragma once

#include "../gemm/scheduler/grouped.cuh"
#include "../sm90/sync.cuh"
#include "choices.cuh"

namespace pytk {

// Calls visit(pair, expert) for a range of pairs. The loads of several are in flight together.
template <class Visit>
PYTK_DEVICE void for_each_pair(const Choices& choices, int begin, int end, Visit visit) {
  constexpr int at_once = 8;
  for (int first = begin + threadIdx.x; first < end; first += at_once * sort_threads) {
    int experts[at_once];
    find_experts<true>(experts, choices, first, sort_threads);
#pragma unroll
    for (int i = 0; i < at_once; ++i) {
      if (first + i * sort_threads < end) visit(first + i * sort_threads, experts[i]);
    }
  }
}

// The sum of `value` over this thread and all before it, and over the whole block.
PYTK_DEVICE int2 scan_block(int value) {
  __shared__ int of_warp[sort_threads / 32];
  const auto add = [](int a, int b) { return a + b; };
  const int lane = kittens::laneid(), warp = kittens::warpid(), in_warp = scan_warp(value, add);
  if (lane == 31) of_warp[warp] = in_warp;
  __syncthreads();
  const int sum = of_warp[lane];
  __syncthreads();
  return {in_warp + __reduce_add_sync(~0u, lane < warp ? sum : 0), __reduce_add_sync(~0u, sum)};
}

// Every thread calls it with an expert's rows. It returns the number of bundles so far.
PYTK_DEVICE int list_bundles(Bundle* bundles, int listed, int expert, int first_row, int count) {
  const int own = ceil_div(count, bundle_rows);
  const int2 sums = scan_block(own);
  for (int i = 0; i < own; ++i) {
    const int done = i * bundle_rows;
    bundles[listed + sums.x - own + i] = {expert, first_row + done, min(bundle_rows, count - done)};
  }
  return listed + sums.y;
}

// Turns every block's counts into the row of this block's first pair, for each expert.
PYTK_DEVICE void find_first_rows(const SortGlobals& g, const int* counts, int* first_rows) {
  const bool lists = g.bundles && blockIdx.x == 0;
  int listed = 0;
  for (int first = 0, rows = 0; first < g.choices.experts; first += sort_threads) {
    const int expert = first + threadIdx.x;
    const bool exists = expert < g.choices.experts;
    int before = 0, count = 0;
#pragma unroll
    for (int block = 0; block < max_cluster_size; ++block) {
      const int own = exists && block < gridDim.x
                          ? *static_cast<const int*>(__cluster_map_shared_rank(counts + expert, block))
                          : 0;
      count += own, before += block < blockIdx.x ? own : 0;
    }
    const int padded = (count + g.padding - 1) & -g.padding;
    const int2 sums = scan_block(padded);
    const int end = rows + sums.x;
    rows += sums.y;
    if (exists) first_rows[expert] = end - padded + before;
    if (lists) listed = list_bundles(g.bundles, listed, expert, end - padded, count);
    if (!exists || blockIdx.x > 0) continue;
    g.ends[expert] = end;
    for (int row = end - padded + count; g.token_of_row && row < end; ++row) g.token_of_row[row] = 0;
  }
  for (int at = listed + threadIdx.x; lists && at < g.most_bundles; at += sort_threads) g.bundles[at] = {};
}

__global__ __launch_bounds__(sort_threads) void sort_pairs(const __grid_constant__ SortGlobals g) {
  extern __shared__ int counts[];
  const Choices& choices = g.choices;
  int* next_rows = counts + choices.experts;
  for (int at = threadIdx.x; at < choices.experts; at += sort_threads) counts[at] = 0;
  const int share = ceil_div<int>(choices.pairs, gridDim.x), begin = blockIdx.x * share,
            end = min(begin + share, choices.pairs);
  const auto meet = [] { gridDim.x > 1 ? kittens::tma::cluster::sync() : __syncthreads(); };
  __syncthreads();
  if (g.follows_quantizer) {
    let_next_kernel_start();
  } else {
    follow_previous_kernel();
  }
  // A thread keeps its first pair's expert, which in most calls is its only one.
  int own[1];
  find_experts<true>(own, choices, begin + threadIdx.x, 0);
  const auto visit_pairs = [&](auto visit) {
    if (begin + threadIdx.x < end) visit(begin + threadIdx.x, own[0]);
    for_each_pair(choices, begin + sort_threads, end, visit);
  };
  visit_pairs([&](int, int expert) {
    if (expert >= 0) atomicAdd(counts + expert, 1);
  });
  meet();
  find_first_rows(g, counts, next_rows);
  meet();
  visit_pairs([&](int pair, int expert) {
    const int row = g.row_of_pair[pair] = expert < 0 ? -1 : atomicAdd(next_rows + expert, 1);
    if (row >= 0 && g.token_of_row)
      g.token_of_row[row] = choices.top_k.split(pair) >> PYTK_HOOKED(sort_the_wrong_token);
  });
  // The next kernel waits only for this one.
  if (g.follows_quantizer) follow_previous_kernel();
}

}  // namespace pytk
