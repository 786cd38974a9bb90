#include "planner.h"

#include <algorithm>
#include <cmath>

#include "../abi/nvfp4.h"
#include "cost.h"

namespace pytk {
namespace {

// 16 values take nine bytes in place of 32.
constexpr double nvfp4_density = 9. / 32;

// Other grids were the fastest for almost no shape.
constexpr ClusterShape multicast_grids[] = {{2, 1}, {1, 2}, {3, 1}, {1, 3}, {4, 1}, {1, 4}, {4, 2}, {2, 4}};

// Sizes stop this far short of 2^31, so that a patch over the edge overflows nothing.
constexpr int max_patch = 1024;

bool serves(const GemmTraits& traits, const Workload& work) {
  return traits.nvfp4 == work.nvfp4 && traits.x_type == work.x_type && traits.w_type == work.w_type &&
         traits.accumulation == work.accumulation && traits.w_transposed == work.w_transposed &&
         traits.permutes_k == work.permutes_k && (traits.swapped || !work.w_group_scales) &&
         (work.x_scales_copyable || !traits.copies_scales) && !(work.has_vectors && traits.scalars_only) &&
         !(work.blocked_scales && atom_rows % traits.tile_n);
}

std::vector<ClusterShape> cluster_shapes(const GemmTraits& traits, const Workload& work) {
  if (work.cluster)
    return {{work.cluster->m, work.cluster->n, std::min(work.cluster->k, work.k_iters(traits))}};
  std::vector<ClusterShape> shapes{{}};
  const int rows = ceil_div(work.m, traits.tile_m), cols = ceil_div(work.n, traits.tile_n);
  const bool only_pairs = work.groups || is_small_tile(traits.tile_m, traits.tile_n);
  for (const ClusterShape& grid : multicast_grids) {
    // Only operands that need no decoding are shared.
    if (work.nvfp4 == Nvfp4Operands::both || (work.nvfp4 == Nvfp4Operands::w && grid.m > 1)) continue;
    if (std::max(grid.m * traits.tile_m, grid.n * traits.tile_n) > max_patch) continue;
    if (grid.m <= rows && grid.n <= cols && (grid.size() == 2 || !only_pairs)) shapes.push_back(grid);
  }
  const int most = work.may_split_k ? std::min(max_cluster_size, work.k_iters(traits)) : 1;
  for (int split = 2; split <= most; ++split) shapes.push_back({.k = split});
  std::erase_if(shapes, [&](const ClusterShape& shape) { return traits.tile_m > shape.n * max_piece; });
  return shapes;
}

// A wave reads least when it covers a square, so a band is as tall as that square.
int choose_band(const GemmTraits& traits, const Config& config, int patch_rows) {
  const double side = std::sqrt(double(config.blocks()) * traits.tile_m * traits.tile_n);
  const int bands =
      std::max(1, int(std::lround(double(patch_rows) * traits.tile_m * config.cluster.m / side)));
  return ceil_div(patch_rows, bands);
}

}  // namespace

Machine Machine::modelled(int sms) {
  // A cluster cannot span two groups of SMs. These groups give the counts that an H100 SXM reports. Its other
  // eight SMs take only single blocks and pairs.
  constexpr int groups[] = {18, 18, 16, 16, 16, 16, 16, 8};
  Machine machine{.sms = sms, .bytes_per_us = 3.35e6};
  for (int per_sm : {1, 2}) {
    for (int size : {1, 2}) machine.resident[per_sm][size] = sms * per_sm / size;
    for (int size = 3; size <= max_cluster_size; ++size) {
      for (int in_group : groups) machine.resident[per_sm][size] += in_group * sms / 132 * per_sm / size;
    }
  }
  return machine;
}

double Workload::x_density() const { return nvfp4 == Nvfp4Operands::both ? nvfp4_density : 1; }
double Workload::w_density() const { return nvfp4 == Nvfp4Operands::none ? 1 : nvfp4_density; }

int Workload::w_matrices() const { return batches * std::clamp(groups, 1, m); }
double Workload::x_bytes() const { return x_density() * batches * m * k * size_of(x_type); }
double Workload::w_bytes() const { return w_density() * w_matrices() * n * k * size_of(w_type); }

int Workload::most_patches(const GemmTraits& traits, const ClusterShape& cluster) const {
  // Each group's end may cut a patch in two.
  const int rows = ceil_div(m, traits.tile_m * cluster.m) + std::min(groups, m - 1);
  return batches * rows * ceil_div(n, traits.tile_n * cluster.n);
}

double Workload::expected_patches(const GemmTraits& traits, const ClusterShape& cluster) const {
  if (groups <= 1)
    return double(batches) * ceil_div(m, traits.tile_m * cluster.m) * ceil_div(n, traits.tile_n * cluster.n);
  // Uneven groups waste half a patch each, and a group that is not empty takes at least one.
  const double used = std::min(groups, m), filled = m / used / (traits.tile_m * cluster.m);
  return used * (filled + 0.5 + 0.5 * std::exp(-2 * filled)) * ceil_div(n, traits.tile_n * cluster.n);
}

DenseSchedule Config::schedule() const {
  const GemmTraits& traits = *kernel->info.gemm;
  return DenseSchedule::make(work.batches, ceil_div(work.m, traits.tile_m), ceil_div(work.n, traits.tile_n),
                             work.k_iters(traits), cluster, clusters, band);
}

std::optional<Config> configure(const Workload& work, const Machine& machine, const Kernel& kernel,
                                ClusterShape cluster) {
  const GemmTraits& traits = *kernel.info.gemm;
  int room = machine.resident[kernel.info.blocks_per_sm][cluster.size()];
  // Nothing makes two blocks share an SM, so under a limit each block counts as one.
  if (work.max_sms) room = std::min(room, work.max_sms / cluster.size());
  const int patches = work.most_patches(traits, cluster);
  // A cluster that splits K takes one tile. With more tiles than clusters there is little to gain anyway.
  if (work.cluster && cluster.k > 1) room = patches;
  if (room < (cluster.k > 1 ? patches : 1)) return std::nullopt;
  Config config{.work = work, .kernel = &kernel, .cluster = cluster, .clusters = std::min(patches, room)};
  config.band = choose_band(traits, config, ceil_div(work.m, traits.tile_m * cluster.m));
  config.microseconds = predict_microseconds(config, machine);
  return config;
}

std::vector<Config> candidates(const Workload& work, const Machine& machine,
                               std::span<const Kernel> kernels) {
  std::vector<Config> configs;
  for (const Kernel& kernel : kernels) {
    if (!kernel.info.gemm || !serves(*kernel.info.gemm, work)) continue;
    for (const ClusterShape& cluster : cluster_shapes(*kernel.info.gemm, work)) {
      if (const auto config = configure(work, machine, kernel, cluster)) configs.push_back(*config);
    }
  }
  std::ranges::stable_sort(configs, {}, &Config::microseconds);
  return configs;
}

}  // namespace pytk
