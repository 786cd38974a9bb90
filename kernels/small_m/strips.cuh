// How a warp reads each kind of weights. A strip holds one turn's in registers, and
// multiplies them with a vector in shared memory.
#pragma once

#include <array>
#include <bit>

#include "../abi/strips.h"
#include "../formats/pieces/weights.cuh"
#include "../sm90/factors.cuh"
#include "../sm90/warp_mma.cuh"

namespace pytk {

// A warp asks for half a line at a time, and device memory is up to 6% faster with whole ones.
PYTK_DEVICE uint4 load_once(const uint8_t* from, bool wanted) {
  uint4 words{};
  if (wanted) {
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(from));
  }
  return words;
}

// The lower or upper two of a word's 8-bit codes in fp16, which holds them exactly.
template <DType Type>
PYTK_DEVICE uint32_t widen_codes(uint32_t word, bool upper) {
  if constexpr (Type == DType::int8) {
    // With its sign flipped and 0x64 above it, a code reads as itself plus 1152.
    const uint32_t raised = __byte_perm(word ^ 0x80808080, 0x64, upper ? 0x4342 : 0x4140);
    const half2 codes = __hsub2(reinterpret_cast<const half2&>(raised), __float2half2_rn(1152));
    return reinterpret_cast<const uint32_t&>(codes);
  } else {
    const half2 codes = __nv_cvt_fp8x2_to_halfraw2(upper ? word >> 16 : word, __NV_E4M3);
    return reinterpret_cast<const uint32_t&>(codes);
  }
}

// Plain rows of weights. A lane loads 16 neighbouring bytes at a time, where mma.sync
// would deal it four. That only reorders K, and the vector is read in the same order.
template <DType Type>
class PlainStrip {
 public:
  static constexpr DType vector_type = Type;
  static constexpr int turn_k = strip_turn_k(false, Type);
  static constexpr OperandTraits traits{plain_format, variant_bits(PlainVariant::k_major), Type};

  PYTK_DEVICE void load(const StripGlobals& g, int matrix, int row, int turn) {
    const uint8_t* from = g.codes.data + matrix * g.codes.batch_stride +
                          (row + kittens::laneid() / 4) * g.codes.row_stride + kittens::laneid() % 4 * 16 +
                          turn * loads * 64;
    const int bytes_left = g.k * size_of(Type) - turn * loads * 64 - kittens::laneid() % 4 * 16;
#pragma unroll
    for (int i = 0; i < 2 * loads; ++i)
      words_[i] = load_once(from + i % 2 * 8 * g.codes.row_stride + i / 2 * 64, i / 2 * 64 < bytes_left);
    // Lane i holds the block scale of group i.
    const auto& [scales, k_stride, row_shift] = g.block_scales;
    const int group = turn * groups + kittens::laneid() % groups;
    const bool has_scale = is_fp8(Type) && scales.data && group * scale_group < g.k;
    const int64_t at =
        matrix * scales.batch_stride + (row >> row_shift) * scales.row_stride + group * k_stride;
    scale_ = has_scale ? load_factor(scales, at) : 1;
  }

  // `vector` and `scales` start at this turn. Each lane of a quad gets the sums of both of its rows.
  // Integer sums are exact, and take no scales.
  template <class Sum>
  PYTK_DEVICE void multiply(Sum (&sums)[2], const char* vector, const float* scales) const {
#pragma unroll
    for (int group = 0; group < groups; ++group) {
      float partial[4] = {};
#pragma unroll
      for (int i = group * loads / groups; i < (group + 1) * loads / groups; ++i) {
        const auto upper = std::bit_cast<Words>(words_[2 * i]),
                   lower = std::bit_cast<Words>(words_[2 * i + 1]);
        const auto* x = reinterpret_cast<const uint2*>(vector) + (4 * i + kittens::laneid() % 4) * steps;
#pragma unroll
        for (int step = 0; step < steps; ++step) {
          const uint32_t b[] = {x[step].x, x[step].y};
          warp_multiply_add<size_of(Type) == 1 ? DType::fp16 : Type>(
              partial,
              {pair(upper, 2 * step), pair(lower, 2 * step), pair(upper, 2 * step + 1),
               pair(lower, 2 * step + 1)},
              b);
        }
      }
      const bool is_scaled = size_of(Type) == 1 && std::is_same_v<Sum, float>;
      const float factor = is_scaled ? scales[group] * __shfl_sync(~0u, scale_, group) : 1;
      sums[0] += Sum(partial[0] * factor), sums[1] += Sum(partial[2] * factor);
    }
  }

