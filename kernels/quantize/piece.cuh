// Eight neighbouring elements of a row, from their load to their quantised store.
#pragma once

#include "../abi/quantize.h"
#include "../hopper/convert.cuh"

namespace pytk {

struct Place {
  int batch, row;
  int64_t col;
};

template <class T>
PYTK_DEVICE T* address_of(const StridedMatrices& matrices, Place at) {
  return static_cast<T*>(matrices.data) + at.batch * matrices.batch_stride + at.row * matrices.row_stride +
         at.col * matrices.col_stride;
}

template <class T>
struct alignas(sizeof(T) == 1 ? 8 : 16) Piece {
  T at[piece_cols];

  // Elements outside the matrix read as zero.
  PYTK_DEVICE static Piece load(const QuantizeGlobals& g, const StridedMatrices& from, Place place) {
    const T* source = address_of<T>(from, place);
    if (from.aligned && place.row < g.rows && place.col + piece_cols <= g.cols)
      return *reinterpret_cast<const Piece*>(source);
    Piece piece{};
#pragma unroll
    for (int i = 0; i < piece_cols; ++i) {
      if (place.row < g.rows && place.col + i < g.cols) piece.at[i] = source[i * from.col_stride];
    }
    return piece;
  }

  PYTK_DEVICE void store(const QuantizeGlobals& g, const StridedMatrices& to, Place place) const {
    if (place.row >= g.rows) return;
    T* target = address_of<T>(to, place);
    if (to.aligned && place.col + piece_cols <= g.cols) {
      *reinterpret_cast<Piece*>(target) = *this;
      return;
    }
#pragma unroll
    for (int i = 0; i < piece_cols; ++i) {
      if (place.col + i < g.cols) target[i * to.col_stride] = at[i];
    }
  }

  // The largest magnitude, as bits. In that order infinity and then NaN come after every number.
  PYTK_DEVICE uint32_t largest() const {
    float most = 0;
#pragma unroll
    for (T value : at) asm("max.NaN.f32 %0, %0, %1;" : "+f"(most) : "f"(fabsf(float(value))));
    return __float_as_uint(most);
  }
};

// Rounds values divided by one scale. pytk/_ops/quantize.py does the same arithmetic, bit for bit.
class Quantizer {
 public:
  PYTK_DEVICE Quantizer(uint32_t largest, DType type) : type_(type), finite_(largest < 0x7f800000) {
    const float top = type == DType::e4m3 ? 448.f : type == DType::e5m2 ? 57344.f : 127.f;
    scale_ = fmaxf(__fdiv_rn(__uint_as_float(largest), top), 0x1p-126f);
    // Moving both sides of the division towards 1 is exact, and keeps its remainder from underflowing.
    shift_ = scale_ < 0x1p-60f ? 0x1p64f : scale_ > 0x1p60f ? 0x1p-64f : 1.f;
    reciprocal_ = __frcp_rn(scale_ * shift_);
  }

  PYTK_DEVICE float scale() const { return finite_ ? scale_ : __uint_as_float(0x7fc00000); }

  template <class T>
  PYTK_DEVICE Piece<uint8_t> round(const Piece<T>& piece) const {
    float q[piece_cols];
#pragma unroll
    for (int i = 0; i < piece_cols; ++i) q[i] = divide(float(piece.at[i]));
    uint2 words = type_ == DType::e4m3   ? uint2{pack<DType::e4m3>(q), pack<DType::e4m3>(q + 4)}
                  : type_ == DType::e5m2 ? uint2{pack<DType::e5m2>(q), pack<DType::e5m2>(q + 4)}
                                         : uint2{pack<DType::int8>(q), pack<DType::int8>(q + 4)};
    if (!finite_) words = {0, 0};
    return reinterpret_cast<const Piece<uint8_t>&>(words);
  }

 private:
  // The correctly rounded quotient, from a reciprocal that all of the scale's values share.
  PYTK_DEVICE float divide(float value) const {
    const float shifted = __fmul_rn(value, shift_), guess = __fmul_rn(shifted, reciprocal_);
    return copysignf(__fmaf_rn(__fmaf_rn(-guess, scale_ * shift_, shifted), reciprocal_, guess), value);
  }

  template <DType Type>
  PYTK_DEVICE static uint32_t pack(const float* four) {
    if constexpr (Type == DType::int8) {
      // Adding 1.5 * 2^23 rounds to the nearest integer and leaves it in the low bits.
      const auto low = [&](int i) { return __float_as_uint(__fadd_rn(four[i], 0x1.8p23f)); };
      return __byte_perm(__byte_perm(low(0), low(1), 0x40), __byte_perm(low(2), low(3), 0x40), 0x5410);
    } else {
      return pack_pair<Type>(four[0], four[1]) | pack_pair<Type>(four[2], four[3]) << 16;
    }
  }

  DType type_;
  bool finite_;
  float scale_, shift_, reciprocal_;
};

}  // namespace pytk
