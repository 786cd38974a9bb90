// Ordering between threads, blocks of a cluster and consecutive kernels.
#pragma once

#include "../abi/test_hooks.h"
#include "kittens.cuh"

namespace pytk {

PYTK_DEVICE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// The same shared-memory address in another block of the cluster.
PYTK_DEVICE uint32_t in_block(uint32_t address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Waits for every thread of the cluster that has not exited. Unlike ThunderKittens' cluster sync it publishes
// no writes, and so needs no fence.
PYTK_DEVICE void cluster_meet() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

PYTK_DEVICE void publish_semaphores() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Lanes whose rank is negative do nothing. ThunderKittens' remote arrival would need a branch for that, after
// which the compiler can no longer prove that the warp is converged.
PYTK_DEVICE void arrive_in_block(uint32_t semaphore, int rank) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ge.s32 p, %1, 0;\n@p mbarrier.arrive.shared::cluster.b64 _, [%0];\n}" ::"r"(
          in_block(semaphore, rank)),
      "r"(rank)
      : "memory");
}

// True in one lane of a converged warp, the same one each time.
PYTK_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}" : "=r"(elected));
  return elected;
}

// One lane arrives for its converged warp. racecheck credits only that lane's accesses, so a test can have
// all of them arrive.
inline constexpr int arrivals_per_warp = PYTK_HOOKED(every_lane_arrives) ? 32 : 1;

PYTK_DEVICE void arrive_as_warp(kittens::semaphore& semaphore) {
  if (arrivals_per_warp > 1 || elect_one()) kittens::arrive(semaphore);
}

// Orders this thread's ordinary shared-memory accesses before TMA's and wgmma's.
PYTK_DEVICE void fence_for_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Comes before TMA refills shared memory that threads have read with ordinary loads. Their arrival on a
// semaphore is not enough: TMA can overtake such a load, which then returns the next stage's data. One large
// GEMM in fifteen went wrong so.
PYTK_DEVICE void fence_before_refill() { fence_for_tma(); }

// Programmatic dependent launch: a kernel may start while the one before it still runs. Global memory may be
// prefetched into L2 before this call, but not read or written. The next kernel may start after it, so at
// most two overlap. Prefetching a dense w here gains 0.7 us at best, and loses up to 1.2 us, unless the same
// w is used again soon.
PYTK_DEVICE void follow_previous_kernel() {
  asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
}

// For a kernel that needs nothing of the one before it, which must itself have called the above. It calls
// that too before it ends, so that the next kernel waits for both.
PYTK_DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

}  // namespace pytk
