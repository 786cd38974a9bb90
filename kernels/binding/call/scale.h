// What the shape of a scale or a bias means.
#pragma once

#include "binding/call/tensor.h"

namespace pytk {

// A scale is a tensor or, where there is none, a number.
struct Scale {
  Tensor tensor;
  float value = 1;
  bool given = false;
};

// The operand that a scale or bias belongs to: `batches` matrices of `rows` x `k`.
struct ScaledOperand {
  const char* rows_letter;  // "M" or "N"
  bool batched, grouped;
  int64_t batches, rows, k;
  const Dims* leading;  // x's dimensions before K, where they all count as rows
};

// The tensor, reshaped in order to [batches, rows, k_groups]. A count of 1 repeats.
struct ScaleShape {
  enum Kind { tensor, row, group, block } kind = tensor;
  int64_t batches = 1, rows = 1, k_groups = 1;
  // The tensor's dimensions: batches before rows_begin, rows up to rows_end.
  int rows_begin = 0, rows_end = 0;

  bool along_k() const { return kind == group || kind == block; }
};

enum class ScaleOf { x, w, rows_of_w };

ScaleShape read_scale_shape(const Tensor& scale, const ScaledOperand& operand, ScaleOf whose);
ScaleShape read_bias_shape(const Tensor& bias, const ScaledOperand& w);

const char* kind_name(ScaleShape::Kind kind);

}  // namespace pytk
