// ThunderKittens' own load-compute-finish driver, which runs the small tiles.
#pragma once

#include "kittens.cuh"

// Small tiles' K loops are short. Unrolled, they only take longer to fetch.
#define CONSUMER_UNROLL
constexpr int CONSUMER_UNROLL_VALUE = 1;

// The driver's unqualified names find these before ThunderKittens' own. kittens.cuh says why each is better.
namespace kittens::prototype::lcf {

PYTK_DEVICE int warpid() { return pytk::uniform_warp_id(); }

using shared_allocator = pytk::UniformAllocator;

template <int Warps>
struct group {
  // Barrier 15 is the driver's first, where producers and consumers meet.
  PYTK_DEVICE static void sync(int id) {
    id == 15 ? pytk::meet_unaligned<Warps, 15>() : kittens::group<Warps>::sync(id);
  }
};

}  // namespace kittens::prototype::lcf

#include <lcf/lcf.cuh>

namespace pytk {

// It puts the finish block at the end of the memory that the template states, over the last stages, so the
// template is told exactly how much it has.
template <class T>
struct KittensDriver {
  using layout = complete_layout<T>;
  static constexpr int alignment_slack = 1024 + 16;
  static constexpr int shared_bytes =
      sizeof(typename layout::scratch_alloc_block_t) + alignment_slack +
      std::max(T::INPUT_PIPE_STAGES * sizeof(typename layout::input_alloc_block_t),
               sizeof(typename layout::finish_block_t) + 1024);

  struct sized : T {
    static constexpr int MAX_SHARED_MEMORY = T::NUM_BLOCKS * shared_bytes + 1024;
  };
  static constexpr auto kernel() { return lcf::kernel<sized>; }
};

}  // namespace pytk
