#include "warp_kernels.h"

#include <algorithm>

#include "../abi/skinny.h"
#include "dispatch.h"
#include "errors.h"

namespace pytk {
namespace {

ByteMatrices in_bytes(const Matrices& matrices) {
  const int bytes = size_of(matrices.type);
  return {static_cast<const uint8_t*>(matrices.data), matrices.batch_stride * bytes,
          matrices.row_stride * bytes};
}

ScaleBytes in_bytes(const BlockScales& scales, int k_blocks) {
  const ByteMatrices bytes = in_bytes(scales.matrices);
  const uint64_t row = bytes.row_stride, slabs = ceil_div(k_blocks, 4);
  if (scales.layout != Nvfp4Layout::blocked) return {bytes, 32 * row, atom_rows * row, 4};
  return {{bytes.data, bytes.batch_stride, 16}, 4, slabs * atom_bytes, atom_bytes};
}

int k_blocks_of(const GemmLayout& layout) { return int(layout.w.cols * 2 / nvfp4_block); }

WarpPlan plan_gemv(const GemmLayout& layout, int sms) {
  const int k_blocks = k_blocks_of(layout);
  const bool coded = holds_codes(layout.x.type);
  const bool in_pairs = k_blocks % 2 == 0 && layout.w.aligned() && layout.x.aligned() &&
                        layout.w_blocks.matrices.aligned(2) &&
                        (!coded || layout.x_blocks.matrices.aligned(2));
  const int blocks = int(layout.batches * ceil_div<int64_t>(layout.w.rows, gemv_rows));
  const int turns = ceil_div(k_blocks, in_pairs ? 64 : 32);
  // Four warps, or more if they would still all run at once.
  constexpr int warps_per_sm = 16384 / (32 * gemv_registers) * 4;
  const int most = std::clamp(sms * warps_per_sm / blocks, 4, gemv_warps);
  const int warps = ceil_div(turns, ceil_div(turns, most));
  return {text("gemv_", coded ? "nvfp4" : torch_name(layout.x.type), in_pairs ? "_by_32" : "_by_16"), blocks,
          32 * warps};
}

GemvGlobals gemv_globals(const GemmLayout& layout, Divisor blocks_per_batch) {
  const int k_blocks = k_blocks_of(layout), rows = int(layout.w.rows);
  return {.a = in_bytes(layout.w),
          .b = in_bytes(layout.x),
          .a_scale = in_bytes(layout.w_blocks, k_blocks),
          .b_scale = in_bytes(layout.x_blocks, k_blocks),
          .global_scale = layout.w_scale,
          .out = layout.out,
          .rows = rows,
          .k_blocks = k_blocks,
          .blocks_per_batch = blocks_per_batch};
}

std::optional<WarpPlan> plan_skinny(const GemmCall& call, const GemmLayout& layout, int sms) {
  // It splits K, and cannot be held to some of the SMs.
  if (!call.prepacked || call.x_blocks || layout.m > skinny_tokens || call.batch_invariant || call.max_sms)
    return std::nullopt;
  const auto blocks_of = [&](int pieces) {
    return int(layout.batches * ceil_div<int64_t>(layout.w.rows, pieces));
  };
  // With fewer rows of w, only a cluster that splits K can occupy the card. With more, wgmma's tiles fill it.
  if (blocks_of(1) < sms / 3 || blocks_of(4) > 2 * sms) return std::nullopt;
  // One block for each SM if there is a kernel for that, and otherwise two smaller ones.
  const auto fit = std::ranges::find_if(skinny_pieces, [&](int pieces) { return blocks_of(pieces) <= sms; });
  const int pieces = fit == std::end(skinny_pieces) ? 4 : *fit, blocks = blocks_of(pieces);
  const int tokens = layout.m > 8 ? 16 : 8;
  const int warps = std::clamp<int64_t>(ceil_div<int64_t>(call.prepacked->k, 2 * nvfp4_slab), 4,
                                        skinny_warps(pieces, tokens));
  // Blocks that start early pile onto the SMs that the last kernel left idle, unless no more than their share
  // fit. Between a model's layers, that cost a quarter of the time.
  const int least_bytes = skinny_most_bytes / (ceil_div(blocks, sms) + 1) + 1024;
  return WarpPlan{text("skinny_", torch_name(layout.x.type), "_", tokens, "x", pieces * piece_rows), blocks,
                  32 * warps, std::max(least_bytes, warps * skinny_ring_bytes(pieces, tokens))};
}

SkinnyGlobals skinny_globals(const GemmLayout& layout, PrepackedShape shape, Divisor blocks_per_batch) {
  return {.x = in_bytes(layout.x),
          .codes = in_bytes(layout.w),
          .scales = in_bytes(layout.w_blocks.matrices),
          .global_scale = layout.w_scale,
          .bias = layout.bias,
          .out = layout.out,
          .m = int(layout.m),
          .n = int(shape.n),
          .k = int(shape.k),
          .slabs = ceil_div(int(shape.k), nvfp4_slab),
          .blocks_per_batch = blocks_per_batch};
}

}  // namespace

std::optional<WarpPlan> plan_warps(const GemmCall& call, const GemmLayout& layout, int sms) {
  return call.function == Function::nvfp4_gemv ? plan_gemv(layout, sms) : plan_skinny(call, layout, sms);
}

void launch_warps(const Device& device, CUstream stream, const GemmCall& call, const GemmLayout& layout,
                  const WarpPlan& plan) {
  const DeviceGuard guard(device);
  const Divisor blocks_per_batch = Divisor::of(int(plan.blocks / layout.batches));
  const auto launch = [&](const auto& globals) {
    builtin_kernel(plan.kernel)
        .launch(device, stream, {plan.blocks, 1, true, plan.threads, plan.shared_bytes}, &globals);
  };
  call.prepacked ? launch(skinny_globals(layout, *call.prepacked, blocks_per_batch))
                 : launch(gemv_globals(layout, blocks_per_batch));
}

}  // namespace pytk
