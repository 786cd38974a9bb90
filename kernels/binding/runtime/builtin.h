// The kernels that ship with pytk. Their library is opened on first use.
#pragma once

#include <span>

#include "binding/runtime/kernel.h"

namespace pytk {

void set_builtin_unit(std::string path);
std::span<const Kernel> builtin_kernels();
const Kernel& builtin_kernel(const std::string& name);

}  // namespace pytk
