// Runs a config, with the workspace that it needs.
#pragma once

#include "binding/planner/family.h"

namespace pytk {

// For x's decoded values, and then for the kernel's own use.
int64_t workspace_bytes(const Config& config);

// Needs a DeviceGuard. The layout must need no copies, and must have the workspace.
void launch_gemm(const Device& device, CUstream stream, GemmLayout& layout, const Config& config);

}  // namespace pytk
