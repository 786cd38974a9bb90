// From a laid-out problem to a launch of one of the built-in kernels.
#pragma once

#include "cuts.h"

namespace pytk {

// The library is opened on first use.
void set_builtin_unit(std::string path);
std::span<const Kernel> builtin_kernels();
const Kernel& builtin_kernel(const std::string& name);

Workload workload_of(const GemmCall& call, const Problem& problem, const GemmLayout& layout);

// Needs a DeviceGuard.
const Machine& machine_of(const Device& device);

// The best of these kernels. Needs a DeviceGuard.
Launches plan(const Device& device, const Workload& work, std::span<const Kernel> kernels);

// Runs the planner's choice, or `forced`. The layout must need no copies.
void launch_gemm(const Device& device, CUstream stream, const GemmLayout& layout, const Workload& work,
                 const Launches* forced);

}  // namespace pytk
