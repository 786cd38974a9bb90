#include "binding/planner/launcher.h"

#include "binding/planner/launch.h"
#include "binding/planner/planner.h"
#include "binding/rowwise/quantize.h"
#include "binding/runtime/builtin.h"

namespace pytk {

Tensor view_of(const void* data, DType type, const Dims& sizes, const Dims& strides) {
  return {.name = "the workspace",
          .keyword = "",
          .data = static_cast<char*>(const_cast<void*>(data)),
          .type = type,
          .sizes = sizes,
          .strides = strides};
}

StridedMatrices as_matrix(const Tensor& tensor) {
  return tensor ? strided_matrices(as_batch(tensor)) : StridedMatrices{};
}

Output output_of(const Tensor& matrix) {
  return {matrix.data, 0, matrix.strides[0], matrix.strides[1], matrix.type};
}

char* Launcher::take(int64_t bytes) {
  char* start = workspace_ + used_;
  used_ += ceil_div<int64_t>(bytes, 256) * 256;
  workspace_bytes = std::max(workspace_bytes, used_);
  return start;
}

Tensor Launcher::matrix(int64_t rows, int64_t cols, DType type) {
  const int64_t pitch = ceil_div<int64_t>(cols, row_padding) * row_padding;
  return view_of(take(rows * pitch * size_of(type)), type, {rows, cols}, {pitch, 1});
}

Rows Launcher::rows(int64_t count, int64_t cols, DType type, Quantizing quantizing) {
  Rows rows{matrix(count, cols, type)};
  if (quantizing == Quantizing::none) return rows;
  const int64_t groups = scales_in_row(cols, quantizing);
  const Tensor scales = matrix(groups, count, DType::fp32);
  rows.scales = view_of(scales.data, DType::fp32, {count, groups}, {1, scales.strides[0]});
  return rows;
}

void Launcher::kernel(const std::string& name, const LaunchShape& shape, const void* globals) {
  if (device_) return builtin_kernel(name).launch(*device_, stream_, shape, globals);
  kernels.push_back(name);
}

void Launcher::gemm(GemmLayout& layout, const Workload& work) {
  const Config config = choose(work, machine, builtin_kernels());
  layout.workspace = take(pytk::workspace_bytes(config));
  if (device_) return launch_gemm(*device_, stream_, layout, config);
  kernels.push_back(config.kernel->info.name);
  gemms.push_back(config);
}

void Launcher::quantize(const Tensor& wide, const Rows& to, Quantizing quantizing) {
  const bool by_row = quantizing == Quantizing::row;
  if (!device_) {
    const std::string kernel = by_row ? row_quantizer(wide.sizes[1], wide.type).name : "quantize_groups";
    return kernels.push_back(kernel + "_" + torch_name(wide.type));
  }
  launch_quantize(*device_, stream_, {as_batch(wide), as_batch(to.values), as_batch(to.scales), 1},
                  by_row ? "row" : "group", {});
}

}  // namespace pytk
