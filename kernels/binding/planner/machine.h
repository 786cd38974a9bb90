// What the planner knows of a GPU.
#pragma once

#include "abi/gemm.h"
#include "binding/runtime/device.h"

namespace pytk {

// Each lasts as long as the process, so its address can stand for it.
struct Machine {
  std::string card;  // empty where it is only modelled
  int sms;
  double bytes_per_us;  // from device memory
  // Clusters that fit at once, by blocks per SM (1 or 2) and cluster size.
  int resident[3][max_cluster_size + 1];

  // Needs a DeviceGuard.
  static const Machine& of(const Device& device);

  static constexpr int h100_sms = 132;
  static constexpr double h100_bytes_per_us = 3.35e6;
  // An H100 with this many SMs and this memory rate.
  static const Machine& modelled(int sms, double bytes_per_us);
};

}  // namespace pytk
