// Dot products with a 16-bit vector. mma.sync serves as an fp32 dot product: each quad's stretch is one row
// of its operand a and one column of its operand b, and only the result's diagonal is kept.
#pragma once

#include "../hopper/warp_mma.cuh"
#include "run.cuh"

namespace pytk {

template <DType Type, int Blocks>
class WideDot {
 public:
  static constexpr int blocks = Blocks, vector_block_bytes = nvfp4_block * 2;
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

}  // namespace pytk
