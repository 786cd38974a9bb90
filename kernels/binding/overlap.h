#pragma once

#include "tensor.h"

namespace pytk {

// Throws unless every element of `out` has its own address and none is shared with an input.
// Views that interleave without touching, such as two column ranges of one buffer, pass.
void check_no_overlap(const Tensor& out, std::initializer_list<const Tensor*> inputs);

}  // namespace pytk