 private:
  static constexpr int loads = turn_k * size_of(Type) / 64, groups = turn_k / scale_group,
                       steps = 4 / size_of(Type);
  using Words = std::array<uint32_t, 4>;

  PYTK_DEVICE static uint32_t pair(const Words& words, int index) {
    return size_of(Type) == 2 ? words[index % 4] : widen_codes<Type>(words[index / 2], index % 2);
  }

  uint4 words_[2 * loads];
  float scale_;
};

// Prepacked 4-bit weights, decoded to `Type`.
template <class Weights, DType Type>
class PieceStrip {
 public:
  static constexpr DType vector_type = Type;
  static constexpr int turn_k = strip_turn_k(true, Type);
  static constexpr OperandTraits traits{Weights::format, Weights::variants, Type, true};

  PYTK_DEVICE void load(const StripGlobals& g, int matrix, int row, int turn) {
    const uint8_t *codes = piece_row(g.codes, matrix, row) + 16 * kittens::laneid(),
                  *scales = piece_row(g.coded_scales, matrix, row);
#pragma unroll
    for (int i = 0; i < slabs; ++i) {
      const int slab = turn * slabs + i;
      words_[i] = load_once(codes + slab * piece_code_bytes, slab * slab_codes < g.k);
    }
#pragma unroll
    for (int i = 0; i < held; ++i) {
      const int record = turn * records + (shares_scales ? kittens::laneid() % records : i);
      lane_scales_[i] = record * Weights::record_codes < g.k
                            ? Weights::lane_scales(reinterpret_cast<const char*>(scales), record)
                            : Scales{};
    }
  }

  // A quantised vector has one scale for all of K.
  PYTK_DEVICE void multiply(float (&sums)[2], const char* vector, const float* scales) const {
    float partial[1][4] = {};
#pragma unroll
    for (int record = 0; record < records; ++record) {
      multiply_pieces<Weights, Type, record_slabs>(
          partial, words_ + record * record_slabs, scales_of(record),
          [&](auto& to, const RegisterStep& weights, int step) {
            multiply_step(to[0], weights,
                          vector + 2 * (record * Weights::record_codes + step * step_codes(Type)));
          });
    }
    const float factor = is_fp8(Type) ? scales[0] : 1;
    sums[0] += partial[0][0] * factor, sums[1] += partial[0][2] * factor;
  }

 private:
  static_assert(strip_rows == piece_rows);
  static constexpr int slabs = turn_k / slab_codes, record_slabs = Weights::record_codes / slab_codes;
  // Factors are the same in all lanes of a quad, so each holds one record's. That saves registers.
  static constexpr bool shares_scales = Weights::factor_codes > 0;
  static constexpr int records = slabs / record_slabs, held = shares_scales ? 1 : records;
  using Scales = typename Weights::Scales;

  PYTK_DEVICE Scales scales_of(int record) const {
    if constexpr (!shares_scales) return lane_scales_[record];
    Scales scales = lane_scales_[0];
    uint32_t words[sizeof scales / 4];
    memcpy(words, &scales, sizeof scales);
#pragma unroll
    for (uint32_t& word : words) word = __shfl_sync(~0u, word, record, 4);
    memcpy(&scales, words, sizeof scales);
    return scales;
  }

  PYTK_DEVICE static void multiply_step(float (&to)[4], const RegisterStep& weights, const char* vector) {
    const int lane = kittens::laneid() % 4;
    if constexpr (is_fp8(Type)) {
      // A register holds four neighbours, as in PlainStrip.
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        const uint2 x = reinterpret_cast<const uint2*>(vector)[4 * run + lane];
        const uint32_t upper = weights.at[2 * run], lower = weights.at[2 * run + 1], b[] = {x.x, x.y};
        warp_multiply_add<DType::fp16>(to,
                                       {widen_codes<Type>(upper, false), widen_codes<Type>(lower, false),
                                        widen_codes<Type>(upper, true), widen_codes<Type>(lower, true)},
                                       b);
      }
    } else {
      const uint32_t* pairs = reinterpret_cast<const uint32_t*>(vector) + lane;
      const uint32_t b[] = {pairs[0], pairs[4]};
      warp_multiply_add<Type>(to, weights.at, b);
    }
  }

  PYTK_DEVICE static const uint8_t* piece_row(const ByteMatrices& from, int matrix, int row) {
    return from.data + matrix * from.batch_stride + row / piece_rows * from.row_stride;
  }

  uint4 words_[slabs];
  Scales lane_scales_[held];
};

}  // namespace pytk
