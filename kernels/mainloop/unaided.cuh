#pragma once

#include "../hopper/sync.cuh"

namespace pytk {

// The base of a main loop that needs nothing but the stages' tiles. Any spare producer warps still arrive on
// each stage, so that the ring can never lap one of them.
struct UnaidedMainloop {
  static constexpr int helper_warps = 0;
  // Whether `step` leaves wgmma running, so that its release frees the stage before its own.
  static constexpr bool frees_late = false;
  struct scratch_block {};
  struct consumer_state {};
  struct helper_state {};

  PYTK_DEVICE static void pass(consumer_state&) {}
  PYTK_DEVICE static void help_begin(const GemmGlobals&, const TileWork&, helper_state&, int) {}
  PYTK_DEVICE static void help_load(const GemmGlobals&, const TileWork&, helper_state&, scratch_block&, int,
                                    kittens::semaphore& arrived) {
    if (elect_one()) kittens::arrive(arrived);
  }
};

}  // namespace pytk
