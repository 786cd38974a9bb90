// A slab's time is the slowest of its SM's tensor cores, its shared memory, its inbound link and its own
// chain of waits. The call's time is the slowest of its busiest SM, L2 and device memory. "Slowest" is a soft
// maximum, because these never overlap perfectly.
#include "cost.h"

#include <algorithm>
#include <cmath>

namespace pytk {
namespace {

// Fitted to tools/sweep_configs.py's timings of layer shapes on an H100 and an H200, by
// tools/fit_cost_model.py. The fit aims at the right ranking, so a constant alone is no measurement. Times
// are in cycles unless named otherwise; a row is 128 bytes and a column is one of the accumulator's.
constexpr double start_us = 1.35;
constexpr double pair_us = 0.311;
constexpr double per_sharer_us = 0.0897;
constexpr double lockstep = 0.00617;
constexpr double early_start_us = 0.629;
constexpr double crowding = 0.115;
constexpr double pair_crowding = 0.267;
constexpr double sitting_out = 1;
constexpr double per_read_row = 1.17;
constexpr double per_loaded_row = 0.625;
constexpr double per_fetched_row = 1.93;
constexpr double per_fresh_row = 4.37;
constexpr double per_stage = 249;
constexpr double per_promoted_col = 0.3;
constexpr double per_scaled_col = 1.65;
constexpr double per_copied_col = 1.06;
constexpr double per_swapped_scaled_col = 2.44;
constexpr double per_decoded_row = 4.8;
constexpr double per_decoded_col = 8.53;
constexpr double decoding_latency = 246;
constexpr double load_latency = 1850;
constexpr double shared_latency = 0.137;
constexpr double per_store_round = 903;
constexpr double per_tile = 1800;
constexpr double per_output = 0.158;
constexpr double per_swapped_output = 0.0566;
constexpr double per_split = 526;
constexpr double per_split_col = 4.7;
constexpr double per_split_output = 0.0661;
constexpr double exposed_finish = 0.672;
constexpr double l2_megabytes_per_us = 99.9;
constexpr double memory_efficiency = 1.14;
constexpr double unevenness = 0.346;
constexpr double rereading = 0.548;
constexpr double exposed_output = 0.0688;
constexpr double throttling = 0.312;
constexpr double cycles_per_us = 2770;

// Planning takes hundreds of these, so their powers are ones that need no pow.
template <class... Times>
double soft_max(Times... times) {
  return std::sqrt(((times * times) + ...));
}

template <class... Times>
double firm_max(Times... times) {
  return std::sqrt(soft_max(times * times...));
}

}  // namespace

double predict_microseconds(const Config& config, const Machine& machine) {
  const Workload& work = config.work;
  const GemmTraits& traits = *config.kernel->info.gemm;
  const ClusterShape& cluster = config.cluster;
  const double rows = traits.swapped ? traits.tile_n : traits.tile_m,
               cols = traits.swapped ? traits.tile_m : traits.tile_n;
  const double x_rows = std::min(work.m, traits.tile_m) * work.x_density(),
               w_rows = std::min(work.n, traits.tile_n) * work.w_density();
  const double stage_slabs = traits.tile_k * size_of(traits.x_type) / slab_bytes;
  const double slabs = ceil_div(work.k_iters(traits), cluster.k) * stage_slabs;

  const double patches = work.expected_patches(traits, cluster), tiles = patches * cluster.size();
  const double turns =
      work.groups > 1 ? std::max(1., patches / config.clusters + 0.5) : std::ceil(patches / config.clusters);
  const bool shares_sms = std::min<double>(config.clusters, patches) > machine.resident[1][cluster.size()];
  // Blocks of clusters often land on one SM if they fit, even while others are idle.
  const bool may_share = config.kernel->info.blocks_per_sm > 1;
  const double neighbours =
      shares_sms ? 2 : 1 + may_share * (cluster.size() > 2 ? crowding : (cluster.size() - 1) * pair_crowding);

  const bool scaled = traits.accumulation == Accumulation::scaled,
             promoted = traits.accumulation != Accumulation::direct;
  const bool decodes = traits.nvfp4 != Nvfp4Operands::none, decodes_x = traits.nvfp4 == Nvfp4Operands::both;
  const double decoding = decodes * rows * per_decoded_row + decodes_x * cols * per_decoded_col;
  // A warpgroup past the end of its group sits the tile out.
  const double patch_cols = ceil_div(work.n, traits.tile_n * cluster.n);
  const double busy =
      work.groups > 1 && !traits.swapped
          ? std::min(1., (work.m + 32. * work.w_matrices()) * patch_cols / (patches * cluster.m * rows))
          : 1;
  const double tensor = rows * cols / 32 * (1 - std::min(1., sitting_out) * (1 - busy));
  const double multiplying = std::max(2 * cols, cols + 64);
  const double between = per_stage / stage_slabs + decodes * decoding_latency +
                         cols * (promoted * per_promoted_col +
                                 scaled * ((traits.copies_scales ? per_copied_col : per_scaled_col) +
                                           traits.swapped * per_swapped_scaled_col));
  const double chain = traits.frees_late ? std::max(multiplying, between) : multiplying + between;
  const double fetched_rows = x_rows / cluster.n + w_rows / cluster.m;
  // Rows of w that no other block has brought into L2 arrive more slowly.
  const double fresh_rows = w_rows / std::max(1., patches * cluster.m / patch_cols / work.w_matrices());
  const double slab =
      firm_max(neighbours * tensor, neighbours * rows / 64 * (64 * !decodes + cols) * per_read_row,
               neighbours * decoding,
               neighbours * ((x_rows + w_rows) * per_loaded_row + fetched_rows * per_fetched_row), chain,
               neighbours * fresh_rows * per_fresh_row,
               load_latency * (1 + shared_latency * cluster.multicasts()) / (traits.stages * stage_slabs));
  const double store_rounds = std::ceil(cols / 128);
  const double finish =
      per_tile + store_rounds * per_store_round +
      rows * cols * (per_output + traits.swapped * per_swapped_output) +
      (cluster.k > 1 ? per_split + cols * (cluster.k * per_split_col + rows * per_split_output) : 0);
  const int partners = cluster.m + cluster.n - 2;
  const double sm_cycles =
      turns * slabs * slab * (1 + partners * lockstep) + (turns - 1) * finish * exposed_finish;

  // The clock drops as more of the card's tensor cores are busy.
  const double sm_us = (sm_cycles + throttling * tiles * slabs * tensor / machine.sms) / cycles_per_us;
  const double l2_us = tiles * slabs * fetched_rows * slab_bytes / (l2_megabytes_per_us * 1e6);
  // What several clusters read must reach both halves of L2.
  const auto with_rereads = [](double bytes, double readers) {
    return bytes * (1 + rereading * (1 - 1 / readers));
  };
  const double input_bytes = with_rereads(work.x_bytes(), patch_cols) +
                             with_rereads(work.w_bytes(), patches / patch_cols / work.w_matrices());
  // SMs that are left with more tiles than the rest cannot keep the memory busy alone.
  const double excess = turns * (1 + shares_sms) * std::min(config.blocks(), machine.sms) / tiles - 1;
  const double memory_us = (input_bytes + exposed_output * work.out_total_bytes()) *
                           (1 + unevenness * excess) / (machine.bytes_per_us * memory_efficiency);
  // The share of its clusters that find room while a call like it still runs.
  const double room = machine.resident[config.kernel->info.blocks_per_sm][cluster.size()];
  const double starts_early = std::clamp(room / config.clusters - 1, 0., 1.);
  return start_us + cluster.multicasts() * (pair_us + partners * per_sharer_us) -
         starts_early * early_start_us + soft_max(sm_us, l2_us, memory_us) + finish / cycles_per_us;
}

}  // namespace pytk
