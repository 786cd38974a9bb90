// Eight neighbouring elements of a row, from their load to their quantised store.
#pragma once

#include "../abi/quantize.h"
#include "../sm90/convert.cuh"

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

// It is held as whole words, so that nothing has to touch a load until its values are needed.
template <class T>
struct alignas(sizeof(T) == 1 ? 8 : 16) Packet {
  static constexpr int per_word = 4 / sizeof(T);
  using bits = bits_of_size<sizeof(T)>;
  uint32_t words[packet_cols / per_word];

  PYTK_DEVICE bits element(int i) const { return words[i / per_word] >> (i % per_word * 8 * sizeof(T)); }

  PYTK_DEVICE float value(int i) const {
    if constexpr (std::is_same_v<T, float>) {
      return __uint_as_float(words[i]);
    } else if constexpr (std::is_same_v<T, half>) {
      return __half2float(__ushort_as_half(element(i)));
    } else {
      return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
    }
  }

  // The largest magnitude, as fp32 bits. In that order infinity and then NaN come after every number.
  PYTK_DEVICE uint32_t largest() const {
    uint32_t most = 0;
#pragma unroll
    for (uint32_t word : words)
      most = per_word == 1 ? max(most, word & 0x7fffffff) : __vmaxu2(most, word & 0x7fff7fff);
    const Packet both{{per_word == 1 ? most : max(most >> 16, most & 0xffff)}};
    return __float_as_uint(both.value(0));
  }

  // Each element becomes the larger of itself and the other's magnitude, in the same order.
  PYTK_DEVICE void raise_to(const Packet& other) {
#pragma unroll
    for (int i = 0; i < packet_cols / per_word; ++i) {
      words[i] = per_word == 1 ? max(words[i], other.words[i] & 0x7fffffff)
                               : __vmaxu2(words[i], other.words[i] & 0x7fff7fff);
    }
  }

  // The slow ways, for edges and odd strides. Elements outside the matrix read as zero.
  __device__ __noinline__ static Packet gather(const bits* from, int64_t stride, int count) {
    Packet packet{};
#pragma unroll
    for (int i = 0; i < packet_cols; ++i) {
      if (i < count)
        packet.words[i / per_word] |= uint32_t{from[i * stride]} << (i % per_word * 8 * sizeof(T));
    }
    return packet;
  }
  __device__ __noinline__ static void scatter(Packet packet, bits* to, int64_t stride, int count) {
#pragma unroll
    for (int i = 0; i < packet_cols; ++i) {
      if (i < count) to[i * stride] = packet.element(i);
    }
  }
};

// The packet whose element j is value(j), rounded to nearest.
template <class T, class Value>
PYTK_DEVICE Packet<T> rounded_packet(Value value) {
  Packet<T> packet;
#pragma unroll
  for (int j = 0; j < packet_cols / Packet<T>::per_word; ++j) {
    if constexpr (sizeof(T) == 4) {
      packet.words[j] = __float_as_uint(value(j));
    } else {
      constexpr DType type = std::is_same_v<T, half> ? DType::fp16 : DType::bf16;
      packet.words[j] = pack_pair<type>(value(2 * j), value(2 * j + 1));
    }
  }
  return packet;
}

// Where a thread's packets lie: `RowStep` rows and `ColStep` columns apart.
template <int RowStep, int ColStep>
struct Spots {
  Place first;

  PYTK_DEVICE Place operator[](int i) const {
    return {first.batch, first.row + i * RowStep, first.col + i * ColStep};
  }

  template <class T>
  PYTK_DEVICE void load(Packet<T> (&packets)[packets_per_thread], const QuantizeGlobals& g,
                        const StridedMatrices& from) const {
    visit<T>(
        g, from, [&](int i, Packet<T>* whole, bool inside) { packets[i] = inside ? *whole : Packet<T>{}; },
        [&](int i, auto* start, int count) {
          packets[i] = Packet<T>::gather(start, from.col_stride, count);
        });
  }

  template <class T>
  PYTK_DEVICE void store(const Packet<T> (&packets)[packets_per_thread], const QuantizeGlobals& g,
                         const StridedMatrices& to) const {
    visit<T>(
        g, to,
        [&](int i, Packet<T>* whole, bool inside) {
          if (inside) *whole = packets[i];
        },
        [&](int i, auto* start, int count) { Packet<T>::scatter(packets[i], start, to.col_stride, count); });
  }

