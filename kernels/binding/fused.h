// Launches of a plan's kernels. pytk._plan checks the call in the plan's own terms and lays its tensors out.
#pragma once

#include "dispatch.h"

namespace pytk {

struct FusedCall {
  GemmCall gemm;
  Tensor c;  // [batches, M, N]; it is not given where beta is zero
  Scale alpha, beta;
  std::optional<ClusterShape> cluster;
};

// The tensors must be on Hopper, and the product must not be empty.
void launch_fused(std::span<const Kernel> kernels, FusedCall call);

}  // namespace pytk
