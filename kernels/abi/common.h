// Plain data that the binding and the kernels both read. No CUDA compiler is needed to include it.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define PYTK_SHARED __host__ __device__ __forceinline__
#define PYTK_DEVICE __device__ __forceinline__
#else
#define PYTK_SHARED inline
#endif

namespace pytk {

// uint8 and e2m1x2 both hold two 4-bit codes.
enum class DType : int32_t { e4m3, e5m2, uint8, e2m1x2, int8, fp16, bf16, fp32, int32, other };

PYTK_SHARED constexpr int size_of(DType type) {
  return type <= DType::int8 ? 1 : type <= DType::bf16 ? 2 : 4;
}

PYTK_SHARED constexpr bool is_fp8(DType type) { return type == DType::e4m3 || type == DType::e5m2; }

template <class T>
PYTK_SHARED constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

// A scale or a bias: a strided view of fp32, bf16 or fp16 values, or `value` where `data` is null.
// A stride of zero repeats, so one element and one per row are the same thing to a kernel.
struct Factors {
  const void* data;
  int64_t batch_stride, row_stride;
  float value;
  DType type;
};

struct Output {
  void* data;
  int64_t batch_stride, row_stride, col_stride;  // in elements
  DType type;
};

// Group scales cover this much of K, and block scales this many rows too.
inline constexpr int scale_group = 128;

// Adding it changes no value, not even the sign of a zero.
inline constexpr float no_bias = -0.f;

}  // namespace pytk
