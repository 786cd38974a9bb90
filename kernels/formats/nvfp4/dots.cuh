// The GEMV's dot products of NVFP4 rows with a vector.
#pragma once

#include "../../sm90/warp_mma.cuh"
#include "../../small_m/code_run.cuh"
#include "tile.cuh"

namespace pytk::nvfp4 {

static_assert(block_codes == gemv_block);

template <DType Type>
inline constexpr OperandTraits in_plain_rows{format_name, variant_bits(Layout::linear, Layout::blocked), Type,
                                             true};

// For an NVFP4 vector. Doubled, every code is an integer, so dp4a sums a block exactly and the two scales are
// applied once for 16 values.
template <int Blocks>
class CodedDot {
 public:
  static constexpr OperandTraits x = in_plain_rows<DType::fp16>, w = x;
  static constexpr int blocks = Blocks, vector_block_bytes = block_codes / 2;
  // For two blocks, 28 warps an SM were 10% faster on an H200 than 20 with every load in flight.
  static constexpr int registers = Blocks == 2 ? 72 : gemv_registers;
  static constexpr float factor = 0.25f;

  struct Vector : CodeRun<Blocks> {
    PYTK_DEVICE void load(const uint8_t* codes, const uint8_t* scale, bool inside) {
      CodeRun<Blocks>::load(codes, scale);
      if (!inside) this->scales = 0;
    }
  };

  PYTK_DEVICE void add(const CodeRun<Blocks> (&rows)[gemv_rows], const Vector& vector) {
    int plus[4 * Blocks], minus[4 * Blocks];
#pragma unroll
    for (int i = 0; i < 4 * Blocks; ++i) {
      const uint32_t up = positives(vector.words[i / 2], i % 2), down = negatives(vector.words[i / 2], i % 2);
      plus[i] = subtract_bytes(up, down), minus[i] = subtract_bytes(down, up);
    }
    const float2 vector_scales = widen(vector.scales);
#pragma unroll
    for (int row = 0; row < gemv_rows; ++row) {
      const float2 scales = widen(rows[row].scales);
#pragma unroll
      for (int block = 0; block < Blocks; ++block) {
        int sum = __float_as_int(integer_offset);
#pragma unroll
        for (int i = 4 * block; i < 4 * block + 4; ++i) {
          sum = __dp4a(positives(rows[row].words[i / 2], i % 2), plus[i], sum);
          sum = __dp4a(negatives(rows[row].words[i / 2], i % 2), minus[i], sum);
        }
        const float vector_scale = block ? vector_scales.y : vector_scales.x;
        const float exact = fmaf(__int_as_float(sum), vector_scale, -integer_offset * vector_scale);
        sums_[row] = fmaf(exact, block ? scales.y : scales.x, sums_[row]);
      }
    }
  }

  PYTK_DEVICE float part(int row) const { return sums_[row]; }

 private:
  // Adding an integer to this float's bits adds it to its value, which spares a conversion.
  static constexpr float integer_offset = 0x1.8p23f;

  // Four codes from half a word, doubled, as bytes. A sign bit makes prmt copy the top bit of the table's
  // entry, so negative codes give zero.
  PYTK_DEVICE static int positives(uint32_t codes, int half) {
    int bytes;
    // threadIdx.y is 0. Given a plain constant, ptxas moves it into a register afresh for every lookup.
    asm("prmt.b32 %0, %1, 0x0c080604, %2;"
        : "=r"(bytes)
        : "r"(0x03020100 + threadIdx.y), "r"(codes >> 16 * half));
    return bytes;
  }
  PYTK_DEVICE static int negatives(uint32_t codes, int half) { return positives(codes ^ 0x88888888, half); }

  PYTK_DEVICE static int subtract_bytes(uint32_t a, uint32_t b) { return (a + 0x80808080 - b) ^ 0x80808080; }

  PYTK_DEVICE static float2 widen(uint32_t two) {
    return __half22float2(__nv_cvt_fp8x2_to_halfraw2(two, __NV_E4M3));
  }

  float sums_[gemv_rows] = {};
};

// For a 16-bit vector. mma.sync serves as an fp32 dot product: each quad's stretch is one row of its operand
// a and one column of its operand b, and only the result's diagonal is kept.
template <DType Type, int Blocks>
class WideDot {
 public:
  static constexpr OperandTraits x{plain_format, variant_bits(PlainVariant::k_major), Type},
      w = in_plain_rows<Type>;
  static constexpr int blocks = Blocks, vector_block_bytes = block_codes * 2;
  static constexpr int registers = gemv_registers;
  static constexpr float factor = decoding_deficit;

  struct Vector {
    uint4 values[2 * Blocks];

    PYTK_DEVICE void load(const uint8_t* from, const uint8_t*, bool inside) {
#pragma unroll
      for (int i = 0; i < 2 * Blocks; ++i)
        values[i] = inside ? __ldca(reinterpret_cast<const uint4*>(from) + i) : uint4{};
    }
  };

  PYTK_DEVICE void add(const CodeRun<Blocks> (&rows)[gemv_rows], const Vector& vector) {
#pragma unroll
    for (int row = 0; row < gemv_rows; row += 2) {
#pragma unroll
      for (int word = 0; word < 2 * Blocks; ++word) {
        // Paired as Decoded pairs the matrix's.
        const uint4& v = vector.values[word];
        const uint32_t b[] = {__byte_perm(v.x, v.z, 0x5410), __byte_perm(v.x, v.z, 0x7632),
                              __byte_perm(v.y, v.w, 0x5410), __byte_perm(v.y, v.w, 0x7632)};
        uint32_t top[4], bottom[4];
        decode(top, rows[row], word);
        decode(bottom, rows[row + 1], word);
        warp_multiply_add<Type>(sums_[row / 2], {top[0], bottom[0], top[1], bottom[1]}, b);
        warp_multiply_add<Type>(sums_[row / 2], {top[2], bottom[2], top[3], bottom[3]}, b + 2);
      }
    }
  }

  // This lane's part of a row's sum. Quad q's diagonal element is in its lane q / 2.
  PYTK_DEVICE float part(int row) const {
    const int lane = kittens::laneid(), quad = lane / 4;
    const float* pair = sums_[row / 2] + row % 2 * 2;
    return lane % 4 != quad / 2 ? 0 : quad % 2 ? pair[1] : pair[0];
  }

 private:
  PYTK_DEVICE static void decode(uint32_t (&pairs)[4], const CodeRun<Blocks>& run, int word) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs[i] = Decoded<Type>(run.words[word]).scaled(i, widen_scales<Type>(run.scales), word / 2);
  }

  float sums_[gemv_rows / 2][4] = {};
};

}  // namespace pytk::nvfp4
