// A slab's time is the slowest of its SM's tensor cores, its shared memory, its inbound link and its own
// chain of waits. The call's time is the slowest of its busiest SM, L2 and device memory. "Slowest" is a soft
// maximum, because these never overlap perfectly.
#include "binding/families/wgmma_cost.h"

#include <algorithm>
#include <cmath>

#include "binding/families/wgmma.h"

namespace pytk {
namespace {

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

double predict_microseconds(const Config& config, const Machine& machine, const CostConstants& c) {
  const Workload& work = config.work;
  const GemmTraits& traits = config.traits();
  const ClusterShape& cluster = config.cluster;
  const double rows = traits.swapped ? traits.tile_n : traits.tile_m,
               cols = traits.swapped ? traits.tile_m : traits.tile_n;
  // A row that is decoded takes less room in memory than in wgmma's operand.
  const double x_rows = std::min(work.m, traits.tile_m) * work.x.bytes_per_value() / size_of(traits.x.type),
               w_rows = std::min(work.n, traits.tile_n) * work.w.bytes_per_value() / size_of(traits.w.type);
  const double stage_slabs = traits.tile_k * size_of(traits.x.type) / slab_bytes;
  const double slabs = ceil_div(ceil_div(work.k, traits.tile_k), cluster.k) * stage_slabs;

  const double patches = expected_patches(config), tiles = patches * cluster.size();
  const double turns =
      work.groups > 1 ? std::max(1., patches / config.clusters + 0.5) : std::ceil(patches / config.clusters);
  const bool shares_sms = std::min<double>(config.clusters, patches) > machine.resident[1][cluster.size()];
  // Blocks of clusters often land on one SM if they fit, even while others are idle.
  const bool may_share = config.kernel->info.blocks_per_sm > 1;
  const double neighbours =
      shares_sms ? 2
                 : 1 + may_share * (cluster.size() > 2 ? c.crowding : (cluster.size() - 1) * c.pair_crowding);

  const bool scaled = traits.accumulation == Accumulation::scaled,
             promoted = traits.accumulation != Accumulation::direct;
  const bool decodes = traits.w.decoded, decodes_x = traits.x.decoded;
  const bool copies_scales = traits.demands & Feature::x_scales_fit_tma;
  const double decoding = decodes * rows * c.per_decoded_row + decodes_x * cols * c.per_decoded_col;
  // A warpgroup past the end of its group skips the tile.
  const double patch_cols = ceil_div(work.n, traits.tile_n * cluster.n);
  const double busy =
      work.groups > 1 && !traits.swapped
          ? std::min(1., (work.m + 32. * work.w_matrices()) * patch_cols / (patches * cluster.m * rows))
          : 1;
  const double tensor = rows * cols / 32 * (1 - std::min(1., c.skipping) * (1 - busy));
  const double multiplying = std::max(2 * cols, cols + 64);
  const double between = c.per_stage / stage_slabs + decodes * c.decoding_latency +
                         cols * (promoted * c.per_promoted_col +
                                 scaled * ((copies_scales ? c.per_copied_col : c.per_scaled_col) +
                                           traits.swapped * c.per_swapped_scaled_col));
  const double chain = traits.frees_late ? std::max(multiplying, between) : multiplying + between;
  const double fetched_rows = x_rows / cluster.n + w_rows / cluster.m;
  // Rows of w that no other block has brought into L2 arrive more slowly.
  const double fresh_rows = w_rows / std::max(1., patches * cluster.m / patch_cols / work.w_matrices());
  const double slab = firm_max(
      neighbours * tensor, neighbours * rows / 64 * (64 * !decodes + cols) * c.per_read_row,
      neighbours * decoding,
      neighbours * ((x_rows + w_rows) * c.per_loaded_row + fetched_rows * c.per_fetched_row), chain,
      neighbours * fresh_rows * c.per_fresh_row,
      c.load_latency * (1 + c.shared_latency * cluster.multicasts()) / (traits.stages * stage_slabs));
  const double store_rounds = std::ceil(cols / 128);
  const double finish =
      c.per_tile + store_rounds * c.per_store_round +
      rows * cols * (c.per_output + traits.swapped * c.per_swapped_output) +
      (cluster.k > 1 ? c.per_split + cols * (cluster.k * c.per_split_col + rows * c.per_split_output) : 0);
  const int partners = cluster.m + cluster.n - 2;
  const double sm_cycles =
      turns * slabs * slab * (1 + partners * c.lockstep) + (turns - 1) * finish * c.exposed_finish;

  // The clock drops as more of the card's tensor cores are busy.
  const double sm_us = (sm_cycles + c.throttling * tiles * slabs * tensor / machine.sms) / c.cycles_per_us;
  const double l2_us = tiles * slabs * fetched_rows * slab_bytes / (c.l2_megabytes_per_us * 1e6);
  // What several clusters read must reach both halves of L2.
  const auto with_rereads = [&](double bytes, double readers) {
    return bytes * (1 + c.rereading * (1 - 1 / readers));
  };
  const double input_bytes = with_rereads(work.x_bytes(), patch_cols) +
                             with_rereads(work.w_bytes(), patches / patch_cols / work.w_matrices());
  // SMs that are left with more tiles than the rest cannot keep the memory busy alone.
  const double excess = turns * (1 + shares_sms) * std::min(config.blocks(), machine.sms) / tiles - 1;
  const double memory_us = (input_bytes + c.exposed_output * work.out_bytes()) * (1 + c.unevenness * excess) /
                           (machine.bytes_per_us * c.memory_efficiency);
  // The share of its clusters that find room while a call like it still runs.
  const double room = machine.resident[config.kernel->info.blocks_per_sm][cluster.size()];
  const double starts_early = std::clamp(room / config.clusters - 1, 0., 1.);
  return c.start_us + cluster.multicasts() * (c.pair_us + partners * c.per_sharer_us) -
         starts_early * c.early_start_us + soft_max(sm_us, l2_us, memory_us) + finish / c.cycles_per_us;
}

}  // namespace pytk
