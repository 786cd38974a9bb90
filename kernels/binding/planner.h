// Problem -> legal candidates -> predicted time -> winner. Plain arithmetic: it needs no GPU.
#pragma once

#include <span>
#include <vector>

#include "../abi/gemm.h"
#include "kernel.h"

namespace pytk {

struct Machine {
  int sms;
  // Clusters that fit at once, by blocks per SM (1 or 2) and cluster size.
  int resident[3][max_cluster_size + 1];

  // A machine with this many SMs, grouped as an H100's are.
  static Machine modelled(int sms);
};

// Everything that the choice of kernel depends on.
struct Workload {
  DType x_type, w_type;
  Accumulation accumulation;
  int out_bytes;
  int batches, m, n, k;
  int max_sms;  // 0 for all
  bool w_transposed, may_split_k;

  bool operator==(const Workload&) const = default;
  int k_iters(const GemmTraits& traits) const { return ceil_div(k, traits.tile_k); }
};

struct Config {
  const Kernel* kernel;
  ClusterShape cluster;
  int clusters;
  int band;  // rows of patches that the schedule walks together
  double microseconds;  // predicted
  int debug = 0;

  int blocks() const { return clusters * cluster.size(); }
  DenseSchedule schedule(const Workload& work) const;
};

// Every legal way to run the workload, fastest first.
std::vector<Config> candidates(const Workload& work, const Machine& machine, std::span<const Kernel> kernels);

}  // namespace pytk
