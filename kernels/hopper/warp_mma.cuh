#pragma once

#include "../abi/common.h"

namespace pytk {

// sums (16 x 8) += a (16 x 16) * b (16 x 8), from one warp's registers.
template <DType Type>
PYTK_DEVICE void warp_multiply_add(float (&sums)[4], const uint32_t (&a)[4], const uint32_t* b) {
#define PYTK_MMA(type)                                             \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "                  \
      "{%8, %9}, {%0, %1, %2, %3};"                                \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (Type == DType::fp16) {
    PYTK_MMA("f16");
  } else {
    PYTK_MMA("bf16");
  }
#undef PYTK_MMA
}

}  // namespace pytk
