// What an emitted plan's source is written against. Users keep those files, so PYTK_PLAN_V1 and the
// names in pytk::v1 must go on working; a change that cannot keep them goes into a plan_v2.cuh.
#pragma once

#include "epilogue/activations.cuh"
#include "epilogue/fused.cuh"
#include "gemm.cuh"
#include "gemm_launch.cuh"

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

}  // namespace pytk::v1

namespace pytk {

template <class Plan, int M, int N, int Stages, int Slabs, int Slots, bool Swapped, int BlocksPerSm>
struct PlanKernel {
  using tile = Tile<Plan::x, Plan::w, M, N, Slabs, Swapped, Plan::w_transposed>;
  using mainloop = std::conditional_t<Plan::promoted, PromotedMainloop<tile>, DirectMainloop<tile>>;
  struct gemm : gemm_template<tile, DenseInputs<tile, FusedGlobals, Plan::gated>, mainloop,
                              FusedEpilogue<tile, Slots, Plan>, Stages, BlocksPerSm> {};
};

// A tiling may claim all of shared memory but 1 KB, and a tile's factors can need up to 3 KB.
constexpr v1::Tiling leaner(v1::Tiling tiling) {
  --(tiling.slots > 1 ? tiling.slots : tiling.stages);
  return tiling;
}

// Compilers that run side by side each make a part of the kernels.
template <class Plan, v1::Tiling T, int Index>
constexpr DescribedKernel describe_tiling() {
  using kernel = PlanKernel<Plan, T.m, T.n, T.stages, T.slabs, T.slots, T.swapped, T.blocks_per_sm>;
  using launch = GemmLaunch<pytk_entry<Index, typename kernel::gemm>>;
  if constexpr (launch::fits || (T.slots == 1 && T.stages <= 2)) {
    if constexpr (Index % PYTK_PARTS == PYTK_PART) launch::Driver::kernel();
    return launch::describe();
  } else {
    return describe_tiling<Plan, leaner(T), Index>();
  }
}

template <size_t Count>
struct PlanDescription {
  DescriptionHead head;
  DescribedKernel kernels[Count];
};

template <class Plan, v1::Tiling... Tilings>
constexpr auto describe_plan() {
  return []<int... Index>(std::integer_sequence<int, Index...>) {
    return PlanDescription<sizeof...(Index)>{{unit_abi_version, sizeof...(Index)},
                                             {describe_tiling<Plan, Tilings, Index>()...}};
  }(std::make_integer_sequence<int, sizeof...(Tilings)>{});
}

}  // namespace pytk

// It takes a plan and its tilings. A plan is a struct with the constants x, w, accumulator, c, out,
// w_transposed, promoted and gated, and a static device function `epilogue`.
#define PYTK_PLAN_V1(...) \
  extern "C" __device__ const auto pytk_description = pytk::describe_plan<__VA_ARGS__>()
