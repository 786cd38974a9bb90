// Loading units and launching their kernels. Calls that take a device need a DeviceGuard for it.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "abi/unit.h"
#include "binding/runtime/device.h"

namespace pytk {

// Two blocks with this much shared memory do not fit on an SM, which has 228 KB and keeps 1 KB for each
// block.
inline constexpr int over_half_an_sm_bytes = 113 * 1024 + 128;

struct LaunchShape {
  int blocks, cluster_size;
  // Only for kernels that call follow_previous_kernel() before they touch global memory.
  bool overlaps_previous;
  int threads = 0, shared_bytes = 0;  // 0 for the kernel's own
  int blocks_y = 1, blocks_z = 1;
};

class Kernel {
 public:
  explicit Kernel(const KernelInfo& info) : info(info), get_handle_(info.get_handle) {}
  Kernel(const KernelInfo& info, std::function<int(CUkernel*)> get_handle)
      : info(info), get_handle_(get_handle) {}

  void launch(const Device& device, CUstream stream, const LaunchShape& shape, const void* globals) const;

  // How many clusters of this size fit on the device at once. GPCs differ in size.
  int resident_clusters(const Device& device, int cluster_size) const;

  // A persistent grid: as many whole clusters as the kernel means to run at once.
  int resident_blocks(const Device& device, int cluster_size) const;

  KernelInfo info;

 private:
  // Loads the kernel and raises its shared-memory limit, once for each device.
  void prepare(const Device& device) const;

  std::function<int(CUkernel*)> get_handle_;
  mutable CUkernel handle_ = nullptr;
  // For each prepared device, the function in its primary context. The handle serves any context, but the
  // driver must look it up at each launch.
  mutable std::vector<CUfunction> functions_;
};

// A unit stays loaded for the life of the process: captured graphs point into it.
std::vector<Kernel> load_unit(const std::string& path);

}  // namespace pytk
