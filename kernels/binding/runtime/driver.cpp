#include "binding/runtime/driver.h"

#include <dlfcn.h>

#include "binding/errors.h"

namespace pytk {
namespace {

void* find(void* library, const char* name) {
  void* address = dlsym(library, name);
  if (!address) fail<RuntimeError>("pytk: the NVIDIA driver is too old: it has no ", name);
  return address;
}

Driver open_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) fail<RuntimeError>("pytk: cannot load the NVIDIA driver: ", dlerror());
  Driver calls;
  // Two levels, so that cuda.h's renames (to _v2) reach the quoted name.
#define PYTK_QUOTE(name) #name
#define PYTK_FIND(name) calls.name = reinterpret_cast<decltype(calls.name)>(find(library, PYTK_QUOTE(name)));
  PYTK_DRIVER_CALLS(PYTK_FIND)
  if (const CUresult result = calls.cuInit(0))
    fail<RuntimeError>("pytk: cuInit failed with code ", int(result));
  return calls;
}

}  // namespace

const Driver& driver() {
  static const Driver calls = open_driver();
  return calls;
}

std::string driver_advice(int driver_version) {
  const auto shown = [](int version) { return text(version / 1000, ".", version % 1000 / 10); };
  const std::string versions = text("The NVIDIA driver supports CUDA ", shown(driver_version), ", and CUDA ",
                                    shown(CUDA_VERSION), " built pytk");
  if (driver_version >= 13000) return versions;
  // NVIDIA's pip wheels have a compiler only for CUDA 13, so a machine with no toolkit gets that one.
  return text(
      versions,
      ". This driver cannot run kernels from CUDA 13. Update it to 580 or later, or install CUDA 12.9's "
      "compiler and build again in pytk's checkout:\n"
      "  conda install -c conda-forge cuda-nvcc-impl=12.9\n"
      "  CUDA_HOME=\"$CONDA_PREFIX\" pip install --force-reinstall --no-deps .\n"
      "Keep CUDA_HOME set for plans and load_kernel");
}

void check(CUresult result, const char* doing) {
  if (result == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  driver().cuGetErrorString(result, &reason);
  fail<RuntimeError>("pytk: CUDA error ", int(result), " while ", doing, ": ", reason ? reason : "unknown");
}

}  // namespace pytk
