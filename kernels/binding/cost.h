#pragma once

#include "planner.h"

namespace pytk {

// The time that a config would take over `patches` cluster-sized pieces of work.
double predict_microseconds(const Workload& work, const Machine& machine, const Config& config, int patches);

}  // namespace pytk
