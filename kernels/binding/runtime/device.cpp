#include "binding/runtime/device.h"

#include <map>

namespace pytk {
namespace {

int attribute(CUdevice device, CUdevice_attribute which) {
  int value;
  check(driver().cuDeviceGetAttribute(&value, which, device), "reading a device attribute");
  return value;
}

}  // namespace

// The GIL guards this table and the binding's other caches.
const Device& Device::at(int ordinal) {
  static std::map<int, Device> devices;
  if (const auto known = devices.find(ordinal); known != devices.end()) return known->second;
  CUdevice handle;
  check(driver().cuDeviceGet(&handle, ordinal), "finding the device");
  const bool is_hopper = attribute(handle, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) == 9 &&
                         attribute(handle, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) == 0;
  const int sms = attribute(handle, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  // Kilohertz and bits, at two transfers a cycle.
  const double bytes_per_us = attribute(handle, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) / 1e3 *
                              attribute(handle, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 4;
  char name[256];
  check(driver().cuDeviceGetName(name, sizeof name, handle), "reading the device's name");
  return devices[ordinal] = {ordinal, handle, sms, bytes_per_us, is_hopper, name};
}

const Device* hopper_of(const Tensor& tensor) {
  if (tensor.place.kind != Place::cuda) return nullptr;
  const Device& device = Device::at(tensor.place.index);
  return device.is_hopper ? &device : nullptr;
}

CUcontext Device::primary_context() const {
  if (!retained) check(driver().cuDevicePrimaryCtxRetain(&retained, handle), "opening the device");
  return retained;
}

bool Device::in_primary_context() const {
  CUcontext current;
  return driver().cuCtxGetCurrent(&current) == CUDA_SUCCESS && current == primary_context();
}

DeviceGuard::DeviceGuard(const Device& device) {
  if (device.in_primary_context()) return;
  CUdevice current;
  if (driver().cuCtxGetDevice(&current) == CUDA_SUCCESS && current == device.handle) return;
  check(driver().cuCtxPushCurrent(device.primary_context()), "selecting the device");
  pushed_ = true;
}

DeviceGuard::~DeviceGuard() {
  CUcontext popped;
  if (pushed_) driver().cuCtxPopCurrent(&popped);
}

}  // namespace pytk
