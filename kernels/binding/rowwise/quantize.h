// Launches of the quantise and dequantise kernels. pytk._ops.quantize checks the call and allocates its
// results.
#pragma once

#include "abi/quantize.h"
#include "binding/call/tensor.h"
#include "binding/runtime/device.h"

namespace pytk {

// A matrix is a batch of one.
Tensor as_batch(Tensor tensor);
StridedMatrices strided_matrices(const Tensor& batch);

// `wide` and `narrow` are [batches, rows, cols]. `scale` is [batches, ceil(rows / scale_rows), groups of
// columns], with a stride of 0 wherever one scale serves a whole dimension.
struct QuantizeTensors {
  Tensor wide, narrow, scale;
  int scale_rows;  // 1 or 128
};

// The kernel for row scales, apart from its type, and the rows that a block of it takes.
struct RowQuantizer {
  std::string name;
  int rows;
};
RowQuantizer row_quantizer(int64_t cols, DType type);

// `block_maxima` is workspace for the granularity "tensor": the more it holds, the more blocks run.
void launch_quantize(const Device& device, CUstream stream, const QuantizeTensors& tensors,
                     const std::string& granularity, const Tensor& block_maxima);

// These two read `scale`.
void launch_quantize_static(const Device& device, CUstream stream, const QuantizeTensors& tensors);
void launch_dequantize(const Device& device, CUstream stream, const QuantizeTensors& tensors);

// For a format with coded scales and a global scale. Its own kernels say what `narrow` and `scale` hold.
void launch_quantize_two_level(const Device& device, CUstream stream, const QuantizeTensors& tensors,
                               const std::string& format, const Tensor& global_scale,
                               const Tensor& block_maxima);

// `global_scale` is [batches, rows].
void launch_dequantize_two_level(const Device& device, CUstream stream, const QuantizeTensors& tensors,
                                 const std::string& format, const Tensor& global_scale);

}  // namespace pytk
