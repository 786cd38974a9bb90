#include "binding/planner/machine.h"

#include <map>

#include "binding/errors.h"
#include "binding/runtime/builtin.h"

namespace pytk {
namespace {

// Any kernel that is built from parts fills its share of an SM, and so stands for the rest.
Machine measure(const Device& device) {
  Machine machine{.card = text(device.name, " with ", device.sms, " SMs"),
                  .sms = device.sms,
                  .bytes_per_us = device.bytes_per_us};
  for (const Kernel& kernel : builtin_kernels()) {
    int* resident = machine.resident[kernel.info.blocks_per_sm];
    if (!kernel.info.gemm || !kernel.info.gemm->part_count || resident[1]) continue;
    resident[1] = device.sms * kernel.info.blocks_per_sm;
    for (int size = 2; size <= max_cluster_size; ++size)
      resident[size] = std::min(kernel.resident_clusters(device, size), resident[1] / size);
  }
  return machine;
}

Machine model(int sms, double bytes_per_us) {
  // A cluster cannot span two GPCs. These sizes give the counts that an H100 SXM reports. Its other eight SMs
  // take only single blocks and pairs.
  constexpr int gpcs[] = {18, 18, 16, 16, 16, 16, 16, 8};
  Machine machine{.sms = sms, .bytes_per_us = bytes_per_us};
  for (int per_sm : {1, 2}) {
    for (int size : {1, 2}) machine.resident[per_sm][size] = sms * per_sm / size;
    for (int size = 3; size <= max_cluster_size; ++size) {
      for (int in_gpc : gpcs)
        machine.resident[per_sm][size] += in_gpc * sms / Machine::h100_sms * per_sm / size;
    }
  }
  return machine;
}

}  // namespace

const Machine& Machine::of(const Device& device) {
  static std::map<int, Machine> machines;
  const auto known = machines.find(device.ordinal);
  return known != machines.end() ? known->second
                                 : machines.emplace(device.ordinal, measure(device)).first->second;
}

const Machine& Machine::modelled(int sms, double bytes_per_us) {
  static std::map<std::pair<int, double>, Machine> machines;
  return machines.try_emplace({sms, bytes_per_us}, model(sms, bytes_per_us)).first->second;
}

}  // namespace pytk
