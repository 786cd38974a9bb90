#include "binding/runtime/kernel.h"

#include <Python.h>
#include <dlfcn.h>

#include <algorithm>

#include "binding/errors.h"

namespace pytk {
namespace {

// A first call may come during a graph capture, which must not take loading a kernel for a mistake.
class RelaxedCapture {
 public:
  RelaxedCapture() { exchange(); }
  ~RelaxedCapture() { exchange(); }

 private:
  void exchange() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

struct LaunchConfig : CUlaunchConfig {
  LaunchConfig(const KernelInfo& info, CUstream stream) : CUlaunchConfig{} {
    gridDimX = gridDimY = gridDimZ = blockDimY = blockDimZ = 1;
    blockDimX = info.threads;
    sharedMemBytes = info.shared_bytes;
    hStream = stream;
    attrs = attributes_;
  }
  void set_cluster(unsigned size) { add(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim = {size, 1, 1}; }
  void allow_overlap() {
    add(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION).programmaticStreamSerializationAllowed = 1;
  }

 private:
  CUlaunchAttributeValue& add(CUlaunchAttributeID id) {
    attributes_[numAttrs].id = id;
    return attributes_[numAttrs++].value;
  }
  CUlaunchAttribute attributes_[2];
};

}  // namespace

void Kernel::prepare(const Device& device) const {
  if (device.ordinal < int(functions_.size()) && functions_[device.ordinal]) return;
  const RelaxedCapture relaxed;
  if (const int error = get_handle_(&handle_)) {
    int version = 0;
    driver().cuDriverGetVersion(&version);
    fail<RuntimeError>("pytk: CUDA error ", error, " while loading kernel ", info.name, ". ",
                       driver_advice(version));
  }
  // The planner may keep a GEMM's blocks apart by giving them more than they use.
  const int most_bytes = info.gemm && info.blocks_per_sm > 1
                             ? std::max(info.shared_bytes, over_half_an_sm_bytes)
                             : info.shared_bytes;
  check(driver().cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most_bytes, handle_,
                                      device.handle),
        "raising a kernel's shared-memory limit");
  CUfunction loaded;
  check(driver().cuKernelGetFunction(&loaded, handle_), "loading a kernel");
  if (device.ordinal >= int(functions_.size())) functions_.resize(device.ordinal + 1);
  functions_[device.ordinal] = device.in_primary_context() ? loaded : reinterpret_cast<CUfunction>(handle_);
}

int Kernel::resident_clusters(const Device& device, int cluster_size) const {
  prepare(device);
  const RelaxedCapture relaxed;
  LaunchConfig config(info, nullptr);
  config.gridDimX = cluster_size;
  config.set_cluster(cluster_size);
  CUfunction function;
  check(driver().cuKernelGetFunction(&function, handle_), "loading a kernel");
  int clusters;
  check(driver().cuOccupancyMaxActiveClusters(&clusters, function, &config), "sizing the grid");
  return clusters;
}

int Kernel::resident_blocks(const Device& device, int cluster_size) const {
  const int meant = device.sms * info.blocks_per_sm / cluster_size;
  return cluster_size *
         (cluster_size > 2 ? std::clamp(resident_clusters(device, cluster_size), 1, meant) : meant);
}

void Kernel::launch(const Device& device, CUstream stream, const LaunchShape& shape,
                    const void* globals) const {
  prepare(device);
  LaunchConfig config(info, stream);
  config.gridDimX = shape.blocks, config.gridDimY = shape.blocks_y, config.gridDimZ = shape.blocks_z;
  if (shape.threads) config.blockDimX = shape.threads;
  if (shape.shared_bytes) config.sharedMemBytes = shape.shared_bytes;
  if (shape.cluster_size > 1) config.set_cluster(shape.cluster_size);
  if (shape.overlaps_previous) config.allow_overlap();
  void* arguments[] = {const_cast<void*>(globals)};
  const CUfunction function =
      device.in_primary_context() ? functions_[device.ordinal] : reinterpret_cast<CUfunction>(handle_);
  // A launch blocks when the stream's queue is full, and other Python threads should run meanwhile.
  PyThreadState* thread = PyEval_SaveThread();
  const CUresult result = driver().cuLaunchKernelEx(&config, function, arguments, nullptr);
  PyEval_RestoreThread(thread);
  if (result != CUDA_SUCCESS) check(result, text("launching ", info.name).c_str());
}

std::vector<Kernel> load_unit(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) fail<RuntimeError>("pytk: cannot load its kernels: ", dlerror());
  const auto describe = reinterpret_cast<UnitInfo (*)()>(dlsym(library, "pytk_unit"));
  if (!describe) fail<RuntimeError>("pytk: ", path, " is not a unit of kernels");
  const UnitInfo unit = describe();
  if (unit.abi_version != unit_abi_version) {
    fail<RuntimeError>("pytk: ", path, " was built for another version of pytk; build it again");
  }
  return {unit.kernels, unit.kernels + unit.kernel_count};
}

}  // namespace pytk
