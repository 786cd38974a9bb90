// Launches of the quantise and dequantise kernels. pytk._ops.quantize checks the call and allocates its
// results.
#pragma once

#include "device.h"
#include "tensor.h"

namespace pytk {

// `wide` and `narrow` are [batches, rows, cols]. `scale` is [batches, ceil(rows / scale_rows), groups of
// columns], with a stride of 0 wherever one scale serves a whole dimension.
struct QuantizeTensors {
  Tensor wide, narrow, scale;
  int scale_rows;  // 1 or 128
};

// `block_maxima` is workspace for the granularity "tensor": the more it holds, the more blocks run.
void launch_quantize(const Device& device, CUstream stream, const QuantizeTensors& tensors,
                     const std::string& granularity, const Tensor& block_maxima);

void launch_dequantize(const Device& device, CUstream stream, const QuantizeTensors& tensors);

// `narrow` holds two codes in each byte, in rows that start on multiples of four bytes. `scale` has a column
// for each 16 of `wide`.
void launch_quantize_nvfp4(const Device& device, CUstream stream, const QuantizeTensors& tensors,
                           const Tensor& global_scale, const Tensor& block_maxima);

// `global_scale` is [batches, rows].
void launch_dequantize_nvfp4(const Device& device, CUstream stream, const QuantizeTensors& tensors,
                             const Tensor& global_scale);

}  // namespace pytk
