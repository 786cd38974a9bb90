#include "cuts.h"

#include <algorithm>

#include "errors.h"

namespace pytk {
namespace {

// No second launch takes less, whatever its size.
constexpr double least_launch_us = 3;
// Planning the rest is slow, so it is done only for the likeliest cuts of the best configs.
constexpr size_t configs_to_cut = 16, cuts_to_plan = 4;
// Timed cuts took about this much longer than the predictions for their parts.
constexpr double cut_penalty_us = 2.5, cut_penalty = 1.015;

// Cuts keep rows on 16 bytes, and spare blocks of scales and NVFP4's atoms.
int cut_step(const Workload& work) {
  return work.accumulation == Accumulation::scaled || work.nvfp4 != Nvfp4Operands::none ? scale_group : 16;
}

// The config's whole waves, if it has some and more besides. The rest's time is a guess that errs low.
std::optional<Launches> cut_after_whole_waves(const Config& config, bool along_m, const Machine& machine) {
  const Workload& work = config.work;
  const GemmTraits& traits = *config.kernel->info.gemm;
  // A gated w is not in the output's order.
  if (!along_m && traits.fused.gated) return std::nullopt;
  const auto axis = along_m ? &Workload::m : &Workload::n;
  const int patch = along_m ? traits.tile_m * config.cluster.m : traits.tile_n * config.cluster.n;
  const int patches = work.most_patches(traits, config.cluster),
            across = patches / ceil_div(work.*axis, patch);
  const int lines = patches / config.clusters * config.clusters / across;
  const int64_t kept = int64_t{lines} * patch / cut_step(work) * cut_step(work);
  if (kept == 0 || patches % config.clusters == 0) return std::nullopt;

  Workload first = work, rest = work;
  first.*axis = kept, rest.*axis -= kept;
  const Config whole_waves = *configure(first, machine, *config.kernel, config.cluster);
  const Config guess{.work = rest,
                     .microseconds = least_launch_us + whole_waves.microseconds * (rest.*axis) / kept};
  return Launches{whole_waves, guess, along_m ? Origin{.row = int(kept)} : Origin{.col = int(kept)}};
}

template <class Pointer>
void advance(Pointer& data, int64_t elements, DType type) {
  if (data) data = const_cast<char*>(static_cast<const char*>(data)) + elements * size_of(type);
}

void skip_rows(Factors& factors, int rows) { advance(factors.data, rows * factors.row_stride, factors.type); }

void keep_rows(Matrices& matrices, int64_t first, int64_t count) {
  advance(matrices.data, first * matrices.row_stride, matrices.type);
  matrices.rows = count;
}

void keep_rows_of_w(GemmLayout& layout, int first, const Workload& part) {
  if (layout.w_transposed) {
    advance(layout.w.data, first, layout.w.type);
    layout.w.cols = part.n;
    return;
  }
  if (part.nvfp4 == Nvfp4Operands::none) return keep_rows(layout.w, first, part.n);
  const int rows_each = layout.w_blocks.layout == Nvfp4Layout::prepacked ? piece_rows : 1;
  keep_rows(layout.w, first / rows_each, ceil_div(part.n, rows_each));
  if (layout.w_blocks.layout == Nvfp4Layout::blocked) {
    const int64_t slabs = ceil_div(part.k, nvfp4_slab);
    keep_rows(layout.w_blocks.matrices, first / atom_rows * slabs, ceil_div(part.n, atom_rows) * slabs);
  } else {
    keep_rows(layout.w_blocks.matrices, first / rows_each, layout.w.rows);
  }
}

}  // namespace

double Launches::microseconds() const {
  return rest ? (first.microseconds + rest->microseconds) * cut_penalty + cut_penalty_us : first.microseconds;
}

Workload Launches::whole() const {
  Workload work = rest ? rest->work : first.work;
  work.m += cut.row, work.n += cut.col;
  return work;
}

std::vector<Launches> ways_to_launch(const Workload& work, const Machine& machine,
                                     std::span<const Kernel> kernels) {
  const std::vector<Config> configs = candidates(work, machine, kernels);
  if (configs.empty()) fail<RuntimeError>("pytk: no kernel serves this call");
  const Launches single{configs.front()};
  if (work.groups || work.max_sms || work.cluster || work.nvfp4 == Nvfp4Operands::both) return {single};

  std::vector<Launches> ways;
  for (const Config& config : std::span(configs).first(std::min(configs.size(), configs_to_cut))) {
    for (bool along_m : {true, false}) {
      const auto cut = cut_after_whole_waves(config, along_m, machine);
      if (cut && cut->microseconds() < single.microseconds()) ways.push_back(*cut);
    }
  }
  std::ranges::stable_sort(ways, {}, &Launches::microseconds);
  ways.resize(std::min(ways.size(), cuts_to_plan));
  for (Launches& way : ways) way.rest = candidates(way.rest->work, machine, kernels).front();
  ways.push_back(single);
  std::ranges::stable_sort(ways, {}, &Launches::microseconds);
  return ways;
}

GemmLayout part_of(GemmLayout layout, Origin origin, const Workload& part) {
  layout.m = part.m;
  keep_rows(layout.x, origin.row, part.m);
  keep_rows_of_w(layout, origin.col, part);
  Output& out = layout.out;
  advance(out.data, origin.row * out.row_stride + origin.col * out.col_stride, out.type);
  skip_rows(layout.x_scale, origin.row);
  skip_rows(layout.w_scale, origin.col);
  skip_rows(layout.bias, origin.col);
  skip_rows(layout.x_groups.factors, origin.row >> layout.x_groups.row_shift);
  skip_rows(layout.w_groups.factors, origin.col >> layout.w_groups.row_shift);
  return layout;
}

}  // namespace pytk
