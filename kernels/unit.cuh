// Turns kernels into a unit. Every source file linked into the library adds its own to one list.
#pragma once

#include <vector>

#include "abi/unit.h"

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
bool add_kernel(const char* name, int threads, int shared_bytes = 0) {
  unit_kernels().push_back({.name = name,
                            .threads = threads,
                            .shared_bytes = shared_bytes,
                            .blocks_per_sm = 1,
                            .get_handle = get_kernel_handle<Kernel>});
  return true;
}

template <class Launch>
bool add_gemm(const char* name) {
  constexpr auto described = Launch::describe();
  unit_kernels().push_back({name, described.threads, described.shared_bytes, described.blocks_per_sm,
                            get_kernel_handle<Launch::kernel()>, &Launch::traits});
  return true;
}

}  // namespace pytk

extern "C" __attribute__((weak, visibility("default"))) pytk::UnitInfo pytk_unit() {
  return {pytk::unit_abi_version, int(pytk::unit_kernels().size()), pytk::unit_kernels().data()};
}
