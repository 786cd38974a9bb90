// The family of kernels that are built from parts; see gemm/kernel.cuh.
#pragma once

#include "binding/planner/family.h"

namespace pytk {

// A patch is the tiles that one cluster takes at once. A grouped GEMM's offsets are unknown here, so this is
// a guess.
double expected_patches(const Config& config);

}  // namespace pytk
