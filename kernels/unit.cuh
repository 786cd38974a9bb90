// Turns kernels into a unit. Every source file linked into the library adds its own to one list.
#pragma once

#include <vector>

#include "abi/unit.h"
#include "hopper/drivers.cuh"

namespace pytk {

inline std::vector<KernelInfo>& unit_kernels() {
  static std::vector<KernelInfo> kernels;
  return kernels;
}

template <auto Kernel>
int get_kernel_handle(CUkernel* handle) {
  return cudaGetKernel(handle, Kernel);
}

template <auto Kernel>
bool add_kernel(const char* name, int threads) {
  unit_kernels().push_back(
      {.name = name, .threads = threads, .blocks_per_sm = 1, .get_handle = get_kernel_handle<Kernel>});
  return true;
}

template <class Template, class Driver>
bool add_gemm(const char* name) {
  // An SM has 228 KB, of which each block pays 1 KB to the system. Static semaphores may take another.
  constexpr int static_bytes = std::is_same_v<Driver, KittensDriver<Template>> ? 1024 : 0;
  static_assert(Template::NUM_BLOCKS * (Driver::shared_bytes + static_bytes + 1024) <= 228 * 1024,
                "the stages and the output slots do not fit in shared memory");
  unit_kernels().push_back({name, block_threads<Template>, Driver::shared_bytes, Template::NUM_BLOCKS,
                            get_kernel_handle<Driver::kernel>, &Template::traits});
  return true;
}

}  // namespace pytk

extern "C" __attribute__((weak, visibility("default"))) pytk::UnitInfo pytk_unit() {
  return {pytk::unit_abi_version, int(pytk::unit_kernels().size()), pytk::unit_kernels().data()};
}
