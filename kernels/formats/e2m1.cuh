// e2m1 codes to fp16 or bf16 in registers. Hopper has no FP4 conversion, and CUDA's emulation takes 190
// instructions for eight values. Here a code's bits are moved to a float's sign, lowest exponent bits and top
// mantissa bit, where they read as the value times 2^-14 (fp16) or 2^-126 (bf16). A format raises its scales
// to make that up.
#pragma once

#include "../sm90/convert.cuh"

namespace pytk {

// Of four words of codes, byte `which` of each, arranged so that pair i of `Decoded` is word i's byte.
// That is what lane `which` of a quad owes wgmma when K is in its natural order.
PYTK_DEVICE uint32_t gather_pairs(uint4 words, int which) {
  const uint32_t selector = 0x40 + 0x11 * which;
  const uint32_t bytes =
      __byte_perm(__byte_perm(words.x, words.z, selector), __byte_perm(words.y, words.w, selector), 0x5410);
  return select_bits(0x0000f0f0, bytes >> 12, select_bits(0x0f0f0000, bytes << 12, bytes));
}

// A word of eight codes as four pairs of floats. Pair i holds nibbles i and i + 4.
template <DType Type>
class Decoded {
 public:
  PYTK_DEVICE explicit Decoded(uint32_t codes) {
    if constexpr (Type == DType::fp16) {
      const uint32_t even = select_bits(0x80808080, codes << 4, codes << 1);
      const uint32_t odd = select_bits(0x80808080, codes, codes >> 3);
      pairs_[0] = even << 8, pairs_[1] = odd << 8, pairs_[2] = even, pairs_[3] = odd;
#pragma unroll
      for (uint32_t& pair : pairs_) pair &= 0x8e008e00;
    } else {
      // One multiplication makes both copies of a nibble: one for its sign and one for the rest.
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t from = i < 2 ? codes : codes >> 8;
        pairs_[i] = (i % 2 ? (from & 0x00f000f0) * 0x104 : (from & 0x000f000f) * 0x1040) & 0x81c081c0;
      }
    }
  }

  // Pair i times one of two widened scales.
  PYTK_DEVICE uint32_t scaled(int i, uint32_t scales, int which) const {
    return scale_pair<Type>(pairs_[i], scales, which);
  }

 private:
  uint32_t pairs_[4];
};

// The nearest code to a value of any size. Ties go to the even code.
PYTK_DEVICE uint32_t to_e2m1(float value) {
  const float size = fabsf(value);
  return (size > 0.25f) + (size >= 0.75f) + (size > 1.25f) + (size >= 1.75f) + (size > 2.5f) +
         (size >= 3.5f) + (size > 5.f) + 8 * (value < 0);
}

PYTK_DEVICE float from_e2m1(uint32_t code) {
  return __half2float(__ushort_as_half((code & 8) << 12 | (code & 7) << 9)) * 0x1p14f;
}

}  // namespace pytk
