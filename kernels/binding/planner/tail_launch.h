// A last wave that is far from full wastes most of the card. The whole waves can then run first, and the rest
// in a tail launch with its own tile, which may split K. That needs no workspace.
#pragma once

#include "binding/planner/family.h"

namespace pytk {

// Where a launch begins in the output.
struct Origin {
  int row = 0, col = 0;
};

struct Launches {
  Config first;
  std::optional<Config> tail;
  Origin tail_origin;

  double microseconds() const;
  Workload whole() const;

  // Needs a DeviceGuard. The layout must need no copies.
  void launch(const Device& device, CUstream stream, const GemmLayout& layout) const;
};

// The config's whole waves, if it has some and more besides. The tail has only its workload, and a guess at
// its time that errs low.
std::optional<Launches> with_a_tail(const Config& config, Axis axis, const Machine& machine);

}  // namespace pytk
