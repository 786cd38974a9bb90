// Makes the blocks of a long GEMM start each wave together.
//
// The blocks of a wave share their inputs in L2 only while they are at about the same K. Left alone they
// drift apart, at once where a tile at the edge is quicker, and then each reads its inputs from device
// memory.
//
// No result depends on it. A block that waits in vain, as when another kernel holds some SMs, stops waiting.
#pragma once

#include "../../sm90/sync.cuh"
#include "../part.cuh"

namespace pytk {

template <class Scheduler>
struct Lockstep : Scheduler {
  static_assert(Scheduler::streams_k, "Lockstep shares the workspace and the token of StreamK");
  static constexpr bool keeps_lockstep = true;

  struct scratch_block : Scheduler::scratch_block {
    bool has_given_up;
  };

  PYTK_DEVICE static void before_loads(const auto& c) {
    if (__builtin_expect(c.round == 0 || c.round >= c.maps.lockstep_waves, true)) return;
    // Counting from the launch's token, what the workspace held before is unlikely to pass for progress.
    const uint32_t own = uint32_t(c.maps.token) + c.round;
    volatile uint32_t* progress = c.maps.progress;
    progress[blockIdx.x] = own;
    // A look takes about as long as a stage, so this is the time of one task.
    int looks = c.round > 1 && c.scratch.has_given_up ? 0 : c.task.k_iters;
    for (; looks > 0; --looks) {
      bool is_behind = false;
#pragma unroll 5
      for (int block = kittens::laneid(); block < gridDim.x; block += 32)
        is_behind |= progress[block] - own > 1;
      if (!__any_sync(~0u, is_behind)) break;
    }
    __syncwarp();
    if (elect_one()) c.scratch.has_given_up = looks == 0;
    __syncwarp();
  }
};

}  // namespace pytk
