// Launches of the kernels in rowwise/row_pass.cuh. Every tensor is a matrix.
#pragma once

#include "binding/planner/launcher.h"

namespace pytk {

// Where a pass leaves its rows.
struct RowsOut : Rows {
  Quantizing quantizing;
};

// With a residual, x + residual is normalised, and goes to `sum` too.
void run_rms_norm(const Tensor& x, const Tensor& weight, float eps, const Tensor& residual, const Tensor& sum,
                  const RowsOut& out, Launcher& launcher);

// activation(product) + residual, rounded to `type`.
void run_finish(const Tensor& product, ActivationKind activation, const Tensor& residual, DType type,
                const RowsOut& out, Launcher& launcher);

}  // namespace pytk
