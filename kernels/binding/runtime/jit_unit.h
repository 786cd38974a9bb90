// A JIT unit: cubins that were compiled at run time, and what they say of themselves.
#pragma once

#include "abi/description.h"
#include "binding/runtime/kernel.h"

namespace pytk {

class JitUnit {
 public:
  // Each kernel is a cubin's number and a symbol in it. Nothing is loaded until a kernel first runs.
  JitUnit(std::string name, const std::string& description, std::vector<std::string> cubins,
          const std::vector<std::pair<int, std::string>>& symbols);
  JitUnit(const JitUnit&) = delete;

  std::vector<Kernel> kernels;
  // Only a user's template has these.
  BoundGlobals globals;
  std::vector<BoundMember> members;

 private:
  int get_handle(int cubin, const std::string& symbol, CUkernel* handle);

  std::string name_;
  std::vector<KernelDescription> described_;
  std::vector<std::string> cubins_;
  std::vector<CUlibrary> libraries_;
};

}  // namespace pytk
