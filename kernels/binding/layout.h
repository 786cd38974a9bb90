// A checked problem's tensors as the kernels address them, and the ones they cannot.
#pragma once

#include <vector>

#include "../abi/gemm.h"
#include "problem.h"
#include "tensor_map.h"

namespace pytk {

struct Copy {
  const char* argument;
  const char* reason;
};

// NVFP4's scales. Blocked ones are a matrix with an atom in each row.
struct BlockScales {
  Matrices matrices;
  Nvfp4Layout layout;
};

struct GemmLayout {
  // Leading dimensions that do not fold into one stride run as batches, so these may differ from the
  // problem's.
  int64_t batches, m;
  Matrices x, w;  // w is [K, N] where it is transposed
  bool w_transposed;
  Output out;
  Factors x_scale, w_scale, bias, out_scale;
  GroupFactors x_groups, w_groups;
  Groups groups;
  BlockScales x_blocks, w_blocks;
  // These must be repacked first. Until then the fields above are good only for planning.
  std::vector<Copy> copies;

  // x's group scales with a row for each 128 of K, if the copy engine can read them so.
  std::optional<Matrices> x_groups_by_slab() const;
};

// The problem must not be empty. Without call.out, the output is taken to be contiguous.
GemmLayout lay_out(const GemmCall& call, const Problem& problem);

}  // namespace pytk
