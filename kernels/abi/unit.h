// A unit is a shared library of kernels behind one C entry point. It sees no Python or torch header:
// it describes its kernels, and the binding does everything else.
#pragma once

#include <cuda.h>

#include "common.h"

namespace pytk {

// Raise this when a struct under abi/ changes, so that a stale unit is refused.
inline constexpr int unit_abi_version = 7;

struct GemmTraits;

struct KernelInfo {
  const char* name;
  int threads, shared_bytes, blocks_per_sm;
  int (*get_handle)(CUkernel*);  // returns a cudaError_t
  const GemmTraits* gemm;        // null unless the planner chooses the kernel
};

struct UnitInfo {
  int abi_version, kernel_count;
  const KernelInfo* kernels;
};

}  // namespace pytk
