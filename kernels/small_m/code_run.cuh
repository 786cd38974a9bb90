// Finding and loading a lane's stretch of a row.
#pragma once

#include "../abi/small_m.h"

namespace pytk {

// The codes and scales of `Blocks` neighbouring blocks. Two need 16-byte rows and an even number of blocks.
template <int Blocks>
struct CodeRun {
  uint32_t words[2 * Blocks], scales;

  // Codes pass through once, so they should not displace scales from L1.
  PYTK_DEVICE void load(const uint8_t* codes, const uint8_t* scale) {
    if constexpr (Blocks == 2) {
      asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                   : "l"(codes));
      asm volatile("ld.global.u16 %0, [%1];" : "=r"(scales) : "l"(scale));
    } else {
      asm volatile("ld.global.L1::no_allocate.v2.u32 {%0, %1}, [%2];"
                   : "=r"(words[0]), "=r"(words[1])
                   : "l"(codes));
      asm volatile("ld.global.u8 %0, [%1];" : "=r"(scales) : "l"(scale));
    }
  }
};

PYTK_DEVICE const uint8_t* batch_start(const ByteMatrices& matrices, uint32_t batch) {
  return matrices.data + batch * uint64_t(matrices.batch_stride);
}

PYTK_DEVICE const uint8_t* row_start(const ScaleBytes& scales, uint32_t batch, uint32_t row) {
  return batch_start(scales, batch) + row / 128 * scales.stride_of_128 + row / 32 % 4 * scales.stride_of_32 +
         row % 32 * uint64_t(scales.row_stride);
}

PYTK_DEVICE const uint8_t* scale_in(const uint8_t* row, const ScaleBytes& scales, uint32_t block) {
  return row + uint64_t{block / 4} * scales.slab_stride + block % 4;
}

}  // namespace pytk
