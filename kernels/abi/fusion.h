// What a plan's kernels take besides a GEMM's globals: out = epilogue(alpha * sums + beta * c).
#pragma once

#include "gemm.h"

namespace pytk {

// A gated w holds its gate rows and then its up rows. The copy engine takes this many of each in turn, so a
// thread's sums include both halves of its outputs.
inline constexpr int gate_run = 8;

struct Addend {
  const void* data;  // null where it is not read
  int64_t batch_stride, row_stride, col_stride;
};

struct Fusion {
  Addend c;
  Factors alpha, beta;
};

struct FusedGlobals : GemmGlobals {
  Fusion fusion;
};

}  // namespace pytk