 private:
  template <class T, class Whole, class Partial>
  PYTK_DEVICE void visit(const QuantizeGlobals& g, const StridedMatrices& matrices, Whole whole,
                         Partial partial) const {
    using bits = typename Packet<T>::bits;
    const int rows_left = g.rows - first.row, cols_left = int(g.cols - first.col);
    bits* start = address_of<bits>(matrices, first);
    if (matrices.aligned) {
#pragma unroll
      for (int i = 0; i < packets_per_thread; ++i) {
        whole(i, reinterpret_cast<Packet<T>*>(start + i * (RowStep * matrices.row_stride + ColStep)),
              i * RowStep < rows_left && i * ColStep < cols_left);
      }
    } else {
#pragma unroll
      for (int i = 0; i < packets_per_thread; ++i) {
        partial(i, address_of<bits>(matrices, (*this)[i]),
                i * RowStep < rows_left ? cols_left - i * ColStep : 0);
      }
    }
  }
};

// Rounds values divided by one scale. pytk/_ops/quantize_run.py gives the same bits.
template <DType Type>
class Quantizer {
 public:
  PYTK_DEVICE explicit Quantizer(uint32_t largest) {
    const float size = __uint_as_float(largest);
    // Between these no remainder that matters can underflow. Zeros need no division at all.
    ordinary_ = (size > 0x1p-40f && size < 0x1p60f) || size == 0;
    if (ordinary_) {
      set_scale(fmaxf(divide(size, top, 1 / top), 0x1p-126f));
    } else {
      scale_ =
          largest < 0x7f800000 ? fmaxf(divide_slowly(size, top), 0x1p-126f) : __uint_as_float(0x7fc00000);
    }
  }

  PYTK_DEVICE float scale() const { return scale_; }

  template <class T>
  PYTK_DEVICE Packet<uint8_t> round(const Packet<T>& packet) const {
    if (!ordinary_) return round_slowly(packet, scale_);
    return pack([&](int i) { return divide(packet.value(i), scale_, reciprocal_); });
  }

 protected:
  static constexpr float top = Type == DType::e4m3 ? 448.f : Type == DType::e5m2 ? 57344.f : 127.f;

  Quantizer() = default;

  PYTK_DEVICE void set_scale(float scale) {
    scale_ = scale;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal_) : "f"(scale_));
    reciprocal_ = __fmaf_rn(reciprocal_, __fmaf_rn(-scale_, reciprocal_, 1), reciprocal_);
  }

  // The correctly rounded quotient, by the steps of div.rn but with a shared reciprocal. It keeps a zero's
  // sign.
  PYTK_DEVICE static float divide(float value, float divisor, float reciprocal) {
    const float guess = __fmul_rn(value, reciprocal);
    return __fmaf_rn(-__fmaf_rn(guess, divisor, -value), reciprocal, guess);
  }

  __device__ __noinline__ static float divide_slowly(float value, float divisor) {
    return __fdiv_rn(value, divisor);
  }

  template <class T>
  __device__ __noinline__ static Packet<uint8_t> round_slowly(Packet<T> packet, float scale) {
    return pack([&](int i) { return isnan(scale) ? 0 : divide_slowly(packet.value(i), scale); });
  }

  template <class Quotient>
  PYTK_DEVICE static Packet<uint8_t> pack(Quotient quotient) {
    const auto pair = [&](int i) {
      if constexpr (Type == DType::int8) {
        // Adding 1.5 * 2^23 rounds to the nearest integer and leaves it in the low bits.
        const auto low = [&](int j) { return __float_as_uint(__fadd_rn(quotient(j), 0x1.8p23f)); };
        return __byte_perm(low(i), low(i + 1), 0x40);
      } else {
        return pack_pair<Type>(quotient(i), quotient(i + 1));
      }
    };
    return {{__byte_perm(pair(0), pair(2), 0x5410), __byte_perm(pair(4), pair(6), 0x5410)}};
  }

  bool ordinary_;
  float scale_, reciprocal_;
};

// The same for a scale that may not suit the values. They saturate, and in int8 a NaN becomes 0.
template <DType Type>
class StaticQuantizer : Quantizer<Type> {
  using Base = Quantizer<Type>;

 public:
  PYTK_DEVICE explicit StaticQuantizer(float scale) {
    this->ordinary_ = scale > 0x1p-50f && scale < 0x1p50f;
    this->set_scale(scale);
  }

  template <class T>
  PYTK_DEVICE Packet<uint8_t> round(const Packet<T>& packet) const {
    const float scale = this->scale_;
    if (!this->ordinary_) return round_slowly(packet, scale);
    // Before the division, whose steps would turn an infinity into a NaN.
    return Base::pack([&](int i) {
      return Base::divide(saturated(packet.value(i), Base::top * scale), scale, this->reciprocal_);
    });
  }

 private:
  PYTK_DEVICE static float saturated(float value, float limit) {
    return fabsf(value) > limit ? copysignf(limit, value) : Type == DType::int8 && isnan(value) ? 0 : value;
  }

  template <class T>
  __device__ __noinline__ static Packet<uint8_t> round_slowly(Packet<T> packet, float scale) {
    return Base::pack(
        [&](int i) { return saturated(Base::divide_slowly(packet.value(i), scale), Base::top); });
  }
};

}  // namespace pytk
