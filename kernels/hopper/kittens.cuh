// The one place that includes ThunderKittens, and the names that differ between its versions.
#pragma once

// Its driver runs the small tiles, whose K loops are short. Unrolled, they only take longer to fetch.
#define CONSUMER_UNROLL
constexpr int CONSUMER_UNROLL_VALUE = 1;

#include <kittens.cuh>

// The driver's unqualified names find these first. They mean what ThunderKittens' own do. Two go through
// a shuffle. The compiler then knows that the whole warp agrees and keeps what follows in uniform registers,
// and it cannot work the shared-memory base out afresh in every turn of the K loop.
namespace kittens::prototype::lcf {

__device__ __forceinline__ int warpid() { return __shfl_sync(~0u, kittens::warpid(), 0); }

class shared_allocator {
 public:
  __device__ explicit shared_allocator(void* start)
      : next_(__shfl_sync(~0u, aligned(uint32_t(__cvta_generic_to_shared(start))), 0)) {}

  template <class Block>
  __device__ Block& allocate() {
    Block* block = static_cast<Block*>(__cvta_shared_to_generic(next_));
    next_ += aligned(sizeof(Block));
    return *block;
  }
  template <class Block, size_t Count>
  __device__ auto& allocate() {
    return allocate<Block[Count]>();
  }

 private:
  __device__ static constexpr uint32_t aligned(uint32_t bytes) { return (bytes + 1023) & ~1023u; }
  uint32_t next_;
};

// Producers and consumers reach the driver's first barrier in different places, which synccheck allows only
// of the unaligned instruction.
template <int Warps>
struct group {
  __device__ __forceinline__ static void sync(int id) {
    if (id != 15) return kittens::group<Warps>::sync(id);
    asm volatile("barrier.sync 15, %0;" ::"n"(32 * Warps) : "memory");
  }
};

}  // namespace kittens::prototype::lcf

#include <lcf/lcf.cuh>

#include "../abi/gemm.h"

namespace pytk {

namespace lcf = kittens::prototype::lcf;

// ThunderKittens' tiles have a multiple of 16 rows, and the swizzle needs only eight.
template <int Rows>
struct alignas(128) odd_slab_tile {
  char rows[Rows][slab_bytes];
};

// Rows of one slab of K, in the 128-byte swizzle. Only the element's size matters to the layout.
template <DType Type, int Rows>
using slab_tile =
    std::conditional_t<Rows % 16 != 0, odd_slab_tile<Rows>,
                       std::conditional_t<size_of(Type) == 1, kittens::st_fl8_e4m3<Rows, slab_bytes>,
                                          kittens::st_bf<Rows, slab_bytes / 2>>>;

PYTK_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

PYTK_DEVICE int uniform_warp_id() { return lcf::warpid(); }

}  // namespace pytk
