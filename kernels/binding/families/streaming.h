#pragma once

#include "binding/planner/family.h"

namespace pytk {

// The time of a kernel for few rows, taken to be that of streaming w. This errs low, so such a family offers
// a candidate only where it measured faster than wgmma.
inline double streaming_microseconds(const Workload& work, const Machine& machine) {
  return work.w_bytes() / machine.bytes_per_us;
}

}  // namespace pytk
