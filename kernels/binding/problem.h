// A GEMM call, and what it means once checked. Every device's path starts from these checks.
#pragma once

#include "../abi/nvfp4.h"
#include "scale.h"

namespace pytk {

// int8 products reach 128 * 128, so a longer sum could pass int32's largest value.
inline constexpr int64_t max_int8_k = 131071;

// The public call that was made, numbered as in pytk/_ops/call.py.
enum class Function { gemm, fp8_gemm, nvfp4_gemm, nvfp4_gemv, plan, transposed_plan };

// What that call names a GemmCall's fields.
struct ArgumentNames {
  const char *x, *w, *w_scale, *x_blocks, *w_blocks, *x_scale = "x_scale";
};
const ArgumentNames& names_of(Function function);

struct PrepackedShape {
  int64_t n, k;
};

struct GemmCall {
  Function function;
  Tensor x, w, out, bias, offsets;
  Scale x_scale, w_scale, out_scale;
  std::optional<DType> out_dtype;
  bool fast_accum, batch_invariant;
  int max_sms;  // 0 for all
  // NVFP4's scales for each 16 values. Its global scale is w_scale.
  Tensor x_blocks, w_blocks;
  std::optional<PrepackedShape> prepacked;
  FusedTraits fused;

  bool is_nvfp4() const { return function == Function::nvfp4_gemm || function == Function::nvfp4_gemv; }
};

struct Problem {
  bool batched;  // x and w share a batch dimension; otherwise all of x's leading dimensions are rows
  int64_t batches, m, n, k;
  int64_t w_matrices;  // as many as there are batches or groups
  DType out_type;
  Dims out_sizes;
  ScaleShape x_scale, w_scale, bias;
  Nvfp4Layout x_blocks{}, w_blocks{};

  bool scales_along_k() const { return x_scale.along_k() || w_scale.along_k(); }
  bool empty() const { return w_matrices == 0 || m == 0 || n == 0; }
};

// `adjusted` says that the call has a scale or a bias.
DType default_out_type(DType input, bool adjusted);

Problem check_gemm(const GemmCall& call);

}  // namespace pytk
