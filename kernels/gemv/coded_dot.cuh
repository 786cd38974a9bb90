// Dot products with an NVFP4 vector. Doubled, every code is an integer, so dp4a sums a block exactly and the
// two scales are applied once for 16 values.
#pragma once

#include "run.cuh"

namespace pytk {

template <int Blocks>
class CodedDot {
 public:
  static constexpr int blocks = Blocks, vector_block_bytes = nvfp4_block / 2;
  // For two blocks, 28 warps an SM were 10% faster on an H200 than 20 with every load in flight.
  static constexpr int registers = Blocks == 2 ? 72 : gemv_registers;
  static constexpr float factor = 0.25f;

  struct Vector : CodeRun<Blocks> {
    PYTK_DEVICE void load(const uint8_t* codes, const uint8_t* scale, bool inside) {
      CodeRun<Blocks>::load(codes, scale);
      if (!inside) this->scales = 0;
    }
  };

  PYTK_DEVICE void add(const CodeRun<Blocks> (&rows)[gemv_rows], const Vector& vector) {
    int plus[4 * Blocks], minus[4 * Blocks];
#pragma unroll
    for (int i = 0; i < 4 * Blocks; ++i) {
      const uint32_t up = positives(vector.words[i / 2], i % 2), down = negatives(vector.words[i / 2], i % 2);
      plus[i] = subtract_bytes(up, down), minus[i] = subtract_bytes(down, up);
    }
    const float2 vector_scales = widen(vector.scales);
#pragma unroll
    for (int row = 0; row < gemv_rows; ++row) {
      const float2 scales = widen(rows[row].scales);
#pragma unroll
      for (int block = 0; block < Blocks; ++block) {
        int sum = __float_as_int(integer_offset);
#pragma unroll
        for (int i = 4 * block; i < 4 * block + 4; ++i) {
          sum = __dp4a(positives(rows[row].words[i / 2], i % 2), plus[i], sum);
          sum = __dp4a(negatives(rows[row].words[i / 2], i % 2), minus[i], sum);
        }
        const float vector_scale = block ? vector_scales.y : vector_scales.x;
        const float exact = fmaf(__int_as_float(sum), vector_scale, -integer_offset * vector_scale);
        sums_[row] = fmaf(exact, block ? scales.y : scales.x, sums_[row]);
      }
    }
  }

  PYTK_DEVICE float part(int row) const { return sums_[row]; }

 private:
  // Adding an integer to this float's bits adds it to its value, which spares a conversion.
  static constexpr float integer_offset = 0x1.8p23f;

  // Four codes from half a word, doubled, as bytes. A sign bit makes prmt copy the top bit of the table's
  // entry, so negative codes give zero.
  PYTK_DEVICE static int positives(uint32_t codes, int half) {
    int bytes;
    // threadIdx.y is 0. Given a plain constant, ptxas moves it into a register afresh for every lookup.
    asm("prmt.b32 %0, %1, 0x0c080604, %2;"
        : "=r"(bytes)
        : "r"(0x03020100 + threadIdx.y), "r"(codes >> 16 * half));
    return bytes;
  }
  PYTK_DEVICE static int negatives(uint32_t codes, int half) { return positives(codes ^ 0x88888888, half); }

  PYTK_DEVICE static int subtract_bytes(uint32_t a, uint32_t b) { return (a + 0x80808080 - b) ^ 0x80808080; }

  PYTK_DEVICE static float2 widen(uint32_t two) {
    return __half22float2(__nv_cvt_fp8x2_to_halfraw2(two, __NV_E4M3));
  }

  float sums_[gemv_rows] = {};
};

}  // namespace pytk
