// Launches of rowwise/both_ways.cuh. pytk.train checks the call and allocates its results.
#pragma once

#include "abi/both_ways.h"
#include "binding/call/tensor.h"
#include "binding/runtime/device.h"

namespace pytk {

struct BothWaysCall {
  Tensor wide;  // [batches, rows, cols]
  Tensor ends;  // of groups of rows, or absent
  Lines by_rows, by_columns;
  Sharing sharing;
  bool finds_maxima;  // they are zeros until then
};

void launch_both_ways(const Device& device, CUstream stream, const BothWaysCall& call);

}  // namespace pytk
