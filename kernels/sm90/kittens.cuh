// ThunderKittens' tiles, semaphores and hook arguments, with the few small helpers that every kernel here
// adds to them. Its driver comes in through kittens_driver.cuh.
#pragma once

#include <kittens.cuh>
#include <lcf/templates.cuh>

#include "../abi/gemm.h"

namespace pytk {

namespace lcf = kittens::prototype::lcf;

template <class T>
using complete_layout = kittens::prototype::complete_kittens_layout<typename T::layout>;

template <class T>
inline constexpr int block_threads = kittens::prototype::detail::NUM_THREADS_v<T>;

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

// kittens::warpid, through a shuffle. The compiler then knows that the whole warp agrees, and keeps what
// follows from it in uniform registers.
PYTK_DEVICE int uniform_warp_id() { return __shfl_sync(~0u, kittens::warpid(), 0); }

// Hides where a value came from. The compiler would otherwise save its register by working it out afresh in
// every turn of the K loop.
template <class Word>
PYTK_DEVICE void keep_in_register(Word& value) {
  asm volatile("" : "+r"(value));
}

// kittens::shared_allocator, with a shuffle that does for its base what the two functions above do.
class UniformAllocator {
 public:
  __device__ explicit UniformAllocator(void* start)
      : next_(__shfl_sync(~0u, aligned(shared_address(start)), 0)) {}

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

// kittens::group::sync, for warps that reach the barrier in different places. synccheck allows that only of
// the unaligned instruction.
template <int Warps, int Barrier>
PYTK_DEVICE void meet_unaligned() {
  asm volatile("barrier.sync %0, %1;" ::"n"(Barrier), "n"(32 * Warps) : "memory");
}

}  // namespace pytk
