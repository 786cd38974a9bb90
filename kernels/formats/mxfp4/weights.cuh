// Decodes MXFP4. No 16-bit or 8-bit type holds every exponent, so what a type cannot hold is left as a
// factor.
#pragma once

#include "../e2m1.cuh"
#include "../pieces/weights.cuh"
#include "abi.h"

namespace pytk::mxfp4 {

// 2^(byte - 127), of a byte that lies in an fp32's exponent. Byte 0 must become a subnormal, and 255 a NaN,
// which the product of its infinity with zero gives.
PYTK_DEVICE float power_of_two(uint32_t in_place) {
  const float power = fmaxf(__uint_as_float(in_place), 0x1p-127f);
  return __fmaf_rn(power, 0, power);
}

// To plain e2m1 values in 16 bits, with each block's power of two as its factor.
struct WideWeights : WeightsOf<wide> {
  static constexpr int factor_codes = block_codes;

  using Scales = uint32_t;  // two blocks of each row

  PYTK_DEVICE static Scales lane_scales(const char* records, int record) {
    return reinterpret_cast<const uint32_t*>(records + record * record_bytes)[kittens::laneid() / 4];
  }

  PYTK_DEVICE static Scales paired(Scales gate, Scales up, bool lower) {
    return __byte_perm(gate, up, lower ? 0x7632 : 0x5410);
  }

  PYTK_DEVICE static float2 factors(Scales scales, int block) {
    const auto of = [&](int byte) { return power_of_two(__byte_perm(scales, 0, 0x4440 + byte) << 23); };
    return {of(block), of(2 + block)};
  }

  template <DType Type>
  PYTK_DEVICE static uint32_t narrow_factors(Scales scales, int block) {
    static_assert(Type == DType::bf16, "fp16 cannot hold the factors, so promote the sums");
    // As in power_of_two, for both rows at once.
    const auto powers =
        as_pair<Type>(__vmaxu2(__byte_perm(scales, 0, 0x4240 + 0x0101 * block) << 7, 0x00400040));
    return as_word(__hfma2(powers, as_pair<Type>(0), powers));
  }

  template <DType Type>
  PYTK_DEVICE static RegisterStep step(const uint4& codes, Scales, int index) {
    constexpr uint32_t deficit = Type == DType::fp16 ? 0x7400 : 0x7e80;  // 2^14 and 2^126
    RegisterStep weights;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      weights.at[i] = Decoded<Type>(word_of(codes, index, i)).scaled(index % 2 * 2 + i / 2, deficit, 0);
    return weights;
  }
};

// To e4m3, with one factor for the four blocks of a record. The largest takes e4m3's top binades, and the
// others lie as far below as their exponents do. Packing refuses a block that would leave the normal numbers.
struct Fp8Weights : WeightsOf<fp8> {
  static constexpr int factor_codes = record_codes;

  struct Scales {
    uint32_t exponents[2];  // four of each row

    PYTK_DEVICE uint32_t of(int row, int block) const {
      return __byte_perm(exponents[row], 0, 0x4440 + block);
    }
    PYTK_DEVICE uint32_t largest(int row) const {
      return max(max(of(row, 0), of(row, 1)), max(of(row, 2), of(row, 3)));
    }
  };

  PYTK_DEVICE static Scales lane_scales(const char* records, int record) {
    const uint2 both = reinterpret_cast<const uint2*>(records + record * record_bytes)[kittens::laneid() / 4];
    return {{both.x, both.y}};
  }

  PYTK_DEVICE static Scales paired(const Scales& gate, const Scales& up, bool lower) {
    return {{lower ? gate.exponents[1] : gate.exponents[0], lower ? up.exponents[1] : up.exponents[0]}};
  }

  PYTK_DEVICE static float2 factors(const Scales& scales, int) {
    return {power_of_two(scales.largest(0) << 23) * 0x1p-6f, power_of_two(scales.largest(1) << 23) * 0x1p-6f};
  }

  // A table of the eight sizes in e4m3, which prmt looks up four at a time. The first entry stays 0 whatever
  // the exponent, so a block of zeros may have any.
  template <DType>
  PYTK_DEVICE static RegisterStep step(const uint4& codes, const Scales& scales, int block) {
    RegisterStep weights;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint32_t word = word_of(codes, block, row), sizes = word & 0x77777777;
      const uint32_t binades = scales.of(row, block) - scales.largest(row);
      const uint32_t low = 0x6c686000 + binades * 0x08080800, high = 0x7c787470 + binades * 0x08080808;
      weights.at[row] = select_bits(0x80808080, word << 4, look_up(low, high, sizes));
      weights.at[2 + row] = select_bits(0x80808080, word, look_up(low, high, sizes >> 16));
    }
    return weights;
  }

 private:
  // __byte_perm would mask the selector again.
  PYTK_DEVICE static uint32_t look_up(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t found;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(found) : "r"(low), "r"(high), "r"(selector));
    return found;
  }
};

}  // namespace pytk::mxfp4
