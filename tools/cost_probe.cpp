// The planner as a C library whose constants can be set. fit_cost_model.py builds it.
#include <string>

#include "binding/errors.h"
#include "tunable_cost.cpp"  // cost.cpp, with its constants listed in `tunable`

namespace {

using namespace pytk;

struct Candidate {
  Config config;
  Machine machine;
  std::string name;
};
std::vector<Kernel> kernels;
std::vector<Candidate> all;

}  // namespace

extern "C" {

void use_unit(UnitInfo (*describe)()) {
  const UnitInfo unit = describe();
  kernels = {unit.kernels, unit.kernels + unit.kernel_count};
}

// Adds every candidate of a workload, and returns how many there now are. `kind` is one of
// sweep_configs.py's.
int add_workload(const char* kind, int m, int n, int k, int groups, double bytes_per_us) {
  const std::string name = kind;
  const DType type = name == "int8"                           ? DType::int8
                     : name == "fp16" || name == "nvfp4-both" ? DType::fp16
                     : name == "bf16" || name == "nvfp4"      ? DType::bf16
                                                              : DType::e4m3;
  const Workload work{.x_type = type,
                      .w_type = type,
                      .nvfp4 = name == "nvfp4"        ? Nvfp4Operands::w
                               : name == "nvfp4-both" ? Nvfp4Operands::both
                                                      : Nvfp4Operands::none,
                      .accumulation = name == "e4m3"    ? Accumulation::promoted
                                      : name == "block" ? Accumulation::scaled
                                                        : Accumulation::direct,
                      .out_bytes = 2,
                      .batches = 1,
                      .m = m * std::max(groups, 1),
                      .n = n,
                      .k = k,
                      .groups = groups,
                      .may_split_k = true,
                      .x_scales_copyable = name == "block" && m * std::max(groups, 1) % 4 == 0,
                      .permutes_k = name == "nvfp4-both"};
  Machine machine = Machine::modelled(132);
  machine.bytes_per_us = bytes_per_us;
  for (const Config& config : candidates(work, machine, kernels)) {
    const ClusterShape& cluster = config.cluster;
    all.push_back(
        {config, machine, text(config.kernel->info.name, " ", cluster.m, "x", cluster.n, "x", cluster.k)});
  }
  return all.size();
}

const char* name_of(int index) { return all[index].name.c_str(); }

void predict_all(const double* constants, double* microseconds) {
  for (double* constant : tunable) *constant = *constants++;
  for (const Candidate& candidate : all)
    *microseconds++ = predict_microseconds(candidate.config, candidate.machine);
}
}
