#include "binding/rowwise/quantize.h"

#include <algorithm>
#include <bit>

#include "binding/errors.h"
#include "binding/runtime/builtin.h"

namespace pytk {

Tensor as_batch(Tensor tensor) {
  if (tensor.dims() == 2) {
    tensor.sizes = {1, tensor.sizes[0], tensor.sizes[1]};
    tensor.strides = {0, tensor.strides[0], tensor.strides[1]};
  }
  return tensor;
}

StridedMatrices strided_matrices(const Tensor& tensor) {
  const int bytes = size_of(tensor.type), alignment = std::min(16, packet_cols * bytes);
  const int64_t batch = *tensor.fold(0, 1), row = *tensor.fold(1, 2), col = *tensor.fold(2, 3);
  const bool aligned =
      col == 1 && tensor.sizes[2] % packet_cols == 0 &&
      (reinterpret_cast<uintptr_t>(tensor.data) | batch * bytes | row * bytes) % alignment == 0;
  return {tensor.data, batch, row, col, tensor.type, aligned};
}

namespace {

class QuantizeLaunch {
 public:
  QuantizeLaunch(const Device& device, CUstream stream, const QuantizeTensors& tensors)
      : device_(device), guard_(device), stream_(stream), sizes_(tensors.wide.sizes) {
    globals = {.wide = strided_matrices(tensors.wide),
               .narrow = strided_matrices(tensors.narrow),
               .scale = strided_matrices(tensors.scale),
               .scale_row_shift = std::countr_zero(unsigned(tensors.scale_rows)),
               .batches = int(sizes_[0]),
               .rows = int(sizes_[1]),
               .cols = int(sizes_[2])};
  }

  // Divides the tensor into regions of this size, and returns how many there are.
  int64_t regions(int64_t rows, int64_t cols) {
    const int64_t count = sizes_[0] * ceil_div(sizes_[1], rows) * ceil_div(sizes_[2], cols);
    if (std::max({count, sizes_[1], sizes_[2]}) > max_extent)
      fail<ValueError>("a tensor of shape ", sizes_.str(), " is too large");
    globals.regions_across = Divisor::of(int(ceil_div(sizes_[2], cols)));
    globals.regions_per_batch = Divisor::of(int(count / sizes_[0]));
    return count;
  }

  void run(const std::string& kernel, int64_t blocks) const {
    builtin_kernel(text(kernel, "_", torch_name(globals.wide.type)))
        .launch(device_, stream_, {int(blocks), 1, true}, &globals);
  }

  void run_after_finding_maxima(const std::string& kernel, const Tensor& block_maxima) {
    globals.block_maxima = reinterpret_cast<uint32_t*>(block_maxima.data);
    const int64_t blocks = std::min(regions(region_rows, region_cols), block_maxima.numel());
    run("find_maxima", blocks);
    run(kernel, blocks);
  }

  QuantizeGlobals globals;

 private:
  const Device& device_;
  DeviceGuard guard_;
  CUstream stream_;
  Dims sizes_;
};

}  // namespace

// The smallest team whose registers hold the row. Single warps come eight to a block.
RowQuantizer row_quantizer(int64_t cols, DType type) {
  constexpr int per_thread = packet_cols * packets_per_thread;
  int team = largest_team_bytes / size_of(type);
  for (int smaller : {512, 256, 128, 32}) team = cols <= smaller * per_thread ? smaller : team;
  return {text("quantize_rows_", team), team == 32 ? 8 : 1};
}

void launch_quantize(const Device& device, CUstream stream, const QuantizeTensors& tensors,
                     const std::string& granularity, const Tensor& block_maxima) {
  QuantizeLaunch launch(device, stream, tensors);
  const int64_t cols = tensors.wide.sizes[2];
  if (granularity == "group") {
    launch.run("quantize_groups", launch.regions(region_rows, region_cols));
  } else if (granularity == "block") {
    launch.run("quantize_blocks", launch.regions(scale_group, scale_group));
  } else if (granularity == "row") {
    const RowQuantizer kernel = row_quantizer(cols, tensors.wide.type);
    launch.run(kernel.name, launch.regions(kernel.rows, cols));
  } else {
    launch.run_after_finding_maxima("quantize_tensor", block_maxima);
  }
}

void launch_quantize_static(const Device& device, CUstream stream, const QuantizeTensors& tensors) {
  QuantizeLaunch launch(device, stream, tensors);
  launch.run("quantize_static", launch.regions(region_rows, region_cols));
}

void launch_dequantize(const Device& device, CUstream stream, const QuantizeTensors& tensors) {
  QuantizeLaunch launch(device, stream, tensors);
  launch.run("dequantize", launch.regions(region_rows, region_cols));
}

void launch_quantize_two_level(const Device& device, CUstream stream, const QuantizeTensors& tensors,
                               const std::string& format, const Tensor& global_scale,
                               const Tensor& block_maxima) {
  QuantizeLaunch launch(device, stream, tensors);
  launch.globals.global_scale = reinterpret_cast<float*>(global_scale.data);
  launch.run_after_finding_maxima("quantize_" + format, block_maxima);
}

void launch_dequantize_two_level(const Device& device, CUstream stream, const QuantizeTensors& tensors,
                                 const std::string& format, const Tensor& global_scale) {
  QuantizeLaunch launch(device, stream, tensors);
  launch.globals.row_scale = {.data = global_scale.data,
                              .batch_stride = global_scale.strides[0],
                              .row_stride = global_scale.strides[1],
                              .type = global_scale.type};
  launch.run("dequantize_" + format, launch.regions(region_rows, region_cols));
}

}  // namespace pytk
