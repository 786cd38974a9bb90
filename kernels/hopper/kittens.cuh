// The one place that includes ThunderKittens, and the names that differ between its versions.
#pragma once

// Its driver runs the small tiles, whose K loops are short. Unrolled, they only take longer to fetch.
#define CONSUMER_UNROLL
constexpr int CONSUMER_UNROLL_VALUE = 1;

#include <kittens.cuh>

// The driver picks a warp's role by `warpid()`, and finds this one first. The shuffle tells the compiler that
// the whole warp agrees, so descriptors and ring positions can stay in uniform registers.
namespace kittens::prototype::lcf {
__device__ __forceinline__ int warpid() { return __shfl_sync(~0u, kittens::warpid(), 0); }
}  // namespace kittens::prototype::lcf

#include <prototype.cuh>

#include "../abi/gemm.h"

namespace pytk {

namespace lcf = kittens::prototype::lcf;

// Rows of one slab of K, in the 128-byte swizzle. Only the element's size matters to the layout.
template <DType Type, int Rows>
using slab_tile = std::conditional_t<size_of(Type) == 1, kittens::st_fl8_e4m3<Rows, slab_bytes>,
                                     kittens::st_bf<Rows, slab_bytes / 2>>;

PYTK_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

PYTK_DEVICE int uniform_warp_id() { return lcf::warpid(); }

}  // namespace pytk
