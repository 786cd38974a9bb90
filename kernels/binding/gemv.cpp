#include "gemv.h"

#include <algorithm>

#include "dispatch.h"
#include "errors.h"

namespace pytk {
namespace {

ByteMatrices in_bytes(const Matrices& matrices) {
  const int bytes = size_of(matrices.type);
  return {static_cast<const uint8_t*>(matrices.data), matrices.batch_stride * bytes,
          matrices.row_stride * bytes};
}

ByteMatrices in_bytes(const BlockScales& scales, int k_blocks) {
  ByteMatrices bytes = in_bytes(scales.matrices);
  bytes.blocked = scales.layout == Nvfp4Layout::blocked;
  if (bytes.blocked) bytes.row_stride = int64_t{ceil_div(k_blocks, 4)} * atom_bytes;
  return bytes;
}

int k_blocks_of(const GemmLayout& layout) { return int(layout.w.cols * 2 / nvfp4_block); }

}  // namespace

GemvPlan plan_gemv(const GemmLayout& layout, int sms) {
  const int k_blocks = k_blocks_of(layout);
  const bool coded = holds_codes(layout.x.type);
  const bool in_pairs = k_blocks % 2 == 0 && layout.w.aligned() && layout.x.aligned() &&
                        layout.w_blocks.matrices.aligned(2) &&
                        (!coded || layout.x_blocks.matrices.aligned(2));
  const int blocks = int(layout.batches * ceil_div<int64_t>(layout.w.rows, gemv_rows));
  const int turns = ceil_div(k_blocks, in_pairs ? 64 : 32);
  // With few rows, as many warps as still run all at once. Otherwise four, which was best on an H200 at
  // (M, K, L) = (7168, 16384, 1) and (4096, 7168, 8).
  constexpr int warps_per_sm = 16384 / (32 * gemv_registers) * 4;
  const int most = std::clamp(sms * warps_per_sm / blocks, 4, gemv_warps);
  const int warps = ceil_div(turns, ceil_div(turns, most));
  return {text("gemv_", coded ? "nvfp4" : torch_name(layout.x.type), in_pairs ? "_by_32" : "_by_16"), blocks,
          32 * warps};
}

void launch_gemv(const Device& device, CUstream stream, const GemmLayout& layout) {
  const DeviceGuard guard(device);
  const GemvPlan plan = plan_gemv(layout, device.sms);
  const int k_blocks = k_blocks_of(layout);
  const GemvGlobals globals{.a = in_bytes(layout.w),
                            .a_scale = in_bytes(layout.w_blocks, k_blocks),
                            .b = in_bytes(layout.x),
                            .b_scale = in_bytes(layout.x_blocks, k_blocks),
                            .global_scale = layout.w_scale,
                            .out = layout.out,
                            .rows = int(layout.w.rows),
                            .k_blocks = k_blocks,
                            .blocks_per_batch = Divisor::of(int(plan.blocks / layout.batches))};
  builtin_kernel(plan.kernel).launch(device, stream, {plan.blocks, 1, true, plan.threads}, &globals);
}

}  // namespace pytk
