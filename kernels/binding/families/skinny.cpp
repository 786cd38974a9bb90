// The family of small_m/skinny.cuh: prepacked 4-bit weights times a few rows.
#include "binding/families/skinny.h"

#include <algorithm>

#include "binding/families/streaming.h"

namespace pytk {

SkinnyOperands skinny_operands(const GemmLayout& layout, int n, int k) {
  return {.x = layout.x.data.in_bytes(),
          .codes = layout.w.data.in_bytes(),
          .scales = layout.w.coded_scales.in_bytes(),
          .global_scale = layout.w.scale,
          .bias = layout.bias,
          .out = layout.out,
          .decoding_factor = layout.x.scale.value,
          .n = n,
          .k = k,
          .slabs = ceil_div(k, slab_codes)};
}

namespace {

class SkinnyFamily final : public Family {
 public:
  SkinnyFamily() : Family(skinny_family) {}

  void add_candidates(const Workload& work, const Machine& machine, const Kernel& kernel,
                      std::vector<Config>& to) const override {
    const GemmTraits& traits = *kernel.info.gemm;
    // It splits K, and cannot be held to some of the SMs.
    if (!work.may_split_k || work.max_sms || work.has_cluster()) return;
    if (ceil_div(work.m, 8) * 8 != traits.tile_m) return;
    const auto blocks_of = [&](int pieces) {
      return int64_t{work.batches} * ceil_div(work.n, pieces * piece_rows);
    };
    // With fewer rows of w, only a cluster that splits K can occupy the card, which a long K soon repays.
    // With more, wgmma's tiles fill it, and this kernel measured up to 20% slower.
    const bool is_long = work.k > (traits.tile_m > 8 ? 5120 : 8192);
    if (blocks_of(1) < machine.sms / (is_long ? 2 : 3) || blocks_of(4) > 2 * machine.sms) return;
    // One block for each SM if there is a kernel for that, and otherwise two smaller ones.
    const auto fit =
        std::ranges::find_if(skinny_pieces, [&](int pieces) { return blocks_of(pieces) <= machine.sms; });
    const int pieces = fit == std::end(skinny_pieces) ? 4 : *fit, blocks = int(blocks_of(pieces));
    if (pieces * piece_rows != traits.tile_n) return;

    const int warps = std::clamp(ceil_div(work.k, 2 * slab_codes), 4, kernel.info.threads / 32);
    // Blocks that start early pile onto the SMs that the last kernel left idle, unless no more than their
    // share fit. Between a model's layers, that cost a quarter of the time.
    const int least_bytes = skinny_most_bytes / (ceil_div(blocks, machine.sms) + 1) + 1024;
    to.push_back({.work = work,
                  .family = this,
                  .kernel = &kernel,
                  .clusters = blocks,
                  .threads = 32 * warps,
                  .shared_bytes = std::max(least_bytes, warps * traits.stages * traits.stage_bytes),
                  .microseconds = streaming_microseconds(work, machine)});
  }

  void launch(const Device& device, CUstream stream, const GemmLayout& layout,
              const Config& config) const override {
    const Workload& work = config.work;
    const SkinnyGlobals globals{skinny_operands(layout, work.n, work.k), work.m,
                                Divisor::of(config.blocks() / work.batches)};
    config.launch(device, stream, &globals);
  }
};

const SkinnyFamily family;

}  // namespace
}  // namespace pytk
