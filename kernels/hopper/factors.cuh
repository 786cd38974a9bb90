// Reading scales and biases of any stride and float type.
#pragma once

#include "kittens.cuh"

namespace pytk {

// Rows past the edge repeat the last one: their results are never stored, and nothing outside is read.
PYTK_DEVICE int64_t factor_index(const Factors& factors, int batch, int row, int rows) {
  return batch * factors.batch_stride + min(row, rows - 1) * factors.row_stride;
}

// Reads rows first, first + step, ... All loads start before any is used, so their latencies overlap.
template <int Count>
PYTK_DEVICE void read_factors(float (&values)[Count], const Factors& factors, int batch, int first, int step,
                              int rows) {
  if (!factors.data) {
#pragma unroll
    for (float& value : values) value = factors.value;
  } else if (factors.type == DType::fp32) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      values[i] = __ldca(static_cast<const float*>(factors.data) + factor_index(factors, batch, first + i * step, rows));
    }
  } else {
    uint16_t bits[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      bits[i] = __ldca(static_cast<const uint16_t*>(factors.data) + factor_index(factors, batch, first + i * step, rows));
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      values[i] = factors.type == DType::bf16 ? __uint_as_float(uint32_t{bits[i]} << 16)
                                              : __half2float(__ushort_as_half(bits[i]));
    }
  }
}

PYTK_DEVICE float read_factor(const Factors& factors, int batch, int row, int rows) {
  float value[1];
  read_factors(value, factors, batch, row, 0, rows);
  return value[0];
}

PYTK_DEVICE void prefetch_factor(const Factors& factors, int batch, int row, int rows) {
  if (!factors.data) return;
  const int64_t offset = factor_index(factors, batch, row, rows) * size_of(factors.type);
  asm volatile("prefetch.global.L1 [%0];" ::"l"(static_cast<const char*>(factors.data) + offset));
}

}  // namespace pytk
