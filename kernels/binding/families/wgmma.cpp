#include "binding/families/wgmma.h"

#include <algorithm>
#include <cmath>

#include "binding/families/stream_k.h"
#include "binding/families/wgmma_cost.h"
#include "binding/families/wgmma_params.h"
#include "binding/formats/format.h"

namespace pytk {
namespace {

// Other grids were the fastest for almost no shape.
constexpr ClusterShape multicast_grids[] = {{2, 1}, {1, 2}, {3, 1}, {1, 3}, {4, 1}, {1, 4}, {4, 2}, {2, 4}};

// Sizes stop this far short of 2^31, so that a patch over the edge overflows nothing.
constexpr int max_patch = 1024;

int most_patches(const Workload& work, const GemmTraits& traits, const ClusterShape& cluster) {
  // Each group's end may divide a patch in two.
  const int rows = ceil_div(work.m, traits.tile_m * cluster.m) + std::min(work.groups, work.m - 1);
  return work.batches * rows * ceil_div(work.n, traits.tile_n * cluster.n);
}

bool can_run_in(const ClusterShape& shape, const GemmTraits& traits, const Workload& work) {
  const bool only_pairs = work.groups || is_small_tile(traits.tile_m, traits.tile_n);
  return (shape.m == 1 || traits.w.multicasts) && (shape.n == 1 || traits.x.multicasts) &&
         (shape.k == 1 || (traits.splits_k && !shape.multicasts())) &&
         (shape.m * shape.n <= 2 || !only_pairs) && traits.tile_m <= shape.n * max_wgmma_cols;
}

std::vector<ClusterShape> shapes_to_try(const GemmTraits& traits, const Workload& work) {
  const int k_iters = ceil_div(work.k, traits.tile_k);
  if (work.has_cluster()) return {{work.cluster.m, work.cluster.n, std::min(work.cluster.k, k_iters)}};
  std::vector<ClusterShape> shapes{{}};
  const int rows = ceil_div(work.m, traits.tile_m), cols = ceil_div(work.n, traits.tile_n);
  for (const ClusterShape& grid : multicast_grids) {
    if (grid.m <= rows && grid.n <= cols &&
        std::max(grid.m * traits.tile_m, grid.n * traits.tile_n) <= max_patch)
      shapes.push_back(grid);
  }
  const int most = work.may_split_k ? std::min(max_cluster_size, k_iters) : 1;
  for (int split = 2; split <= most; ++split) shapes.push_back({.k = split});
  return shapes;
}

// Of the square of the output that is as large as one wave.
double wave_side(const Config& config) {
  return std::sqrt(double(config.blocks()) * config.traits().tile_m * config.traits().tile_n);
}

// A wave reads least when it covers a square, so a band is as tall as that square. Fixed bands of 2, 4 and 16
// rows measured between 4% slower and 0.5% faster.
int choose_band(const Config& config) {
  const int patch_height = config.traits().tile_m * config.cluster.m,
            patch_rows = ceil_div(config.work.m, patch_height);
  const double bands = double(patch_rows) * patch_height / wave_side(config);
  return ceil_div(patch_rows, std::max(1, int(std::lround(bands))));
}

TileOrder tile_order(const Config& config) {
  const Workload& work = config.work;
  const GemmTraits& traits = config.traits();
  return TileOrder::make(work.batches, ceil_div(work.m, traits.tile_m), ceil_div(work.n, traits.tile_n),
                         ceil_div(work.k, traits.tile_k), config.cluster, config.clusters,
                         choose_band(config));
}

// Blocks drift apart only over several waves. Each wait costs 1 to 2 us, which pays only where a wave's
// inputs are well over the size of L2.
int lockstep_waves(const Config& config) {
  const GemmTraits& traits = config.traits();
  const int waves = config.order.patches / config.clusters;
  const double wave_bytes = 2 * wave_side(config) * config.work.k * size_of(traits.x.type);
  return traits.keeps_lockstep && !config.work.is_ragged() && waves >= 3 && wave_bytes > 75e6 ? waves : 0;
}

// How many such clusters run at once.
int room_for(const ClusterShape& cluster, const Kernel& kernel, const Workload& work,
             const Machine& machine) {
  const int room = machine.resident[kernel.info.blocks_per_sm][cluster.size()];
  // Nothing makes two blocks share an SM, so under a limit each block counts as one.
  return work.max_sms ? std::min(room, work.max_sms / cluster.size()) : room;
}

// A router's counts scatter about their mean as chance would have it, and by a little more, since some
// experts are favoured.
double patches_of_routed_group(double mean, int height) {
  constexpr double favour = 0.1;
  const double spread = std::sqrt(mean + favour * favour * mean * mean);
  if (spread > height) return mean / height + 0.5;
  double patches = 1 - std::exp(-mean);
  for (double rows = height + 0.5; rows < mean + 4 * spread; rows += height)
    patches += std::erfc((rows - mean) / (spread * std::sqrt(2.))) / 2;
  return patches;
}

// Blocks that start early take the first SMs to fall free, two on each if they fit. That halves the speed of
// those that decode, so where there are SMs for all, they ask for too much shared memory to fit twice. It
// costs up to 0.5 us where one call repeats, and saved up to a quarter of the time between layers of other
// widths.
bool keeps_blocks_apart(const Config& config, const Machine& machine) {
  return config.traits().w.decoded && config.kernel->info.blocks_per_sm > 1 &&
         config.clusters <= machine.resident[1][config.cluster.size()];
}

// The cost model is fitted to one call repeated in a graph. This breaks near ties by what that cannot show.
double untimed_microseconds(const Config& config, const Machine& machine) {
  // Stream-K's workspace costs the host an allocation.
  constexpr double stream_k_us = 0.3;
  // Between layers of other widths, two blocks on an SM measured faster than one block that takes two turns.
  constexpr double shared_sm_us = -0.1;
  return config.stream_k.exists() * stream_k_us + (config.blocks() > machine.sms) * shared_sm_us;
}

class WgmmaFamily final : public Family {
 public:
  WgmmaFamily() : Family(wgmma_family) {}

