// Copies through the binding's exact (column, row, batch) tensor maps. ThunderKittens' own maps have no
// strides and round columns up, so a ragged K would read the next row. These clip at every edge.
#pragma once

#include "../abi/gemm_params.h"
#include "kittens.cuh"

namespace pytk::tma {

struct Corner {
  int col, row, batch;
};

// One thread calls each of these. ThunderKittens' own act on lane 0, while elect.sync, which the compiler
// knows to pick a single thread, may pick any.

PYTK_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Into L2, which every SM's writes pass through, so it is safe while the previous kernel still runs.
PYTK_DEVICE void prefetch_bytes(const void* from, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

PYTK_DEVICE void expect(kittens::semaphore& arrived, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&arrived)),
               "r"(bytes)
               : "memory");
}

// A `Multicast` box lands in each block that has a bit in `ranks`, and signals the semaphore there. A `Gated`
// map has two more axes, which the box spans.
template <bool Multicast, bool Gated = false>
PYTK_DEVICE void load(uint32_t to, const CUtensorMap& map, Corner at, L2Policy policy, uint32_t arrived,
                      uint16_t ranks = 0) {
#define PYTK_LOAD(axes, inner, multicast, mask)                                                              \
  asm volatile("cp.async.bulk.tensor." axes ".shared::cluster.global.mbarrier::complete_tx::bytes" multicast \
               ".L2::cache_hint [%0], [%1, {%2, " inner "%3, %4}], [%5]" mask ", %6;" ::"r"(to),             \
               "l"(&map), "r"(at.col), "r"(at.row), "r"(at.batch), "r"(arrived), "l"(uint64_t(policy)),      \
               "h"(ranks), "r"(0)                                                                            \
               : "memory")
  if constexpr (Multicast && Gated) {
    PYTK_LOAD("5d", "%8, %8, ", ".multicast::cluster", ", %7");
  } else if constexpr (Gated) {
    PYTK_LOAD("5d", "%8, %8, ", "", "");
  } else if constexpr (Multicast) {
    PYTK_LOAD("3d", "", ".multicast::cluster", ", %7");
  } else {
    PYTK_LOAD("3d", "", "", "");
  }
#undef PYTK_LOAD
}

PYTK_DEVICE void store(const CUtensorMap& map, Corner at, L2Policy policy, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3}], [%4], %5;" ::
          "l"(&map),
      "r"(at.col), "r"(at.row), "r"(at.batch), "r"(from), "l"(uint64_t(policy))
      : "memory");
}

// As `store`, but the box is added to what is there.
PYTK_DEVICE void add(const CUtensorMap& map, Corner at, L2Policy policy, uint32_t from) {
  asm volatile(
      "cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group.L2::cache_hint "
      "[%0, {%1, %2, %3}], [%4], %5;" ::"l"(&map),
      "r"(at.col), "r"(at.row), "r"(at.batch), "r"(from), "l"(uint64_t(policy))
      : "memory");
}

// The whole warp calls each of these, so they cover whichever lane was elected to store.

PYTK_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until every committed store has read its shared memory.
PYTK_DEVICE void wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  __syncwarp();
}

}  // namespace pytk::tma
