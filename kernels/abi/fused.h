// What a layer does around its GEMM: norms, activations, residuals and quantising, in an epilogue or in a
// pass over rows.
#pragma once

#include "gemm_params.h"
#include "quantize.h"

namespace pytk {

// pytk/_moe/activations.py lists them in the same order.
enum class ActivationKind : int32_t {
  none,
  relu,
  relu2,
  gelu,
  gelu_tanh,
  silu,
  swiglu,
  geglu,
  swiglu_clamped
};

PYTK_SHARED constexpr bool has_gate(ActivationKind kind) { return kind >= ActivationKind::swiglu; }

// What a weight's scheme does to the rows that it multiplies.
enum class Quantizing : int32_t { none, row, group };

constexpr int64_t scales_in_row(int64_t cols, Quantizing quantizing) {
  return quantizing == Quantizing::group ? ceil_div<int64_t>(cols, scale_group) : 1;
}

// Epilogue steps

struct ChosenActivationParams {
  static constexpr Name kind{"activation"};
  ActivationKind activation;
};

struct ResidualParams {
  static constexpr Name kind{"residual"};
  StridedMatrices residual;  // aligned and in 16 bits, or null
};

// In a call that adds to its output, one of these is set.
struct AccumulateParams : StoreParams {
  static constexpr Name kind{"accumulate"};
  StridedMatrices residual;  // the output, where that is in 16 bits
  bool adds_by_tma;          // where it is fp32
};

struct GroupQuantizeParams {
  static constexpr Name kind{"group quantize"};
  float* scales;
  int64_t group_stride;  // neighbouring rows' scales lie side by side
};

// Passes over rows

inline constexpr int most_row_threads = 512;
// Rows in the workspace are padded with zeros to a multiple of this, as a format's own K may be.
inline constexpr int row_padding = 16;

// Each row of `wide` is worked on, and goes to `result`, or if it is quantised, to `narrow` and `scale`.
struct RowPassGlobals : QuantizeGlobals {
  Quantizing quantizing;
  StridedMatrices result;
  StridedMatrices residual;  // or null
};

struct NormGlobals : RowPassGlobals {
  StridedMatrices weight;  // one row, in x's type or fp32
  StridedMatrices sum;     // of x and the residual
  float eps, one_over_cols;
};

struct FinishGlobals : RowPassGlobals {
  ActivationKind activation;
  StridedMatrices up;  // where `wide` is a gate
};

// The matrices that one GEMM may take side by side.
inline constexpr int most_joined = 4;
inline constexpr int spread_threads = 256;

// Gives each row of some joined matrices the factor of its own matrix.
struct SpreadGlobals {
  const float* factors[most_joined];
  int ends[most_joined];  // of each one's rows, or 0
  float* by_row;
};

}  // namespace pytk
