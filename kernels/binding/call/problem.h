// What a call means once it is checked. Every device's path starts from these checks.
#pragma once

#include "binding/call/call.h"

namespace pytk {

// int8 products reach 128 * 128, so a longer sum could pass int32's largest value.
inline constexpr int64_t max_int8_k = 131071;

struct OperandShape {
  bool is_stack;  // its first dimension counts matrices: batches, or a grouped w's groups
  int64_t matrices, rows, k;
  int variant;  // of its format
  ScaleShape scale;
};

struct Problem {
  bool batched;  // x and w share a batch dimension; otherwise all of x's leading dimensions are rows
  int64_t batches, m, n, k;
  OperandShape x, w;
  ScaleShape bias;
  DType out_type;
  Dims out_sizes;

  bool scales_along_k() const { return x.scale.along_k() || w.scale.along_k(); }
  bool empty() const { return w.matrices == 0 || m == 0 || n == 0; }
};

// `adjusted` says that the call has a scale or a bias.
DType default_out_type(DType input, bool adjusted);

Problem check_gemm(const GemmCall& call);

}  // namespace pytk
