#include "binding/planner/launch.h"

#include "binding/formats/format.h"

namespace pytk {
namespace {

Matrices decoded_matrices(const Workload& work, void* data) {
  const int64_t cols = ceil_div<int64_t>(work.k, Format::decoded_step) * Format::decoded_step;
  return {data, work.x.type, work.batches, work.m, cols, work.m * cols, cols};
}

int64_t decoded_bytes(const Workload& work) {
  return work.decodes_x ? work.batches * decoded_matrices(work, nullptr).batch_stride * size_of(work.x.type)
                        : 0;
}

}  // namespace

int64_t workspace_bytes(const Config& config) {
  const int64_t progress_bytes = config.lockstep_waves ? config.blocks() * sizeof(uint32_t) : 0;
  return decoded_bytes(config.work) + config.partials_bytes + progress_bytes;
}

void launch_gemm(const Device& device, CUstream stream, GemmLayout& layout, const Config& config) {
  if (const Workload& work = config.work; work.decodes_x) {
    const OperandLayout coded = layout.x;
    layout.x.format = work.x.format, layout.x.variant = work.x.variant;
    layout.x.data = decoded_matrices(work, layout.workspace);
    coded.format->decode(device, stream, coded, layout.x, work);
    layout.workspace += decoded_bytes(work);
  }
  config.family->launch(device, stream, layout, config);
}

}  // namespace pytk
