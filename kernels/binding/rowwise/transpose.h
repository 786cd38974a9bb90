#pragma once

#include "binding/call/tensor.h"
#include "binding/runtime/device.h"

namespace pytk {

// Copies between two [batches, rows, cols] tensors of one 8-bit or 16-bit type. `from` is contiguous along
// its rows, and `to` along its columns, in rows that start on multiples of 16 bytes and are padded to one.
void launch_transpose(const Device& device, CUstream stream, const Tensor& from, const Tensor& to);

}  // namespace pytk
