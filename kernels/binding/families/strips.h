// What the launches of kernels that multiply strips share.
#pragma once

#include "abi/strips.h"
#include "binding/call/layout.h"

namespace pytk {

// How such a kernel divides K, and holds its vectors.
struct Turns {
  int count;
  int64_t padded_k, shared_bytes;

  Turns(const Format& of_w, DType x_type, int k, int vectors);
  // The fewest warps that end as early as `most` would.
  int warps(int64_t most) const { return int(ceil_div<int64_t>(count, ceil_div<int64_t>(count, most))); }
};

// All but the vectors and the output.
StripGlobals strip_globals(const GemmLayout& layout, int n, int k, const Turns& turns, int warps_per_strip);

}  // namespace pytk
