// An output must not share memory with itself or with an input.
#pragma once

#include "binding/call/tensor.h"

namespace pytk {

// Throws unless every element of `out` has its own address.
void check_own_memory(const Tensor& out);

// Views that interleave without touching, such as two column ranges of one buffer, pass. So does an input
// that was not given.
void check_apart(const Tensor& out, const Tensor& input);

// Each thread reads its elements of an addend before it writes them, so that may be the output itself.
void check_apart_or_same(const Tensor& out, const Tensor& addend);

}  // namespace pytk
