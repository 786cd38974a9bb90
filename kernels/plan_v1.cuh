// What an emitted plan's source is written against. Users keep those files, so every name in pytk::v1 must
// go on working; a change that cannot keep them goes into a plan_v2.cuh.
#pragma once

#include "epilogue/activations.cuh"
#include "epilogue/fused.cuh"
#include "gemm.cuh"
#include "gemm_unit.cuh"

namespace pytk::v1 {

using pytk::DType;
using namespace pytk::activations;

struct Tiling {
  int m, n, stages;
  int slabs = 1;  // of 128 bytes of K in a stage
  int slots = 2;  // of 2 KB for each warp's output
  bool swapped = false;
  int blocks_per_sm = 1;
};

template <class Plan, int M, int N, int Stages, int Slabs, int Slots, bool Swapped, int BlocksPerSm>
struct Kernel {
  using tile = Tile<Plan::x, Plan::w, M, N, Slabs, Swapped, Plan::w_transposed>;
  using mainloop = std::conditional_t<Plan::promoted, PromotedMainloop<tile>, DirectMainloop<tile>>;
  struct gemm : gemm_template<tile, DenseInputs<tile, FusedGlobals, Plan::gated>, mainloop,
                              FusedEpilogue<tile, Slots, Plan>, Stages, BlocksPerSm> {};
};

// A plan is a struct with the constants x, w, accumulator, c, out, w_transposed, promoted and gated, and a
// static device function `epilogue`.
template <class Plan, Tiling T>
bool add(const char* name) {
  return add_gemm<
      typename Kernel<Plan, T.m, T.n, T.stages, T.slabs, T.slots, T.swapped, T.blocks_per_sm>::gemm>(name);
}

}  // namespace pytk::v1
