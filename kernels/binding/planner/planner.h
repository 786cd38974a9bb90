// Workload -> legal candidates -> predicted time -> winner. Plain arithmetic: it needs no GPU.
#pragma once

#include <span>

#include "binding/planner/tail_launch.h"

namespace pytk {

using Kernels = std::span<const Kernel>;

// Every legal single launch, fastest first.
std::vector<Config> candidates(const Workload& work, const Machine& machine, Kernels kernels);

// The best single launch and the pairs that might beat it, fastest first.
std::vector<Launches> ways_to_launch(const Workload& work, const Machine& machine, Kernels kernels);

// The first of those. It takes longer to find than to launch, so recent answers are kept.
Launches choose(const Workload& work, const Machine& machine, Kernels kernels);

// How often `choose` has not found its answer among those.
int64_t choices_made();

}  // namespace pytk
