// Everything about a call that the choice of kernel depends on.
#pragma once

#include "binding/call/layout.h"

namespace pytk {

struct OperandKind {
  const Format* format;
  int variant;
  DType type;

  bool operator==(const OperandKind&) const = default;
  double bytes_per_value() const;
};

// The compiler adds no padding, so the planner's cache can hash its bytes and leave no field out.
struct Workload {
  OperandKind x, w;
  Accumulation accumulation;
  Features features;
  DType out_type, addend_type;
  int batches, m, n, k;  // with groups along K, k is their mean length
  int groups;            // 0 for a dense GEMM; otherwise m counts the rows of all of them
  int max_sms;           // 0 for all
  int may_split_k;
  bool decodes_x;           // into the workspace first; `x` then describes the decoded values
  bool x_is_float = false;  // so a kernel that quantises it spares a launch
  int16_t padding = 0;
  int routed_rows = 0;   // that a router is expected to deal to the groups, or 0 where nothing is known
  ClusterShape cluster;  // all zeros, unless the call has set it

  static Workload of(const GemmCall& call, const Problem& problem, const GemmLayout& layout);
  bool operator==(const Workload&) const = default;

  // Whether the kernel reads these operands, and its parts do exactly what the call asks.
  bool is_served_by(const GemmTraits& traits) const;
  std::string str() const;
  // The same in every process of one build, and different for different workloads.
  std::string key() const;

  bool has_cluster() const { return cluster.size() > 0; }
  // Whether only the device knows how long each task is, or how many there are.
  bool is_ragged() const { return groups || features & Feature::k_groups; }
  int w_matrices() const;  // that are read
  double x_bytes() const { return x.bytes_per_value() * batches * m * k; }
  double w_bytes() const { return w.bytes_per_value() * w_matrices() * n * k; }
  double out_bytes() const { return double(batches) * m * n * size_of(out_type); }
};

// A scale that changes nothing.
inline bool is_one(const Factors& scale) { return !scale.data && scale.value == 1; }

}  // namespace pytk
