#pragma once

#include "planner.h"

namespace pytk {

// The time that a config would take.
double predict_microseconds(const Config& config, const Machine& machine);

}  // namespace pytk