  void add_candidates(const Workload& work, const Machine& machine, const Kernel& kernel,
                      std::vector<Config>& to) const override {
    const GemmTraits& traits = *kernel.info.gemm;
    const auto add = [&](Config config) {
      config.order = tile_order(config);
      config.lockstep_waves = lockstep_waves(config);
      config.microseconds = predict_microseconds(config, machine) + untimed_microseconds(config, machine);
      if (keeps_blocks_apart(config, machine)) config.shared_bytes = over_half_an_sm_bytes;
      to.push_back(config);
    };
    for (const ClusterShape& cluster : shapes_to_try(traits, work)) {
      if (!can_run_in(cluster, traits, work)) continue;
      const int patches = most_patches(work, traits, cluster),
                room = room_for(cluster, kernel, work, machine);
      // A cluster that splits K takes one tile. With more tiles than clusters, stream-K does better anyway.
      if (cluster.k > 1 ? room < patches && !work.has_cluster() : room == 0) continue;
      Config config{work,
                    this,
                    &kernel,
                    cluster,
                    cluster.k > 1 ? patches : std::min(patches, room),
                    kernel.info.threads,
                    kernel.info.shared_bytes};
      add(config);
      if (const auto streamed = with_stream_k(config, machine, patches, room)) add(*streamed);
    }
  }

  void launch(const Device& device, CUstream stream, const GemmLayout& layout,
              const Config& config) const override {
    alignas(CUtensorMap) char globals[GemmTraits::most_globals_bytes];
    fill_globals({layout, config, config.work, config.traits()}, globals);
    config.launch(device, stream, globals);
  }
};

const WgmmaFamily family;

}  // namespace

double expected_patches(const Config& config) {
  const Workload& work = config.work;
  const int height = config.traits().tile_m * config.cluster.m,
            cols = ceil_div(work.n, config.traits().tile_n * config.cluster.n);
  if (work.groups <= 1) return double(work.batches) * ceil_div(work.m, height) * cols;
  if (work.routed_rows)
    return work.groups * patches_of_routed_group(double(work.routed_rows) / work.groups, height) * cols;
  // Uneven groups waste half a patch each, and a group that is not empty takes at least one.
  const double used = std::min(work.groups, work.m), filled = work.m / used / height;
  return used * (filled + 0.5 + 0.5 * std::exp(-2 * filled)) * cols;
}

}  // namespace pytk
