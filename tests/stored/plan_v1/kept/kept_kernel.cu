// Emitted by pytk in format 1. Checksum: f97a1e1ce7a3c95b
// out = epilogue(alpha * x @ w.T + beta * c), where x is B.T, w is A and out is D.T.
#include <pytk/plan_v1.cuh>

using namespace pytk::v1;

struct plan {
  static constexpr DType x = DType::e4m3;
  static constexpr DType w = DType::e4m3;
  static constexpr DType accumulator = DType::fp32;
  static constexpr DType c = DType::bf16;
  static constexpr DType out = DType::bf16;
  static constexpr bool w_transposed = false;
  static constexpr bool promoted = true;
  static constexpr bool gated = false;

  __device__ static float epilogue(float x) { return relu(x); }
};

// The planner picks one of these tilings for each call.
PYTK_PLAN_V1(
    plan,
    Tiling{.m = 64, .n = 128, .stages = 4, .slabs = 2});
