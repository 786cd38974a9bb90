// What the launches of kernels on small_m/skinny_ring.cuh share.
#pragma once

#include "abi/small_m.h"
#include "binding/call/layout.h"

namespace pytk {

SkinnyOperands skinny_operands(const GemmLayout& layout, int n, int k);

}  // namespace pytk
