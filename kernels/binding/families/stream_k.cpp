#include "binding/families/stream_k.h"

#include <algorithm>
#include <cmath>
#include <random>

namespace pytk {
namespace {

// What it takes to pass on one tile's partial sums, counted in that tile's stages.
struct Exchange {
  double sending, adding;
};

Exchange exchange_of(const Config& config, const Machine& machine) {
  const Workload& work = config.work;
  const GemmTraits& traits = config.traits();
  // Rough figures for one SM. A sender also waits for a fence, and an owner for its first load.
  // Allowing a sender 2.5 times as long measured 0.5% slower.
  constexpr double byte_products_per_us = 7e6, sent_bytes_per_us = 160e3, added_bytes_per_us = 110e3;
  constexpr double fence_us = 0.4, load_us = 0.5;
  const double outputs = traits.tile_m * traits.tile_n;
  const double multiplying_us = outputs * traits.tile_k * size_of(traits.x.type) / byte_products_per_us;
  const double fresh_bytes =
      traits.tile_n * traits.tile_k * work.w.bytes_per_value() / ceil_div(work.m, traits.tile_m);
  const double stage_us = config.kernel->info.blocks_per_sm *
                          std::max({0.2, multiplying_us, fresh_bytes * machine.sms / machine.bytes_per_us});
  return {(fence_us + 4 * outputs / sent_bytes_per_us) / stage_us,
          (load_us + 4 * outputs / added_bytes_per_us) / stage_us};
}

// Every sender should be done, its sending included, as the owner ends its own range.
std::optional<StreamKWave> share_last_wave(int patches, int clusters, int k_iters, Exchange exchange) {
  const int left = patches % clusters;
  if (left == 0) return std::nullopt;
  // The owner adds the partial sums one after another, so past this many ranges it loses more than it gains.
  const int worthwhile =
      int(std::clamp<double>(std::sqrt(k_iters / exchange.adding) + 0.5, 1, most_partials));
  const int ranges = std::min(clusters / left, worthwhile), idle = clusters - ranges * left;
  StreamKWave wave{.patches = Divisor::of(left), .long_ranges = ranges};
  if (idle > 0 && ranges < worthwhile) {
    const int turns = ceil_div(left, idle);
    const double iters =
        (k_iters + ranges * exchange.sending) / (ranges * double(turns) + 1) - exchange.sending;
    if (iters >= std::max(1., ranges * exchange.adding))
      wave.spares = ceil_div(left, turns), wave.spare_iters = int(iters);
  }
  const int rest = k_iters - wave.spare_iters;
  wave.long_iters = int(std::lround((rest - exchange.sending) / ranges));
  wave.owner_iters = rest - (ranges - 1) * wave.long_iters;
  wave.round = patches / clusters;
  return wave.partials() > 0 && std::min(wave.long_iters, wave.owner_iters) > 0 ? std::optional(wave)
                                                                                : std::nullopt;
}

}  // namespace

std::optional<Config> with_stream_k(Config config, const Machine& machine, int patches, int room) {
  const Workload& work = config.work;
  const GemmTraits& traits = config.traits();
  // The host does not know a grouped GEMM's last wave, and a cluster that the call sets says how K is split.
  if (!traits.streams_k || !work.may_split_k || work.is_ragged() || work.has_cluster() ||
      config.cluster.k > 1)
    return std::nullopt;
  const auto wave =
      share_last_wave(patches, room, ceil_div(work.k, traits.tile_k), exchange_of(config, machine));
  // Shorter ranges than this were never the fastest way, and are hard to predict.
  constexpr int least_bytes_of_k = 8 * slab_bytes;
  if (!wave || int64_t{wave->owner_iters} * traits.tile_k * size_of(traits.x.type) < least_bytes_of_k)
    return std::nullopt;
  config.stream_k = *wave;
  config.clusters = wave->round ? room : wave->clusters();
  const int warps = wave->patches.value * config.cluster.size() * traits.accumulator_rows() / 16;
  config.partials_bytes = int64_t{warps} * wave->partials() * partial_bytes(traits.accumulator_cols());
  return config;
}

uint64_t next_stream_k_token() {
  static std::mt19937_64 tokens(std::random_device{}());
  return tokens() | 1;  // a lowered flag is 0
}

}  // namespace pytk
