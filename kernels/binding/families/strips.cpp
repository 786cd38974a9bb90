// The family of small_m/few_rows.cuh: a few rows of an 8-bit x times a small w.
#include "binding/families/strips.h"

#include <algorithm>

#include "binding/formats/format.h"
#include "binding/planner/family.h"

namespace pytk {

Turns::Turns(const Format& of_w, DType x_type, int k, int vectors) {
  constexpr int group_bytes = 2 * scale_group + sizeof(float);
  const int turn_k = strip_turn_k(of_w.has_coded_scales, x_type);
  count = ceil_div(k, turn_k), padded_k = int64_t{count} * turn_k;
  shared_bytes = vectors * (padded_k / scale_group) * group_bytes;
}

StripGlobals strip_globals(const GemmLayout& layout, int n, int k, const Turns& turns, int warps_per_strip) {
  const OperandLayout& w = layout.w;
  return {.codes = w.data.in_bytes(),
          .coded_scales = w.format->has_coded_scales ? w.coded_scales.in_bytes() : ByteMatrices{},
          .block_scales = w.k_scales,
          .row_scales = w.scale,
          .bias = layout.bias,
          .n = n,
          .k = k,
          .turns = turns.count,
          .warps_per_strip = Divisor::of(warps_per_strip),
          .vector_packets = Divisor::of(int(turns.padded_k / packet_cols))};
}

namespace {

constexpr int most_rows = 16;

Turns turns_of(const Workload& work) {
  return {*work.w.format, work.x.type, work.k, std::min(work.m, strip_vectors)};
}

// Each block prepares its rows of x for itself, which soon costs more than streaming w. The constants
// are from an H100 and an H200.
double predict_microseconds(const Workload& work, const Machine& machine, int blocks) {
  constexpr double start_us = 1.8, per_vector_us = 0.2, bytes_per_sm_us = 3.1e4, quantizer_us = 2;
  constexpr double memory_slowdown = 1.3;  // it came no nearer than this to the card's rate
  const int vectors = std::min(work.m, strip_vectors);
  const double block_bytes = work.k * (strip_rows + 2. * vectors);
  return start_us + vectors * per_vector_us - work.x_is_float * quantizer_us +
         std::max(memory_slowdown * work.n * work.k / machine.bytes_per_us,
                  ceil_div(blocks, machine.sms) * block_bytes / bytes_per_sm_us);
}

class StripsFamily final : public Family {
 public:
  StripsFamily() : Family(strips_family) {}

  bool quantizes_x(int64_t rows) const override { return rows <= most_rows; }

  void add_candidates(const Workload& work, const Machine& machine, const Kernel& kernel,
                      std::vector<Config>& to) const override {
    constexpr int load_bytes = 16;
    // It splits K, and cannot be held to some of the SMs.
    if (!work.may_split_k || work.max_sms || work.has_cluster()) return;
    if (work.batches > 1 || work.m > most_rows || work.k % load_bytes) return;
    const Turns turns = turns_of(work);
    if (turns.shared_bytes > most_vector_bytes) return;
    const int blocks = work.n / strip_rows * ceil_div(work.m, strip_vectors);
    // As many warps as the card holds at once. A short K leaves some with only x to prepare.
    const int room = std::clamp(machine.sms * most_strip_warps / blocks, 4, most_strip_warps);
    to.push_back({.work = work,
                  .family = this,
                  .kernel = &kernel,
                  .clusters = blocks,
                  .threads = 32 * std::max(4, turns.warps(room)),
                  .shared_bytes = int(turns.shared_bytes),
                  .microseconds = predict_microseconds(work, machine, blocks)});
  }

  void launch(const Device& device, CUstream stream, const GemmLayout& layout,
              const Config& config) const override {
    const Workload& work = config.work;
    const OperandLayout& x = layout.x;
    FewRowsGlobals globals{strip_globals(layout, work.n, work.k, turns_of(work), config.threads / 32), work.m,
                           x.scale, x.k_scales};
    globals.from = layout.float_x.data ? layout.float_x
                                       : StridedMatrices{x.data.data, 0, x.data.row_stride, 1, x.data.type};
    globals.quantizing = x.k_scales.factors.data ? Quantizing::group : Quantizing::row;
    globals.to = layout.out;
    const int across = work.n / strip_rows;
    config.kernel->launch(device, stream,
                          {across, 1, true, config.threads, config.shared_bytes, config.blocks() / across},
                          &globals);
  }
};

const StripsFamily family;

}  // namespace
}  // namespace pytk
