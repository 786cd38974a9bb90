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

ByteMatrices in_bytes(const BlockScales& scales, int k_blocks) {
  ByteMatrices bytes = in_bytes(scales.matrices);
  bytes.blocked = scales.layout == Nvfp4Layout::blocked;
  if (bytes.blocked) bytes.row_stride = int64_t{ceil_div(k_blocks, 4)} * atom_bytes;
  return bytes;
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
  // With few rows, as many warps as still run all at once. Otherwise four, which was best on an H200 at
  // (M, K, L) = (7168, 16384, 1) and (4096, 7168, 8).
  constexpr int warps_per_sm = 16384 / (32 * gemv_registers) * 4;
  const int most = std::clamp(sms * warps_per_sm / blocks, 4, gemv_warps);
  const int warps = ceil_div(turns, ceil_div(turns, most));
  return {text("gemv_", coded ? "nvfp4" : torch_name(layout.x.type), in_pairs ? "_by_32" : "_by_16"), blocks,
          32 * warps};
}

GemvGlobals gemv_globals(const GemmLayout& layout, Divisor blocks_per_batch) {
  const int k_blocks = k_blocks_of(layout);
  return {.a = in_bytes(layout.w),
          .a_scale = in_bytes(layout.w_blocks, k_blocks),
          .b = in_bytes(layout.x),
          .b_scale = in_bytes(layout.x_blocks, k_blocks),
          .global_scale = layout.w_scale,
          .out = layout.out,
          .rows = int(layout.w.rows),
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
  // With so few rows of w, only a cluster that splits K can occupy the card.
  if (blocks_of(2) < sms / 5) return std::nullopt;
  // Loading x costs about as much as decoding one more piece.
  const auto cost = [&](int pieces) { return int64_t{ceil_div(blocks_of(pieces), sms)} * (pieces + 1); };
  const int pieces = cost(4) < cost(2) ? 4 : 2, blocks = blocks_of(pieces), tokens = layout.m > 8 ? 16 : 8;
  const int most = blocks <= sms ? skinny_warps : blocks <= 4 * sms ? skinny_warps / 2 : skinny_warps / 4;
  const int warps = std::min<int64_t>(most, ceil_div<int64_t>(call.prepacked->k, 4 * nvfp4_slab) * 2);
  return WarpPlan{text("skinny_", torch_name(layout.x.type), "_", tokens, "x", pieces * piece_rows), blocks,
                  32 * warps, warps * skinny_ring_bytes(pieces, tokens)};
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
