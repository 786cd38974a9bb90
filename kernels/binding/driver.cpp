#include "driver.h"

#include <dlfcn.h>

#include "errors.h"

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

void check(CUresult result, const char* doing) {
  if (result == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  driver().cuGetErrorString(result, &reason);
  fail<RuntimeError>("pytk: CUDA error ", int(result), " while ", doing, ": ", reason ? reason : "unknown");
}

}  // namespace pytk
