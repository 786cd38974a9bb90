#include "binding/runtime/jit_unit.h"

#include <cstring>

#include "binding/errors.h"

namespace pytk {

JitUnit::JitUnit(std::string name, const std::string& description, std::vector<std::string> cubins,
                 const std::vector<std::pair<int, std::string>>& symbols)
    : name_(std::move(name)), cubins_(std::move(cubins)), libraries_(cubins_.size()) {
  DescriptionHead head{};
  std::memcpy(&head, description.data(), std::min(sizeof head, description.size()));
  if (symbols.empty() || head.kernel_count != int(symbols.size()))
    fail<ValueError>("the source of ", name_, " does not describe its kernels");
  globals = head.globals;
  const size_t kernel_bytes = head.kernel_count * sizeof(KernelDescription),
               member_bytes = globals.member_count * sizeof(BoundMember);
  if (head.abi_version != unit_abi_version || description.size() != sizeof head + kernel_bytes + member_bytes)
    fail<RuntimeError>("pytk: its headers and its binding are of different versions; install it again");
  described_.resize(head.kernel_count);
  members.resize(globals.member_count);
  std::memcpy(described_.data(), description.data() + sizeof head, kernel_bytes);
  if (member_bytes)
    std::memcpy(members.data(), description.data() + sizeof head + kernel_bytes, member_bytes);
  for (size_t i = 0; i < symbols.size(); ++i) {
    const KernelDescription& kernel = described_[i];
    kernels.emplace_back(
        KernelInfo{name_.c_str(), kernel.threads, kernel.shared_bytes, kernel.blocks_per_sm, nullptr,
                   members.empty() ? &kernel.gemm : nullptr},
        [this, at = symbols[i]](CUkernel* handle) { return get_handle(at.first, at.second, handle); });
  }
}

int JitUnit::get_handle(int cubin, const std::string& symbol, CUkernel* handle) {
  CUlibrary& library = libraries_.at(cubin);
  const CUresult loaded = library ? CUDA_SUCCESS
                                  : driver().cuLibraryLoadData(&library, cubins_[cubin].data(), nullptr,
                                                               nullptr, 0, nullptr, nullptr, 0);
  return loaded ? loaded : driver().cuLibraryGetKernel(handle, library, symbol.c_str());
}

}  // namespace pytk
