#pragma once

#include "kittens.cuh"

namespace pytk {

// sums (16 x 8) += a (16 x 16) * b (16 x 8), from one warp's registers. It is ThunderKittens' mma.sync, for
// operands that are held as words and are half as wide as its narrowest tile.
template <DType Type>
PYTK_DEVICE void warp_multiply_add(float (&sums)[4], const uint32_t (&a)[4], const uint32_t* b) {
  using pair = std::conditional_t<Type == DType::fp16, kittens::half_2, kittens::bf16_2>;
  const auto of = [](const uint32_t& word) { return reinterpret_cast<const pair&>(word); };
  float2 upper{sums[0], sums[1]}, lower{sums[2], sums[3]};
  kittens::hmma16816(upper, lower, of(a[0]), of(a[1]), of(a[2]), of(a[3]), of(b[0]), of(b[1]), upper, lower);
  sums[0] = upper.x, sums[1] = upper.y, sums[2] = lower.x, sums[3] = lower.y;
}

}  // namespace pytk
