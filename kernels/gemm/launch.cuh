// How a GEMM template is launched: the driver that suits its tile, its threads and its shared memory.
#pragma once

#include "../abi/description.h"
#include "../sm90/kittens_driver.cuh"
#include "../sm90/overlap_driver.cuh"

namespace pytk {

template <class Template>
struct GemmLaunch {
  static constexpr GemmTraits traits = Template::describe();
  static constexpr bool is_small = Template::is_small;
  // Promotion leaves so little slack that the loop's own bookkeeping shows unless it is unrolled. A loop that
  // decodes is long already.
  static constexpr int unroll = traits.accumulation == Accumulation::direct || traits.w.decoded
                                    ? 1
                                    : 4 * slab_bytes / (traits.tile_k * size_of(traits.x.type));
  using Driver = std::conditional_t<is_small, KittensDriver<Template>, OverlapDriver<Template, unroll>>;

  // An SM has 228 KB, of which each block pays 1 KB to the system. Static semaphores may take another.
  static constexpr bool fits =
      Template::NUM_BLOCKS * (Driver::shared_bytes + is_small * 1024 + 1024) <= 228 * 1024;

  static constexpr auto kernel() { return Driver::kernel(); }

  static constexpr KernelDescription describe() {
    static_assert(fits, "the stages and the output slots do not fit in shared memory");
    return {block_threads<Template>, Driver::shared_bytes, Template::NUM_BLOCKS, traits};
  }
};

// What a JIT unit of these templates holds as `pytk_description`. It also instantiates their kernels.
template <class... Templates>
constexpr auto describe_gemms() {
  return []<int... Index>(std::integer_sequence<int, Index...>) {
    (GemmLaunch<pytk_entry<Index, Templates>>::kernel(), ...);
    return GemmsDescription<sizeof...(Index)>{{unit_abi_version, sizeof...(Index)},
                                              {GemmLaunch<pytk_entry<Index, Templates>>::describe()...}};
  }(std::make_integer_sequence<int, sizeof...(Templates)>{});
}

}  // namespace pytk

// Makes a source file a JIT unit of these GEMM templates, among which the planner chooses at each call.
#define PYTK_GEMMS(...) \
  extern "C" __device__ const auto pytk_description = pytk::describe_gemms<__VA_ARGS__>()
