// Calls of a user's template: checks against its `gl` types, its globals and its grid.
#pragma once

#include <array>

#include "binding/runtime/jit_unit.h"
#include "binding/torch/torch_api.h"

namespace pytk {

struct BoundCall {
  std::span<PyObject* const> arguments;  // one for each member of the globals
  int first_output;                      // the tensors from here on are written
  std::optional<std::array<int, 3>> grid;
};

// Meta tensors are only checked.
void launch_bound(const JitUnit& unit, const BoundCall& call);

}  // namespace pytk
