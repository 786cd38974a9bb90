// A family is the kernels that are planned and launched in one way. The planner knows none by name.
#pragma once

#include "binding/planner/machine.h"
#include "binding/planner/workload.h"
#include "binding/runtime/kernel.h"

namespace pytk {

class Family;

// One launch of one kernel.
struct Config {
  Workload work;
  const Family* family;
  const Kernel* kernel;
  ClusterShape cluster;
  int clusters;
  int threads, shared_bytes;  // of each block
  TileOrder order;
  StreamKWave stream_k;
  int64_t partials_bytes;  // stream-K's share of the workspace
  int lockstep_waves;
  double microseconds;  // predicted
  bool is_tuned;        // pytk.tune chose it

  const GemmTraits& traits() const { return *kernel->info.gemm; }
  // It differs among the candidates for one workload.
  std::string name() const;
  int blocks() const { return clusters * cluster.size(); }

  void launch(const Device& device, CUstream stream, const void* globals) const {
    // A kernel that started early would sit on the SMs that max_sms is meant to leave free.
    kernel->launch(device, stream, {blocks(), cluster.size(), work.max_sms == 0, threads, shared_bytes},
                   globals);
  }
};

// Making one adds it to those that `of` finds.
class Family {
 public:
  explicit Family(Name name);
  static const Family& of(const GemmTraits& traits);

  // Adds each legal way to run the workload on this kernel, with its predicted time. The kernel serves it.
  virtual void add_candidates(const Workload& work, const Machine& machine, const Kernel& kernel,
                              std::vector<Config>& to) const = 0;

  // Whether its kernels can take the layout's `float_x`, with so many rows.
  virtual bool quantizes_x(int64_t /*rows*/) const { return false; }
  static bool any_quantizes_x(int64_t rows);

  // The layout must need no copies.
  virtual void launch(const Device& device, CUstream stream, const GemmLayout& layout,
                      const Config& config) const = 0;

 private:
  Name name_;
};

}  // namespace pytk
