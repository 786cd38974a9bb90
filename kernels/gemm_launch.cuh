// How a GEMM template is launched: the driver that suits its tile, its threads and its shared memory.
#pragma once

#include "abi/described.h"
#include "hopper/drivers.cuh"

namespace pytk {

template <class Template>
struct GemmLaunch {
  static constexpr GemmTraits traits = Template::traits;
  static constexpr bool is_small = Template::is_small;
  // Promotion leaves so little slack that the loop's own bookkeeping shows unless it is unrolled.
  static constexpr int unroll = traits.accumulation == Accumulation::direct
                                    ? 1
                                    : 4 * slab_bytes / (traits.tile_k * size_of(traits.x_type));
  using Driver = std::conditional_t<is_small, KittensDriver<Template>, OverlapDriver<Template, unroll>>;

  // An SM has 228 KB, of which each block pays 1 KB to the system. Static semaphores may take another.
  static constexpr bool fits =
      Template::NUM_BLOCKS * (Driver::shared_bytes + is_small * 1024 + 1024) <= 228 * 1024;

  static constexpr DescribedKernel describe() {
    static_assert(fits, "the stages and the output slots do not fit in shared memory");
    return {block_threads<Template>, Driver::shared_bytes, Template::NUM_BLOCKS, traits};
  }
};

}  // namespace pytk
