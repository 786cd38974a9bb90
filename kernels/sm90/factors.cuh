// Reading scales and biases of any stride and float type.
#pragma once

#include "kittens.cuh"

namespace pytk {

// Loading and converting are apart, so that a caller can leave time between them.
template <class Bits>
PYTK_DEVICE uint32_t load_bits(const Bits* address) {
  uint32_t bits;
  if constexpr (sizeof(Bits) == 4) {
    asm volatile("ld.global.ca.u32 %0, [%1];" : "=r"(bits) : "l"(address));
  } else {
    asm volatile("ld.global.ca.u16 %0, [%1];" : "=r"(bits) : "l"(address));
  }
  return bits;
}

PYTK_DEVICE float factor_value(uint32_t bits, DType type) {
  if (type == DType::fp16) return __half2float(__ushort_as_half(bits));
  return __uint_as_float(type == DType::bf16 ? bits << 16 : bits);
}

// The same, with no branch.
PYTK_DEVICE float select_factor_value(uint32_t bits, DType type) {
  float value;
  asm("{\n.reg .pred p;\nsetp.ne.s32 p, %3, 0;\nselp.f32 %0, %1, %2, p;\n}"
      : "=f"(value)
      : "f"(factor_value(bits, DType::fp16)), "f"(__uint_as_float(bits << (type == DType::bf16 ? 16 : 0))),
        "r"(int(type == DType::fp16)));
  return value;
}

// One element of factors that have data.
PYTK_DEVICE float load_factor(const Factors& factors, int64_t index) {
  if (factors.type == DType::fp32) return __ldcg(static_cast<const float*>(factors.data) + index);
  return factor_value(__ldcg(static_cast<const uint16_t*>(factors.data) + index), factors.type);
}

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
    return;
  }
  const auto read_as = [&](const auto* data, DType type) {
    uint32_t bits[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i)
      bits[i] = load_bits(data + factor_index(factors, batch, first + i * step, rows));
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = factor_value(bits[i], type);
  };
  if (factors.type == DType::fp32) {
    read_as(static_cast<const uint32_t*>(factors.data), DType::fp32);
  } else {
    read_as(static_cast<const uint16_t*>(factors.data),
            factors.type == DType::bf16 ? DType::bf16 : DType::fp16);
  }
}

PYTK_DEVICE float read_factor(const Factors& factors, int batch, int row, int rows) {
  float value[1];
  read_factors(value, factors, batch, row, 0, rows);
  return value[0];
}

// A factor whose load starts long before its value is needed.
class EarlyFactor {
 public:
  PYTK_DEVICE EarlyFactor(const Factors& factors, int batch, int row, int rows, bool wanted = true)
      : factors_(factors) {
    bits_ = __float_as_uint(factors.value);
    if (!factors.data || !wanted) return;
    const int64_t index = factor_index(factors, batch, row, rows);
    bits_ = factors.type == DType::fp32 ? load_bits(static_cast<const uint32_t*>(factors.data) + index)
                                        : load_bits(static_cast<const uint16_t*>(factors.data) + index);
  }
  PYTK_DEVICE float value() const { return factor_value(bits_, factors_.data ? factors_.type : DType::fp32); }

 private:
  const Factors& factors_;
  uint32_t bits_;
};

PYTK_DEVICE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

PYTK_DEVICE void prefetch_factor(const Factors& factors, int batch, int row, int rows) {
  if (!factors.data) return;
  const int64_t offset = factor_index(factors, batch, row, rows) * size_of(factors.type);
  asm volatile("prefetch.global.L1 [%0];" ::"l"(static_cast<const char*>(factors.data) + offset));
}

}  // namespace pytk
