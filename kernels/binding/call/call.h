// A GEMM call: two operands, a grouping, an epilogue and options.
#pragma once

#include <array>

#include "abi/gemm.h"
#include "binding/call/scale.h"

namespace pytk {

class Format;
class JitUnit;

struct MatrixShape {
  int64_t rows, k;
};

struct Operand {
  const Format* format;
  Tensor data;
  // Its scales are one of these two, as its format says: factors, or codes that are decoded with the data.
  Scale scale;
  Tensor coded_scales;
  const char* scale_name;
  std::optional<MatrixShape> prepacked;  // the tensors' own shapes then say nothing of the matrix
};

struct Grouping {
  Tensor offsets;
  Tensor k_ends;  // a weight gradient's groups run along K, and its call is otherwise a batch
  explicit operator bool() const { return bool(offsets); }
};

struct Epilogue {
  Scale global_scale;  // the second level of scales, in a format that has two
  Tensor bias;
  Scale out_scale;
  std::optional<DType> out_dtype;
  bool accumulates;
  // Only a JIT unit's kernels have steps for these.
  Tensor addend;
  Scale alpha, beta;
  bool gated;
};

struct Options {
  bool fast_accum, batch_invariant;
  int max_sms;       // 0 for all
  bool only_fp8;     // other types are refused
  bool x_is_vector;  // x and out have no dimension for rows
  // The kernels to choose from, in place of the built-in ones, and the cluster that they must run in.
  const JitUnit* unit;
  std::optional<ClusterShape> cluster;
};

struct GemmCall {
  Operand x, w;
  Tensor out;
  Grouping grouping;
  Epilogue epilogue;
  Options options;

  // What multiplies w's rows outside its format's decoding.
  const Scale& w_factors() const { return epilogue.global_scale.given ? epilogue.global_scale : w.scale; }

  // Every tensor that is read, apart from x's data and the addend.
  auto other_inputs() const {
    return std::array{&w.data,
                      &epilogue.bias,
                      &grouping.offsets,
                      &grouping.k_ends,
                      &x.scale.tensor,
                      &w.scale.tensor,
                      &epilogue.global_scale.tensor,
                      &epilogue.out_scale.tensor,
                      &x.coded_scales,
                      &w.coded_scales,
                      &epilogue.alpha.tensor,
                      &epilogue.beta.tensor};
  }
};

}  // namespace pytk
