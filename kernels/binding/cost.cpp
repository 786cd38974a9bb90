// A tile's time is the slowest of its SM's tensor cores, shared memory and inbound link. The call's time is
// the slowest of its busiest SM, L2 and device memory, blended because they never overlap perfectly.
#include "cost.h"

#include <algorithm>
#include <cmath>

namespace pytk {
namespace {

constexpr double cycles_per_us = 1750;
constexpr double start_us = 1.9;
constexpr double cycles_per_loaded_row = 1.9;  // of 128 bytes
constexpr double stage_cycles = 200;           // from one stage's last wgmma to the next one's first
constexpr double l2_bytes_per_us = 10.3e6;
constexpr double throttling = 0.12;  // of the clock, when every tensor core is busy

double blend(std::initializer_list<double> times) {
  double sum = 0;
  for (double time : times) sum += std::pow(time, 5);
  return std::pow(sum, 1. / 5);
}

}  // namespace

double predict_microseconds(const Config& config, const Machine& machine) {
  const Workload& work = config.work;
  const GemmTraits& traits = *config.kernel->info.gemm;
  const ClusterShape& cluster = config.cluster;
  const int rows = traits.swapped ? traits.tile_n : traits.tile_m,
            cols = traits.swapped ? traits.tile_m : traits.tile_n;
  const int slabs_per_stage = traits.tile_k * size_of(traits.x_type) / slab_bytes;
  const double x_rows = cluster.n > 1 ? traits.tile_m : std::min(work.m, traits.tile_m),
               w_rows = std::min(work.n, traits.tile_n);
  const double patches = work.expected_patches(traits, cluster), tiles = patches * cluster.size();
  const double slabs = ceil_div(work.k_iters(traits), cluster.k) * slabs_per_stage;

  const double tensor = rows * cols / 32., reads = rows / 64 * (64. + cols);
  const double alone = std::max(2., 1 + 64. / cols) * cols + stage_cycles / slabs_per_stage;
  const double slab = blend({std::max(tensor, reads), (x_rows + w_rows) * cycles_per_loaded_row}) * 0.9;
  const double finish = 500 + rows * cols / 16. + (cluster.k > 1 ? 500 + cols * (4. + cluster.k) : 0);
  const double turns = std::ceil(patches / config.clusters),
               sharing = std::ceil(double(config.blocks()) / machine.sms);
  const double sm_cycles = turns * slabs * std::max({slab * sharing, alone, tensor});

  const double busy = tiles * slabs * tensor / (machine.sms * sm_cycles);
  const double sm_us = sm_cycles * (1 + throttling * busy) / cycles_per_us;
  const double l2_us =
      tiles * slabs * (x_rows / cluster.n + w_rows / cluster.m) * slab_bytes / l2_bytes_per_us;
  const double memory_us = work.input_bytes() / machine.bytes_per_us;
  return start_us + blend({sm_us, l2_us, memory_us}) + turns * finish / cycles_per_us;
}

}  // namespace pytk
