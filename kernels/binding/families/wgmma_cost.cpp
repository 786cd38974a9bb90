// A call is its start, its whole waves, its last wave and the end of its last tile. Waves take as long as the
// slower of their SMs and device memory. "Slower" is a soft maximum, since the two never overlap perfectly.
#include "binding/families/wgmma_cost.h"

#include <algorithm>
#include <cmath>

#include "binding/families/wgmma.h"
#include "binding/formats/format.h"

namespace pytk {
namespace {

// An SM's tensor cores take this many cycles for one element of a slab's product.
constexpr double tensor_cycles = 1. / 32;

// Planning takes hundreds of these, so the power is one that needs no pow.
template <class... Times>
double soft_max(Times... times) {
  return std::sqrt(std::sqrt(((times * times * times * times) + ...)));
}

class Prediction {
 public:
  Prediction(const Config& config, const Machine& machine, const CostConstants& c)
      : config(config), machine(machine), c(c) {}

  double microseconds() const {
    // The share of its clusters that find room while a call like it still runs.
    const double room = machine.resident[config.kernel->info.blocks_per_sm][cluster.size()];
    const double start = c.start_us + cluster.multicasts() * c.multicast_start_us +
                         (cluster.m + cluster.n - 2) * c.per_sharer_us -
                         std::clamp(room / config.clusters - 1, 0., 1.) * c.early_start_us;
    // Nothing overlaps the first stage's loads, or the last stage's arithmetic.
    const double ends =
        stage_slabs * ((x_rows + w_rows) * c.per_first_row + soft_max(tensor, decoding) * c.exposed_stage);
    return start + all_waves_us() + (ends + reduction_cycles() + epilogue_cycles()) / c.cycles_per_us;
  }

 private:
  double all_waves_us() const {
    const int k_iters = ceil_div(ceil_div(work.k, traits.tile_k), cluster.k);
    const StreamKWave& stream = config.stream_k;
    const double waves = patches / config.clusters;
    // Uneven groups make the number of patches a guess, so their last wave is taken to be half full.
    const double whole = stream.exists()                  ? stream.round
                         : work.groups > 1 && waves > 0.5 ? waves - 0.5
                                                          : std::floor(waves);
    const double left = patches - whole * config.clusters;
    const double first =
        whole ? waves_us(config.clusters, whole * k_iters, patches - left, whole - !left) : 0;
    if (!stream.exists()) return first + (left ? waves_us(left, k_iters, left, 0) : 0);
    const double owners = waves_us(stream.clusters(), stream.owner_iters, left, 0);
    if (!stream.spares) return first + owners;
    const double turns = ceil_div(stream.patches.value, stream.spares);
    const double spares = turns * (owners * stream.spare_iters / stream.owner_iters +
                                   (c.per_spare_turn + rows * cols * c.per_sent_output) / c.cycles_per_us);
    return first + std::max(owners * (1 + c.spares_delay), spares);
  }

  // So many clusters each take so many stages, and between them do so many patches.
  double waves_us(double clusters, double stages, double done, double epilogues) const {
    const double blocks = clusters * cluster.size();
    const int per_sm = clusters > machine.resident[1][cluster.size()] ? 2 : 1;
    // About half of an epilogue hides behind the other warpgroup's wgmma.
    const double between_tiles =
        c.between_tiles + epilogue_cycles() / 2 + ragged_share * cols * c.per_ragged_col;
    const double cycles = stages * stage_slabs * slab_cycles(blocks, per_sm) + epilogues * between_tiles;
    // Where there is room for the next call's blocks too, they are spread evenly.
    const bool is_spread = per_sm < config.kernel->info.blocks_per_sm;
    const double excess = is_spread ? 0 : std::min(1., machine.sms * per_sm / blocks - 1);
    // Faster memory takes more SMs to keep it busy, and multicast keeps a cluster's blocks in step.
    const double imbalance =
        c.imbalance * machine.bytes_per_us / Machine::h100_bytes_per_us / std::sqrt(cluster.m * cluster.n);
    const double memory_us = done / patches * memory_bytes() / machine.bytes_per_us *
                             (1 + imbalance * excess + (per_sm > 1) * c.shared_sm) *
                             (1 + own_rows * c.per_scattered_row);
    return soft_max(cycles / c.cycles_per_us, memory_us);
  }

