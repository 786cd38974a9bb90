#include "binding/runtime/builtin.h"

#include <unordered_map>

#include "binding/errors.h"

namespace pytk {
namespace {

std::string builtin_unit_path;

}  // namespace

void set_builtin_unit(std::string path) { builtin_unit_path = std::move(path); }

std::span<const Kernel> builtin_kernels() {
  static const std::vector<Kernel> kernels = load_unit(builtin_unit_path);
  return kernels;
}

const Kernel& builtin_kernel(const std::string& name) {
  static const auto by_name = [] {
    std::unordered_map<std::string, const Kernel*> kernels;
    for (const Kernel& kernel : builtin_kernels()) kernels[kernel.info.name] = &kernel;
    return kernels;
  }();
  const auto found = by_name.find(name);
  if (found == by_name.end()) fail<RuntimeError>("pytk: there is no built-in kernel ", name);
  return *found->second;
}

}  // namespace pytk
