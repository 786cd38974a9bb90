#pragma once

#include "binding/call/tensor.h"
#include "binding/runtime/driver.h"

namespace pytk {

struct Device {
  int ordinal;
  CUdevice handle;
  int sms;
  double bytes_per_us;  // from device memory, on paper
  bool is_hopper;
  std::string name;
  mutable CUcontext retained = nullptr;

  static const Device& at(int ordinal);

  // torch's context. It is retained once and for good, as torch does.
  CUcontext primary_context() const;
  bool in_primary_context() const;
};

// Null unless the tensor is on a Hopper GPU.
const Device* hopper_of(const Tensor& tensor);

// Makes a device current for its lifetime, on any thread, and then puts back what was there.
class DeviceGuard {
 public:
  explicit DeviceGuard(const Device& device);
  DeviceGuard(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  bool pushed_ = false;
};

}  // namespace pytk
