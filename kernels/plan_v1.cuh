// What an emitted plan's source is written against. Users keep those files, so PYTK_PLAN_V1 and the
// names in pytk::v1 must go on working; a change that cannot keep them goes into a plan_v2.cuh.
#pragma once

#include "gemm/parts.cuh"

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

template <class Plan>
struct PlanFunction {
  PYTK_DEVICE auto operator()(auto... values) const { return Plan::epilogue(values...); }
};

template <DType Accumulator>
struct RoundSum {
  PYTK_DEVICE float operator()(float sum) const {
    return Accumulator == DType::fp16 ? __half2float(__float2half_rn(sum)) : sum;
  }
};

// out = Plan::epilogue(alpha * sums + beta * c)
template <class Plan, class T, class Store>
constexpr auto plan_epilogue() {
  using function = PlanFunction<Plan>;
  if constexpr (Plan::out == DType::int32) {
    return Epilogue<T, ExactAddend<T, Plan::c, function>, Store>{};
  } else {
    using last = std::conditional_t<Plan::gated, Gate<T, function>, Activation<T, function>>;
    return Epilogue<T, Activation<T, RoundSum<Plan::accumulator>>, Scale<T>, Addend<T, Plan::c>, last,
                    Store>{};
  }
}

template <class Plan, int M, int N, int Stages, int Slabs, int Slots, bool Swapped, int BlocksPerSm>
struct PlanKernel {
  static constexpr WOrder w_order = Plan::gated          ? WOrder::gate_up
                                    : Plan::w_transposed ? WOrder::transposed
                                                         : WOrder::k_major;
  using tile = Tile<TileShape{Plan::x, Plan::w, M, N, Stages, Slabs, Swapped, w_order, BlocksPerSm}>;
  using mainloop = std::conditional_t<Plan::promoted, PromotedMainloop<tile>, DirectMainloop<tile>>;
  using epilogue = decltype(plan_epilogue<Plan, tile, Store<tile, Slots, Plan::out>>());
  struct gemm : gemm_template<tile, StreamK<SplitK<DenseScheduler<tile>>>, TmaXLoader<tile>, TmaWLoader<tile>,
                              mainloop, epilogue> {};
};

// A tiling may claim all of shared memory but 1 KB, and a tile's factors can need up to 3 KB.
constexpr v1::Tiling leaner(v1::Tiling tiling) {
  --(tiling.slots > 1 ? tiling.slots : tiling.stages);
  return tiling;
}

// Compilers that run side by side each make some of the kernels.
template <class Plan, v1::Tiling T, int Index>
constexpr KernelDescription describe_tiling() {
  using kernel = PlanKernel<Plan, T.m, T.n, T.stages, T.slabs, T.slots, T.swapped, T.blocks_per_sm>;
  using launch = GemmLaunch<pytk_entry<Index, typename kernel::gemm>>;
  if constexpr (launch::fits || (T.slots == 1 && T.stages <= 2)) {
    if constexpr (Index % PYTK_PARTS == PYTK_PART) launch::kernel();
    return launch::describe();
  } else {
    return describe_tiling<Plan, leaner(T), Index>();
  }
}

template <class Plan, v1::Tiling... Tilings>
constexpr auto describe_plan() {
  return []<int... Index>(std::integer_sequence<int, Index...>) {
    return GemmsDescription<sizeof...(Index)>{{unit_abi_version, sizeof...(Index)},
                                              {describe_tiling<Plan, Tilings, Index>()...}};
  }(std::make_integer_sequence<int, sizeof...(Tilings)>{});
}

}  // namespace pytk

// It takes a plan and its tilings. A plan is a struct with the constants x, w, accumulator, c, out,
// w_transposed, promoted and gated, and a static device function `epilogue`.
#define PYTK_PLAN_V1(...) \
  extern "C" __device__ const auto pytk_description = pytk::describe_plan<__VA_ARGS__>()
