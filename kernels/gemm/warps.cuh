// How a block's warps and registers are shared out. The consumers come first, then the loading warp, and then
// the helper warps of x's loader, of w's and of the main loop.
#pragma once

#include "part.cuh"

namespace pytk {

template <class Tile, class X, class W, class Mainloop>
struct WarpRoles {
  static constexpr int consumers = Tile::warps;
  static constexpr int helpers = X::helper_warps + W::helper_warps + Mainloop::helper_warps;
  static constexpr int helper_arrivals = X::helper_warps * X::arrivals_per_helper +
                                         W::helper_warps * W::arrivals_per_helper +
                                         Mainloop::helper_warps * Mainloop::arrivals_per_helper;

  // Large accumulators need registers that the producers must give up, which only whole warpgroups can do.
  static constexpr bool moves_registers =
      consumers > 8 || (consumers == 8 && Mainloop::registers >= 96) || helpers > 3;
  static constexpr int producers = moves_registers ? ceil_div(1 + helpers, 4) * 4 : 1 + helpers;

  // A thread of each warpgroup starts with an equal share of these. Registers come in eights.
  static constexpr int warpgroups = ceil_div(consumers + producers, 4),
                       pooled_registers = 512 / warpgroups / 8 * 8 * warpgroups;
  // Both are 0 where no registers move.
  static constexpr int producer_registers =
      moves_registers * std::max({consumers > 8 ? 32 : 40, X::helper_registers, W::helper_registers,
                                  Mainloop::helper_registers});
  static constexpr int consumer_registers =
      moves_registers *
      std::min(256, (pooled_registers - producers / 4 * producer_registers) / (consumers / 4) / 8 * 8);

  static_assert(!moves_registers || Tile::blocks_per_sm == 1,
                "a tile whose consumers take the producers' registers needs a whole SM");
  static_assert(!moves_registers || (producer_registers * warpgroups <= pooled_registers &&
                                     consumer_registers > Mainloop::registers),
                "the sums and the helper warps do not fit in the registers");
};

}  // namespace pytk
