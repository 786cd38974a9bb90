// Workload -> legal candidates -> predicted time -> winner. Plain arithmetic: it needs no GPU.
#pragma once

#include <span>

#include "binding/planner/family.h"

namespace pytk {

using Kernels = std::span<const Kernel>;

// Every legal config, fastest first.
std::vector<Config> candidates(const Workload& work, const Machine& machine, Kernels kernels);

// Says which of the candidates pytk.tune chose on this machine, if any.
using Tuning = std::function<std::optional<size_t>(const Machine&, const std::vector<Config>&)>;
// It may be empty. The answers that `choose` has kept are forgotten.
void set_tuning(Tuning tuning);

// The tuned candidate, or else the first. It takes longer to find than to launch, so recent answers are kept.
Config choose(const Workload& work, const Machine& machine, Kernels kernels);

// The same, or null where no kernel serves the workload. It lasts until the next call of either.
const Config* find_choice(const Workload& work, const Machine& machine, Kernels kernels);

// How often `choose` has not found its answer among those.
int64_t choices_made();

}  // namespace pytk
