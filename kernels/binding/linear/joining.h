// Weights that lie one after another in memory are one GEMM's w. Nothing remembers that they were joined, so
// one that has since moved is simply found not to follow.
#pragma once

#include "binding/linear/linear.h"

namespace pytk {

// Adds a weight's rows to the call's, if its codes, scales and bias each follow the call's own.
bool append_weight(LinearCall& linear, const Product& next);

}  // namespace pytk
