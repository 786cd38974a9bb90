// MXFP4 with its powers of two already in the weights, which bf16 can hold. With many columns of sums, that
// takes mma.sync fewer instructions than scaling those.
#pragma once

#include "../../sm90/convert.cuh"
#include "weights.cuh"

namespace pytk::mxfp4 {

struct WholeWeights : WideWeights {
  static constexpr int factor_codes = 0;

  template <DType Type>
  PYTK_DEVICE static RegisterStep step(const uint4& codes, Scales scales, int index) {
    RegisterStep weights = WideWeights::step<Type>(codes, scales, index);
    const uint32_t powers = narrow_factors<Type>(scales, index * step_codes(Type) / block_codes);
#pragma unroll
    for (int i = 0; i < 4; ++i) weights.at[i] = scale_pair<Type>(weights.at[i], powers, i % 2);
    return weights;
  }
};

}  // namespace pytk::mxfp4
