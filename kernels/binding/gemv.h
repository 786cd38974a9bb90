// Planning and launching the NVFP4 GEMV. The layout's w is the matrix and its x the vector.
#pragma once

#include "kernel.h"
#include "layout.h"

namespace pytk {

struct GemvPlan {
  std::string kernel;
  int blocks, threads;
};

GemvPlan plan_gemv(const GemmLayout& layout, int sms);

// The layout must need no copies.
void launch_gemv(const Device& device, CUstream stream, const GemmLayout& layout);

}  // namespace pytk
