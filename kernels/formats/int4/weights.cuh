// Decodes INT4 to `code - zero point`, which every type holds exactly.
#pragma once

#include "../../abi/test_hooks.h"
#include "../../sm90/convert.cuh"
#include "../pieces/weights.cuh"
#include "abi.h"

namespace pytk::integer4 {

template <const PieceFacts& Facts>
struct Weights : WeightsOf<Facts> {
  using Base = WeightsOf<Facts>;
  static constexpr int groups = Base::record_bytes / group_bytes, factor_codes = Base::record_codes / groups;

  struct Scales {
    struct alignas(8 * groups) Floats {
      float2 of[groups];
    } scale;
    uint32_t zeros;  // two bytes for each group
  };

  PYTK_DEVICE static Scales lane_scales(const char* records, int record) {
    const auto* floats = reinterpret_cast<const Scales::Floats*>(records + record * Base::record_bytes);
    const int quad = kittens::laneid() / 4;
    return {floats[quad], reinterpret_cast<const bits_of_size<2 * groups>*>(floats + piece_rows / 2)[quad]};
  }

  PYTK_DEVICE static Scales paired(const Scales& gate, const Scales& up, bool lower) {
    Scales both{{}, __byte_perm(gate.zeros, up.zeros, lower ? 0x7351 : 0x6240)};
#pragma unroll
    for (int group = 0; group < groups; ++group) {
      const float2 of_gate = gate.scale.of[group], of_up = up.scale.of[group];
      both.scale.of[group] = {lower ? of_gate.y : of_gate.x, lower ? of_up.y : of_up.x};
    }
    return both;
  }

  PYTK_DEVICE static float2 factors(const Scales& scales, int group) {
    const float2 scale = scales.scale.of[group];
    return Base::for_fp8 ? float2{scale.x * 0x1p9f, scale.y * 0x1p9f} : scale;
  }

  // Each product is then rounded, as it is in a weight that is dequantised to that type.
  template <DType Type>
  PYTK_DEVICE static uint32_t narrow_factors(const Scales& scales, int group) {
    return pack_pair<Type>(scales.scale.of[group].x, scales.scale.of[group].y);
  }

  template <DType Type>
  PYTK_DEVICE static RegisterStep step(const uint4& codes, const Scales& scales, int index) {
    const int group = index * step_codes(Type) / factor_codes;
    RegisterStep weights;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = Base::word_of(codes, index, i);
      const int byte = 2 * group + i % 2 * !PYTK_HOOKED(take_a_neighbours_zero_point);
      if constexpr (Base::for_fp8) {
        weights.at[i] = four(word >> i / 2 * 4, scales.zeros, byte);
      } else {
        weights.at[i] = pair<Type>(word >> (index % 2 * 2 + i / 2) * 4, scales.zeros, byte);
      }
    }
    return weights;
  }

 private:
  // Under this upper byte, a float's last bit is worth 1. So a nibble there reads as itself plus a constant.
  template <DType Type>
  PYTK_DEVICE static uint32_t pair(uint32_t word, uint32_t zeros, int byte) {
    constexpr uint32_t upper = Type == DType::fp16 ? 0x64 : 0x43;
    const uint32_t raised = select_bits(0x000f000f, word, upper * 0x01000100),
                   raised_zero = __byte_perm(zeros, upper, 0x4040 + 0x0101 * byte);
    return as_word(__hsub2(as_pair<Type>(raised), as_pair<Type>(raised_zero)));
  }

  // As e4m3, a byte up to 16 reads as itself times 2^-9. That leaves only the size and the sign to find.
  PYTK_DEVICE static uint32_t four(uint32_t word, uint32_t zeros, int byte) {
    const uint32_t codes = word & 0x0f0f0f0f, zero = __byte_perm(zeros, 0, 0x1111 * byte);
    return select_bits(0x80808080, zero + 0x7f7f7f7f - codes, __vabsdiffu4(codes, zero));
  }
};

}  // namespace pytk::integer4
