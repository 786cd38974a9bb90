// Planning and launching the NVFP4 kernels that need no wgmma: the GEMV, whose matrix is the layout's w, and
// the skinny GEMM.
#pragma once

#include "kernel.h"
#include "layout.h"

namespace pytk {

struct WarpPlan {
  std::string kernel;
  int blocks, threads, shared_bytes;
};

// Nothing where a wgmma kernel should take the call.
std::optional<WarpPlan> plan_warps(const GemmCall& call, const GemmLayout& layout, int sms);

// The layout must need no copies.
void launch_warps(const Device& device, CUstream stream, const GemmCall& call, const GemmLayout& layout,
                  const WarpPlan& plan);

}  // namespace pytk
