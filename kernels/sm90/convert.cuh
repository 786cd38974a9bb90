// Between fp32 and the types that are chosen at run time.
#pragma once

#include "kittens.cuh"

namespace pytk {

// Two values rounded to nearest, the first in the low bits. FP8 and int8 saturate. NaN stays NaN,
// or becomes an integer 0.
template <DType Type>
PYTK_DEVICE uint32_t pack_pair(float first, float second) {
  if constexpr (Type == DType::int8) {
    uint32_t packed;
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;"
        : "=r"(packed)
        : "r"(__float2int_rn(second)), "r"(__float2int_rn(first)));
    return packed;
  } else if constexpr (size_of(Type) == 1) {
    return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE,
                                    Type == DType::e4m3 ? __NV_E4M3 : __NV_E5M2);
  } else {
    uint32_t packed;
    if constexpr (Type == DType::bf16) {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(second), "f"(first));
    } else {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(second), "f"(first));
    }
    return packed;
  }
}

// The bits of `set` where `mask` has a one, and of `clear` elsewhere.
PYTK_DEVICE uint32_t select_bits(uint32_t mask, uint32_t set, uint32_t clear) {
  uint32_t mixed;
  asm("lop3.b32 %0, %1, %2, %3, 0xca;" : "=r"(mixed) : "r"(mask), "r"(set), "r"(clear));
  return mixed;
}

// A word as two 16-bit floats, and back.
template <DType Type>
PYTK_DEVICE auto as_pair(uint32_t word) {
  return reinterpret_cast<const std::conditional_t<Type == DType::fp16, half2, nv_bfloat162>&>(word);
}
PYTK_DEVICE uint32_t as_word(auto pair) { return reinterpret_cast<const uint32_t&>(pair); }

// A pair times one of two scales.
template <DType Type>
PYTK_DEVICE uint32_t scale_pair(uint32_t pair, uint32_t scales, int which) {
  const auto both = as_pair<Type>(scales);
  const auto scale = which ? both.y : both.x;
  return as_word(__hmul2_rn(as_pair<Type>(pair), {scale, scale}));
}

template <DType Type>
PYTK_DEVICE uint32_t to_bits(float value) {
  if constexpr (size_of(Type) == 4) {
    return __float_as_uint(value);
  } else {
    return pack_pair<Type>(value, 0);
  }
}

// A float, or an int for int32.
template <DType Type>
PYTK_DEVICE auto from_bits(uint32_t bits) {
  if constexpr (Type == DType::int32) {
    return int(bits);
  } else if constexpr (Type == DType::int8) {
    return float(int8_t(bits));
  } else if constexpr (size_of(Type) == 1) {
    return __half2float(__nv_cvt_fp8_to_halfraw(bits, Type == DType::e4m3 ? __NV_E4M3 : __NV_E5M2));
  } else if constexpr (Type == DType::fp16) {
    return __half2float(__ushort_as_half(bits));
  } else {
    return __uint_as_float(Type == DType::bf16 ? bits << 16 : bits);
  }
}

template <DType Type>
using type_constant = std::integral_constant<DType, Type>;

// Calls body(type_constant). int32 takes fp32's branch: its bits travel in a float.
template <class Body>
PYTK_DEVICE void with_output_type(DType type, Body body) {
  if (type == DType::bf16) {
    body(type_constant<DType::bf16>{});
  } else if (type == DType::fp16) {
    body(type_constant<DType::fp16>{});
  } else if (type == DType::e4m3) {
    body(type_constant<DType::e4m3>{});
  } else if (type == DType::e5m2) {
    body(type_constant<DType::e5m2>{});
  } else {
    body(type_constant<DType::fp32>{});
  }
}

template <int Bytes>
using bits_of_size =
    std::conditional_t<Bytes == 1, uint8_t, std::conditional_t<Bytes == 2, uint16_t, uint32_t>>;

PYTK_DEVICE void store_element(const Output& out, int64_t index, float value) {
  with_output_type(out.type, [&](auto type) {
    static_cast<bits_of_size<size_of(type.value)>*>(out.data)[index] = to_bits<type.value>(value);
  });
}

}  // namespace pytk
