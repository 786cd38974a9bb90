// A JIT unit is compiled at run time. It is device code alone, which builds in a third of the time, and
// describes itself in one constant, `pytk_description`, which the binding reads without a GPU.
#pragma once

#include "bound.h"
#include "gemm.h"
#include "unit.h"

namespace pytk {

struct KernelDescription {
  int threads, shared_bytes, blocks_per_sm;
  GemmTraits gemm;  // unless it is a user's template
};

// The kernels follow it, and then the members of a user's globals.
struct DescriptionHead {
  int abi_version, kernel_count;
  BoundGlobals globals;
};

template <int Count>
struct GemmsDescription {
  DescriptionHead head;
  KernelDescription kernels[Count];
};

// Kernel i runs this type, so its symbol can be found by name.
template <int Index, class Template>
struct pytk_entry : Template {};

}  // namespace pytk
