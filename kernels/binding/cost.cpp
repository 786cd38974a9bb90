#include "cost.h"

#include <algorithm>

namespace pytk {

double predict_microseconds(const Workload& work, const Machine& machine, const Config& config, int patches) {
  const GemmTraits& t = *config.kernel->info.gemm;
  const double iter = std::max(t.tile_m * t.tile_n / 32.0, (t.tile_m + t.tile_n) * 128 / 50.0) + 50;
  return ceil_div(patches, config.clusters) * ceil_div(config.blocks(), machine.sms) *
         (ceil_div(work.k_iters(t), config.cluster.k) * iter + t.tile_m * t.tile_n / 12.0 + 500 * (config.cluster.k > 1)) / 1600;
}

}  // namespace pytk
