// A linear layer as a list of launches: quantising x, the GEMM, and whatever its epilogue cannot do.
#pragma once

#include "binding/call/product.h"
#include "binding/rowwise/row_pass.h"

namespace pytk {

// Every tensor with rows is a matrix.
struct LinearCall {
  Product product;  // x is quantised already if it has a scale
  // Where w is several matrices that each have a global scale, those. Otherwise the first is null.
  SpreadGlobals global_scales;
  ActivationKind activation;
  Tensor residual;
  DType type;  // of the result, before any quantising
  // A pass may take the product in that type, as separate layers would hand it on. Otherwise it takes fp32.
  bool may_round_product;
  RowsOut out;
};

// False, with nothing launched, if a tensor must first be copied.
bool run_linear(const LinearCall& linear, Launcher& launcher);

}  // namespace pytk
