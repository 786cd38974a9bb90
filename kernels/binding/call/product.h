// A weight with its scheme, as a layer multiplies by it.
#pragma once

#include "abi/fused.h"
#include "binding/call/call.h"

namespace pytk {

// The call has w and the bias, and the layer gives it an x.
struct Product {
  GemmCall call;
  int n, k;
  Quantizing quantizing;

  int padded_k() const { return call.w.prepacked ? int(call.w.prepacked->k) : k; }
  // Of x, as the tensor cores get it.
  DType x_type(DType tokens) const;
};

}  // namespace pytk
