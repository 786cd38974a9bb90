#pragma once

#include "../abi/gemm.h"

namespace pytk {

// The base of a main loop that needs nothing but the stages' tiles.
struct UnaidedMainloop {
  static constexpr int helper_warps = 0;
  // Whether `step` leaves wgmma running, so that its release frees the stage before its own.
  static constexpr bool frees_late = false;
  // Whether a tile's first step ignores the sums, so that they need no zeroing.
  static constexpr bool overwrites_sums = false;
  static constexpr bool copies_scales = false;
  struct scratch_block {};
  struct consumer_state {};
  struct helper_state {};

  PYTK_DEVICE static void begin(const TileWork&, consumer_state&) {}
  PYTK_DEVICE static void pass(consumer_state&) {}
};

}  // namespace pytk
