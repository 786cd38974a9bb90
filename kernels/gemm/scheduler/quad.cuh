// Four of a thread's sums, as they travel between blocks that share a tile's K.
#pragma once

#include <bit>

#include "../tile.cuh"

namespace pytk {

// A vector access puts its first value in an even register, as wgmma does. `Promoted` swaps neighbours, so
// that a promoted total and its partial sum lie in different register banks and add at full rate.
template <class T>
struct alignas(16) Quad {
  T at[4];

  template <bool Promoted>
  PYTK_DEVICE static uint4 bits_of(const T* four) {
    const auto word = [&](int i) { return std::bit_cast<uint32_t>(T{four[i ^ Promoted]}); };
    return {word(0), word(1), word(2), word(3)};
  }

  template <bool Promoted>
  PYTK_DEVICE void add_to(T* four) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) four[i] += at[i ^ Promoted];
  }
};

}  // namespace pytk
