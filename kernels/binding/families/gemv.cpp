// The family of small_m/gemv.cuh. Its matrix is the call's w, and its vector the call's x.
#include <algorithm>

#include "binding/families/streaming.h"
#include "binding/formats/format.h"

namespace pytk {
namespace {

class GemvFamily final : public Family {
 public:
  GemvFamily() : Family(gemv_family) {}

  void add_candidates(const Workload& work, const Machine& machine, const Kernel& kernel,
                      std::vector<Config>& to) const override {
    const int blocks = work.batches * ceil_div(work.n, gemv_rows),
              turns = ceil_div(work.k, kernel.info.gemm->tile_k);
    // Four warps, or more if they would still all run at once.
    constexpr int warps_per_sm = 16384 / (32 * gemv_registers) * 4;
    const int most = std::clamp(machine.sms * warps_per_sm / blocks, 4, gemv_warps);
    to.push_back({.work = work,
                  .family = this,
                  .kernel = &kernel,
                  .clusters = blocks,
                  .threads = 32 * ceil_div(turns, ceil_div(turns, most)),
                  .microseconds = streaming_microseconds(work, machine)});
  }

  void launch(const Device& device, CUstream stream, const GemmLayout& layout,
              const Config& config) const override {
    const Workload& work = config.work;
    const GemvGlobals globals{.a = layout.w.data.in_bytes(),
                              .b = layout.x.data.in_bytes(),
                              .a_scale = layout.w.format->scale_bytes(layout.w, work.k),
                              .b_scale = layout.x.format->scale_bytes(layout.x, work.k),
                              .global_scale = layout.w.scale,
                              .out = layout.out,
                              .rows = work.n,
                              .k_blocks = work.k / gemv_block,
                              .blocks_per_batch = Divisor::of(config.blocks() / work.batches)};
    config.launch(device, stream, &globals);
  }
};

const GemvFamily family;

}  // namespace
}  // namespace pytk
