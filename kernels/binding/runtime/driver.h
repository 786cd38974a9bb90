// The CUDA driver, opened on first use: importing pytk needs no libcuda and starts no CUDA.
#pragma once

#include <cuda.h>

#include <string>

namespace pytk {

#define PYTK_DRIVER_CALLS(X)           \
  X(cuInit)                            \
  X(cuDriverGetVersion)                \
  X(cuGetErrorString)                  \
  X(cuDeviceGet)                       \
  X(cuDeviceGetName)                   \
  X(cuDeviceGetAttribute)              \
  X(cuDevicePrimaryCtxRetain)          \
  X(cuCtxGetCurrent)                   \
  X(cuCtxGetDevice)                    \
  X(cuCtxPushCurrent)                  \
  X(cuCtxPopCurrent)                   \
  X(cuLibraryLoadData)                 \
  X(cuLibraryGetKernel)                \
  X(cuKernelGetFunction)               \
  X(cuKernelSetAttribute)              \
  X(cuOccupancyMaxActiveClusters)      \
  X(cuThreadExchangeStreamCaptureMode) \
  X(cuTensorMapEncodeTiled)            \
  X(cuLaunchKernelEx)

struct Driver {
#define PYTK_DECLARE(name) decltype(&::name) name;
  PYTK_DRIVER_CALLS(PYTK_DECLARE)
#undef PYTK_DECLARE
};

const Driver& driver();

// Throws a RuntimeError that says what was being done.
void check(CUresult result, const char* doing);

// What to do when a driver that supports this CUDA version, such as 12080, cannot load a kernel.
std::string driver_advice(int driver_version);

}  // namespace pytk
