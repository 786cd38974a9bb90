// A slab's time is the slowest of its SM's tensor cores, its shared memory, its inbound link and its own
// chain of waits. The call's time is the slowest of its busiest SM, L2 and device memory. "Slowest" is a soft
// maximum, because these never overlap perfectly.
#include "cost.h"

#include <algorithm>
#include <cmath>

namespace pytk {
namespace {

// Fitted on an H200 to tools/sweep_configs.py's timings of layer shapes from M = 1 to 5000. Times are in
// cycles unless named otherwise; a row is 128 bytes and a column is one of the accumulator's.
constexpr double start_us = 1.5;
constexpr double pair_us = 0.1;
constexpr double early_start_us = 0.2;
constexpr double per_read_row = 0.8;
constexpr double per_loaded_row = 1.8;
constexpr double per_stage = 150;
constexpr double per_promoted_col = 0.5;
constexpr double per_scaled_col = 0.3;
constexpr double per_swapped_scaled_col = 2;
constexpr double per_decoded_row = 1.6;
constexpr double per_decoded_col = 1.8;
constexpr double decoding_latency = 150;
constexpr double load_latency = 1500;
constexpr double per_tile = 800;
constexpr double per_output = 0.05;
constexpr double per_swapped_output = 0.02;
constexpr double per_split = 500;
constexpr double per_split_col = 1.5;
constexpr double exposed_finish = 0.6;
constexpr double l2_megabytes_per_us = 12;
constexpr double memory_efficiency = 0.89;
constexpr double exposed_output = 0.7;
constexpr double throttling = 0.2;
constexpr double slab_hardness = 7;
constexpr double call_hardness = 4;
constexpr double cycles_per_us = 1950;

double soft_max(double hardness, std::initializer_list<double> times) {
  double sum = 0;
  for (double time : times) sum += std::pow(time, hardness);
  return std::pow(sum, 1 / hardness);
}

}  // namespace

double predict_microseconds(const Config& config, const Machine& machine) {
  const Workload& work = config.work;
  const GemmTraits& traits = *config.kernel->info.gemm;
  const ClusterShape& cluster = config.cluster;
  const double rows = traits.swapped ? traits.tile_n : traits.tile_m,
               cols = traits.swapped ? traits.tile_m : traits.tile_n;
  const double x_rows = (cluster.n > 1 ? traits.tile_m : std::min(work.m, traits.tile_m)) * work.x_density(),
               w_rows = std::min(work.n, traits.tile_n) * work.w_density();
  const double stage_slabs = traits.tile_k * size_of(traits.x_type) / slab_bytes;
  const double slabs = ceil_div(work.k_iters(traits), cluster.k) * stage_slabs;

  const double patches = work.expected_patches(traits, cluster), tiles = patches * cluster.size();
  const double turns =
      work.groups > 1 ? std::max(1., patches / config.clusters + 0.5) : std::ceil(patches / config.clusters);
  const bool shares_sms = std::min<double>(config.clusters, patches) > machine.resident[1][cluster.size()];
  const double neighbours = shares_sms ? 2 : 1;

  const bool scaled = traits.accumulation == Accumulation::scaled,
             promoted = traits.accumulation != Accumulation::direct;
  const bool decodes = traits.nvfp4 != Nvfp4Operands::none, decodes_x = traits.nvfp4 == Nvfp4Operands::both;
  const double decoding = decodes * rows * per_decoded_row + decodes_x * cols * per_decoded_col;
  const double tensor = rows * cols / 32;
  const double chain = std::max(2 * cols, cols + 64) + per_stage / stage_slabs + decodes * decoding_latency +
                       cols * (promoted * per_promoted_col +
                               scaled * (per_scaled_col + traits.swapped * per_swapped_scaled_col));
  const double slab = soft_max(
      slab_hardness, {neighbours * tensor, neighbours * rows / 64 * (64 * !decodes + cols) * per_read_row,
                      neighbours * decoding, neighbours * (x_rows + w_rows) * per_loaded_row, chain,
                      load_latency / (traits.stages * stage_slabs)});
  const double finish = per_tile + rows * cols * (per_output + traits.swapped * per_swapped_output) +
                        (cluster.k > 1 ? per_split + cols * cluster.k * per_split_col : 0);
  const double sm_cycles = turns * slabs * slab + (turns - 1) * finish * exposed_finish;

  // The clock drops as more of the card's tensor cores are busy.
  const double sm_us = (sm_cycles + throttling * tiles * slabs * tensor / machine.sms) / cycles_per_us;
  const double l2_us =
      tiles * slabs * (x_rows / cluster.n + w_rows / cluster.m) * slab_bytes / (l2_megabytes_per_us * 1e6);
  const double output_bytes = double(work.batches) * work.m * work.n * work.out_bytes;
  const double memory_us =
      (work.input_bytes() + exposed_output * output_bytes) / (machine.bytes_per_us * memory_efficiency);
  const bool starts_early = config.kernel->info.blocks_per_sm > 1 && !shares_sms;
  return start_us + (cluster.m * cluster.n > 1) * pair_us - starts_early * early_start_us +
         soft_max(call_hardness, {sm_us, l2_us, memory_us}) + finish / cycles_per_us;
}

}  // namespace pytk
