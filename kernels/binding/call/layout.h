// A checked problem's tensors as the kernels address them, and the ones they cannot.
#pragma once

#include <vector>

#include "abi/moe.h"
#include "binding/call/problem.h"
#include "binding/runtime/tensor_map.h"

namespace pytk {

// A tensor that must be copied before the call can run.
struct Copy {
  const char *keyword, *name, *reason;
  bool needs_aligned_rows;  // or else any contiguous copy will do
};
using Copies = std::vector<Copy>;

struct OperandLayout {
  const Format* format;
  int variant;
  Matrices data;  // [K, N] for a transposed w
  Matrices coded_scales;
  Factors scale;     // for the epilogue
  KScales k_scales;  // for the main loop

  // Its group scales with a row for each slab, if TMA can fetch a tile's from that.
  std::optional<Matrices> group_scales_for_tma(int64_t batches) const;
};

// What only a layer's GEMM has, where it does more than multiply.
struct FusedLayout {
  const int32_t* source_rows;
  ActivationKind activation;
  float* out_scales;
  int64_t out_group_stride;
  StridedMatrices residual;
};

struct GemmLayout {
  // Leading dimensions that do not fold into one stride run as batches, so these may differ from the
  // problem's.
  int64_t batches, m;
  OperandLayout x, w;
  Output out;
  Factors bias, out_scale;
  AddendParams addend;
  Groups groups;
  KGroups k_groups;
  FusedLayout fused;
  // A layer's x in aligned 16-bit rows, or null. The kernel quantises it as `x` describes, and never reads
  // that.
  StridedMatrices float_x{};
  char* workspace;  // set once a config is chosen
  // Until these are made, the fields above are good only for planning.
  Copies copies;

  // x's group scales as one long row, if TMA can fetch a tile's from that.
  std::optional<Matrices> x_scales_for_tma() const;
};

// The problem must not be empty. Without call.out, the output is taken to be contiguous.
GemmLayout lay_out(const GemmCall& call, const Problem& problem);

struct RowStrides {
  int64_t batch, row;
};

// The strides of a tensor's first `dims` dimensions, of which `batch_dims` count batches and the rest rows.
std::optional<RowStrides> fold_rows(const Tensor& tensor, int batch_dims, int dims);

// The tensor as matrices whose rows start on multiples of `alignment` bytes. If it is not, it joins `copies`.
Matrices place_matrices(const Tensor& tensor, int64_t batches, int64_t rows,
                        std::optional<RowStrides> strides, int alignment, Copies& copies);

}  // namespace pytk
