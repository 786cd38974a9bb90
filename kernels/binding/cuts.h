// A last wave that is far from full wastes most of the card. The problem can then be cut in two: whole waves
// first, and the rest in a second launch with its own tile, which may split K. That needs no workspace.
#pragma once

#include "layout.h"
#include "planner.h"

namespace pytk {

// Where a part begins in the output.
struct Origin {
  int row = 0, col = 0;
};

struct Launches {
  Config first;
  std::optional<Config> rest;
  Origin cut;  // of the rest

  double microseconds() const;
  Workload whole() const;
};

// The best single launch and the cuts that might beat it, fastest first.
std::vector<Launches> ways_to_launch(const Workload& work, const Machine& machine,
                                     std::span<const Kernel> kernels);

GemmLayout part_of(GemmLayout layout, Origin origin, const Workload& part);

// Calls launch(layout, config, origin) for each part.
template <class Launch>
void for_each_launch(const GemmLayout& layout, const Launches& launches, Launch launch) {
  if (!launches.rest) return launch(layout, launches.first, Origin{});
  launch(part_of(layout, {}, launches.first.work), launches.first, Origin{});
  launch(part_of(layout, launches.cut, launches.rest->work), *launches.rest, launches.cut);
}

}  // namespace pytk
