// Problem -> legal candidates -> predicted time -> winner. Plain arithmetic: it needs no GPU.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "../abi/gemm.h"
#include "kernel.h"

namespace pytk {

struct Machine {
  int sms;
  double bytes_per_us;  // from device memory
  // Clusters that fit at once, by blocks per SM (1 or 2) and cluster size.
  int resident[3][max_cluster_size + 1];

  // A machine with this many SMs, grouped as an H100's are.
  static Machine modelled(int sms);
};

// Everything that the choice of kernel depends on.
struct Workload {
  DType x_type, w_type;  // as wgmma gets them
  Nvfp4Operands nvfp4;
  Accumulation accumulation;
  int out_bytes;
  int batches, m, n, k;
  int groups;   // 0 for a dense GEMM; otherwise m counts the rows of all of them
  int max_sms;  // 0 for all
  bool w_transposed, may_split_k;
  bool w_group_scales;     // each row of w has its own scales along K
  bool x_scales_copyable;  // the copy engine can fetch x's group scales
  bool has_vectors;        // a bias, or a scale for each row
  bool blocked_scales;     // an NVFP4 w has them in atoms of 128 rows
  bool permutes_k;
  std::optional<ClusterShape> cluster;  // where a plan has set it

  bool operator==(const Workload&) const = default;
  int k_iters(const GemmTraits& traits) const { return ceil_div(k, traits.tile_k); }
  // What a row takes in memory, as a share of what it takes as wgmma's operand.
  double x_density() const;
  double w_density() const;
  int w_matrices() const;  // that are read
  double x_bytes() const;
  double w_bytes() const;
  double out_total_bytes() const { return double(batches) * m * n * out_bytes; }

  // Cluster-sized pieces of work. A grouped GEMM's offsets are unknown here, so it has a bound and a guess.
  int most_patches(const GemmTraits& traits, const ClusterShape& cluster) const;
  double expected_patches(const GemmTraits& traits, const ClusterShape& cluster) const;
};

struct Config {
  Workload work;
  const Kernel* kernel;
  ClusterShape cluster;
  int clusters;
  int band;             // rows of patches that the schedule walks together
  double microseconds;  // predicted

  int blocks() const { return clusters * cluster.size(); }
  // A kernel that started early would sit on the SMs that max_sms is meant to leave free.
  LaunchShape launch_shape() const { return {blocks(), cluster.size(), work.max_sms == 0}; }
  DenseSchedule schedule() const;
};

// Nothing, where the blocks would not fit.
std::optional<Config> configure(const Workload& work, const Machine& machine, const Kernel& kernel,
                                ClusterShape cluster);

// Every legal way to run the workload, fastest first.
std::vector<Config> candidates(const Workload& work, const Machine& machine, std::span<const Kernel> kernels);

}  // namespace pytk
