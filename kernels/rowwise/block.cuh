// Reductions over a block whose size is chosen at its launch.
#pragma once

#include "../abi/fused.h"
#include "../abi/test_hooks.h"
#include "../sm90/kittens.cuh"

namespace pytk {

// Each thread gets every warp's value, one in each lane, and zeros in the other lanes. A block calls it once
// for each type.
template <class T>
PYTK_DEVICE T from_each_warp(T value) {
  __shared__ T of_warp[most_row_threads / 32];
  if (kittens::laneid() == 0) of_warp[kittens::warpid()] = value;
  __syncthreads();
  return kittens::laneid() < blockDim.x / 32 - PYTK_HOOKED(leave_out_a_warp) ? of_warp[kittens::laneid()] : 0;
}

PYTK_DEVICE uint32_t block_max(uint32_t value) {
  return __reduce_max_sync(~0u, from_each_warp(__reduce_max_sync(~0u, value)));
}

PYTK_DEVICE float warp_sum(float value) {
#pragma unroll
  for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}

PYTK_DEVICE float block_sum(float value) { return warp_sum(from_each_warp(warp_sum(value))); }

}  // namespace pytk
