// A unit that was compiled after pytk: cubins, and what they say of themselves.
#pragma once

#include "../abi/described.h"
#include "kernel.h"

namespace pytk {

class DescribedUnit {
 public:
  // Each kernel is a cubin's number and a symbol in it. Nothing is loaded until a kernel first runs.
  DescribedUnit(std::string name, const std::string& description, std::vector<std::string> cubins,
                const std::vector<std::pair<int, std::string>>& symbols);
  DescribedUnit(const DescribedUnit&) = delete;

  std::vector<Kernel> kernels;
  // A plan has no members.
  BoundGlobals globals;
  std::vector<BoundMember> members;

 private:
  int get_handle(int cubin, const std::string& symbol, CUkernel* handle);

  std::string name_;
  std::vector<DescribedKernel> described_;
  std::vector<std::string> cubins_;
  std::vector<CUlibrary> libraries_;
};

}  // namespace pytk