  // The slowest of the SM's units, of one warpgroup's own chain of waits, and of L2.
  double slab_cycles(double blocks, int per_sm) const {
    const double fetched_rows =
        own_rows * (1 + c.split_reads * (cluster.k - 1) + c.ragged_reads * ragged_share);
    const bool reads_scales = is_scaled && !(traits.demands & Feature::x_scales_fit_tma);
    const double units =
        soft_max(tensor * (1 + reads_scales * c.reading_scales), decoding, fetched_rows * c.per_fetched_row);
    const double l2 = blocks * fetched_rows * (1 + cluster.multicasts() * c.multicast_reads) * slab_bytes /
                      c.l2_bytes_per_cycle;

    // Another warpgroup's wgmma covers this one's.
    const double multiplying = rows > 64 ? 0 : (rows + cols) * c.per_lone_row;
    const double between = c.per_stage / stage_slabs + decodes * c.decoding_latency +
                           (is_scaled && traits.swapped) * cols * c.per_scaled_col;
    const double chain = traits.frees_late ? std::max(multiplying, between) : multiplying + between;
    // Only the first cluster to read a row waits for device memory.
    const double misses = (work.x_bytes() + work.w_bytes()) /
                          (work.x_bytes() * patch_cols + work.w_bytes() * patch_rows / work.w_matrices());
    const double refill = (c.load_latency + misses * c.miss_latency) / ((traits.stages - 1) * stage_slabs);
    // The zeros that pad x to a whole tile draw no power.
    const double power = tensor * x_rows / traits.tile_m * blocks / machine.sms;
    const bool promotes = traits.accumulation != Accumulation::direct;
    return soft_max(per_sm * units, chain, refill, l2) +
           power * (c.throttling + promotes * c.promotion_throttling);
  }

  double memory_bytes() const {
    const auto with_rereads = [&](double bytes, double readers) {
      return bytes * (1 + (work.groups > 1 ? c.group_rereading : c.rereading) * (1 - 1 / readers));
    };
    return c.exposed_partials * config.partials_bytes + c.exposed_output * work.out_bytes() +
           with_rereads(work.x_bytes(), patch_cols) +
           with_rereads(work.w_bytes(), patch_rows / work.w_matrices()) *
               (1 + has_coded_rows * c.short_coded_reads / (stage_slabs * stage_slabs));
  }

  double epilogue_cycles() const {
    return is_small_tile(traits.tile_m, traits.tile_n) * c.kittens_driver +
           rows * cols * std::max(1, size_of(work.out_type) / 2) *
               (c.per_output + traits.swapped * c.per_swapped_output + is_scaled * c.per_scaled_output +
                (traits.accumulator_cols() % 64 != 0) * c.per_unaligned_output);
  }

  double reduction_cycles() const {
    if (cluster.k > 1)
      return c.cluster_meeting + cluster.k * c.per_split_block +
             rows * cols * c.per_split_output * (1 - 1. / cluster.k);
    return config.stream_k.partials() * (c.per_partial + rows * cols * c.per_added_output) +
           config.stream_k.exists() * (c.stream_start + has_coded_rows * c.coded_stream_start);
  }

  const Config& config;
  const Machine& machine;
  const CostConstants& c;
  const Workload& work = config.work;
  const GemmTraits& traits = config.traits();
  const ClusterShape& cluster = config.cluster;

  const double rows = traits.accumulator_rows(), cols = traits.accumulator_cols();
  const double stage_slabs = traits.tile_k * size_of(traits.x.type) / slab_bytes;
  const bool decodes = traits.w.decoded, is_scaled = traits.accumulation == Accumulation::scaled;
  const bool has_coded_rows = decodes && !work.w.format->is_tiled(work.w.variant),
             gathers = has_coded_rows && PlainVariant(work.x.variant) != PlainVariant::by_words;
  // The rows of patches are those of all batches or groups.
  const double patches = expected_patches(config), patch_cols = ceil_div(work.n, traits.tile_n* cluster.n),
               patch_rows = patches / patch_cols;
  // That a block loads for a slab, on average. A row that is decoded takes less room than wgmma's.
  const double x_rows = std::min<double>(
      traits.tile_m, work.groups ? work.m : double(work.batches) * work.m / (patch_rows * cluster.m));
  const double w_rows = std::min(work.n, traits.tile_n) * work.w.bytes_per_value() / size_of(traits.w.type);
  // Of those, the rows that it fetches itself. Multicast brings the others.
  const double own_rows = x_rows / cluster.n + w_rows / cluster.m;

  // Only a group's last rows can be ragged, which matters less the longer it is.
  const double ragged_share = work.groups > 1 ? std::min(1., 128. * cluster.m * work.groups / work.m) : 0;
  // A warpgroup past the end of its group skips the tile.
  const double busy = work.groups > 1 && !traits.swapped
                          ? std::min(1., (work.m + 32. * work.w_matrices()) / (patch_rows * cluster.m * rows))
                          : 1;
  // Cycles for a slab.
  const double tensor = busy * rows * cols * tensor_cycles;
  const double decoding = decodes * (rows * c.per_decoded_row + tensor * c.decoding_exposes) +
                          gathers * rows * c.per_gathered_row;
};

}  // namespace

double predict_microseconds(const Config& config, const Machine& machine, const CostConstants& c) {
  return Prediction(config, machine, c).microseconds();
}

}  // namespace pytk
