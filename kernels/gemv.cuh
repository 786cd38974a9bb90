// A batch of NVFP4 matrices times one vector each, straight from global memory to registers.
//
// A block takes eight rows and its warps share K. A lane holds the same stretch of K for every row, so it
// decodes its part of the vector once. mma.sync serves as an fp32 dot product: each quad's stretch is one row
// of its operand a and one column of its operand b, and only the result's diagonal is kept.
#pragma once

#include "hopper/e2m1.cuh"
#include "hopper/factors.cuh"
#include "hopper/sync.cuh"

namespace pytk {

// The codes and scales of `Blocks` neighbouring blocks. Two need 16-byte rows and an even number of blocks.
template <int Blocks>
struct CodeRun {
  uint32_t words[2 * Blocks], scales;

  // Matrices are read once, so they should not displace the vector from L1.
  PYTK_DEVICE void load(const uint8_t* codes, const uint8_t* scale) {
    if constexpr (Blocks == 2) {
      asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                   : "l"(codes));
      asm volatile("ld.global.u16 %0, [%1];" : "=r"(scales) : "l"(scale));
    } else {
      asm volatile("ld.global.L1::no_allocate.v2.u32 {%0, %1}, [%2];"
                   : "=r"(words[0]), "=r"(words[1])
                   : "l"(codes));
      asm volatile("ld.global.u8 %0, [%1];" : "=r"(scales) : "l"(scale));
    }
  }

  template <DType Type>
  PYTK_DEVICE void decode(uint32_t (&pairs)[2 * Blocks][4]) const {
    const uint32_t widened = widen_scales<Type>(scales);
#pragma unroll
    for (int word = 0; word < 2 * Blocks; ++word) {
      const Decoded<Type> decoded(words[word]);
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[word][i] = decoded.scaled(i, widened, word / 2);
    }
  }
};

PYTK_DEVICE const uint8_t* row_start(const ByteMatrices& matrices, int batch, int row) {
  const int64_t offset =
      matrices.blocked ? row / atom_rows * matrices.row_stride + row % 32 * 16 + row % atom_rows / 32 * 4
                       : row * matrices.row_stride;
  return matrices.data + batch * matrices.batch_stride + offset;
}

PYTK_DEVICE int64_t scale_offset(const ByteMatrices& scales, uint32_t block) {
  return scales.blocked ? int64_t{block / 4} * atom_bytes + block % 4 : block;
}

template <DType Type>
PYTK_DEVICE void multiply_add(float (&sums)[4], const uint32_t* top, const uint32_t* bottom,
                              const uint32_t* b) {
#define PYTK_MMA(type)                                             \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "                  \
      "{%8, %9}, {%0, %1, %2, %3};"                                \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(top[0]), "r"(bottom[0]), "r"(top[1]), "r"(bottom[1]), "r"(b[0]), "r"(b[1]))
  if constexpr (Type == DType::fp16) {
    PYTK_MMA("f16");
  } else {
    PYTK_MMA("bf16");
  }
#undef PYTK_MMA
}

// The vector's values for a run, paired as Decoded pairs the matrix's.
template <DType Type, bool Coded, int Blocks>
struct VectorRun {
  CodeRun<Blocks> coded;
  uint4 wide[2 * Blocks];

  PYTK_DEVICE void load(const GemvGlobals& g, int batch, uint32_t block) {
    const uint8_t* vector = g.b.data + batch * g.b.batch_stride;
    if constexpr (Coded) {
      coded.load(vector + int64_t{block} * 8,
                 row_start(g.b_scale, batch, 0) + scale_offset(g.b_scale, block));
    } else {
#pragma unroll
      for (int i = 0; i < 2 * Blocks; ++i)
        wide[i] = __ldca(reinterpret_cast<const uint4*>(vector) + int64_t{block} * 2 + i);
    }
  }

  PYTK_DEVICE void decode(uint32_t (&pairs)[2 * Blocks][4]) const {
    if constexpr (Coded) {
      coded.template decode<Type>(pairs);
    } else {
#pragma unroll
      for (int i = 0; i < 2 * Blocks; ++i) {
        pairs[i][0] = __byte_perm(wide[i].x, wide[i].z, 0x5410),
        pairs[i][1] = __byte_perm(wide[i].x, wide[i].z, 0x7632);
        pairs[i][2] = __byte_perm(wide[i].y, wide[i].w, 0x5410),
        pairs[i][3] = __byte_perm(wide[i].y, wide[i].w, 0x7632);
      }
    }
  }
};

// A warp's sums of its rows, over its share of K. Rows past the edge repeat the last one.
template <DType Type, bool Coded, int Blocks>
PYTK_DEVICE void sum_rows(const GemvGlobals& g, int batch, int first_row, float (&sums)[gemv_rows / 2][4]) {
  const uint8_t *codes = row_start(g.a, batch, first_row), *scales = row_start(g.a_scale, batch, first_row);
  const int64_t scale_stride = g.a_scale.blocked ? 16 : g.a_scale.row_stride;
  const int last = g.rows - 1 - first_row;
  follow_previous_kernel();
  for (uint32_t start = uniform_warp_id() * 32 * Blocks; start < g.k_blocks; start += blockDim.x * Blocks) {
    // A lane past the end repeats the last run, against a vector of zeros.
    const uint32_t wanted = start + kittens::laneid() * Blocks, block = min(wanted, g.k_blocks - Blocks);
    VectorRun<Type, Coded, Blocks> vector = {};
    if (wanted == block) vector.load(g, batch, block);
    const uint8_t *code = codes + int64_t{block} * 8, *scale = scales + scale_offset(g.a_scale, block);
    CodeRun<Blocks> rows[gemv_rows];
#pragma unroll
    for (int row = 0; row < gemv_rows; ++row)
      rows[row].load(code + min(row, last) * g.a.row_stride, scale + min(row, last) * scale_stride);
    uint32_t b[2 * Blocks][4];
    vector.decode(b);
#pragma unroll
    for (int row = 0; row < gemv_rows; row += 2) {
      uint32_t top[2 * Blocks][4], bottom[2 * Blocks][4];
      rows[row].template decode<Type>(top);
      rows[row + 1].template decode<Type>(bottom);
#pragma unroll
      for (int i = 0; i < 4 * Blocks; ++i)
        multiply_add<Type>(sums[row / 2], &top[i / 2][i % 2 * 2], &bottom[i / 2][i % 2 * 2],
                           &b[i / 2][i % 2 * 2]);
    }
  }
}

template <DType Type, bool Coded, int Blocks>
__global__ __launch_bounds__(32 * gemv_warps,
                             gemv_blocks_per_sm(Coded)) void gemv(const __grid_constant__ GemvGlobals g) {
  int tile = blockIdx.x;
  const int batch = g.blocks_per_batch.split(tile), first_row = tile * gemv_rows;
  float sums[gemv_rows / 2][4] = {};
  sum_rows<Type, Coded, Blocks>(g, batch, first_row, sums);

  // Quad q's diagonal element is in its lane q / 2.
  __shared__ float parts[gemv_warps][gemv_rows][8];
  const int lane = kittens::laneid(), quad = lane / 4;
  if (lane % 4 == quad / 2) {
#pragma unroll
    for (int row = 0; row < gemv_rows; ++row)
      parts[kittens::warpid()][row][quad] =
          quad % 2 ? sums[row / 2][row % 2 * 2 + 1] : sums[row / 2][row % 2 * 2];
  }
  __syncthreads();
  if (kittens::warpid() > 0) return;

  const int row = first_row + quad;
  const float scale = read_factor(g.global_scale, batch, row, g.rows) *
                      (Coded ? decoding_deficit * decoding_deficit : decoding_deficit);
  float total = 0;
  for (int warp = 0; warp < blockDim.x / 32; ++warp)
    total += parts[warp][quad][lane % 4 * 2] + parts[warp][quad][lane % 4 * 2 + 1];
  total += __shfl_xor_sync(~0u, total, 1);
  total += __shfl_xor_sync(~0u, total, 2);
  if (lane % 4 || row >= g.rows) return;
  with_output_type(g.out.type, [&](auto type) {
    auto* to = static_cast<bits_of_size<size_of(type.value)>*>(g.out.data) + batch * g.out.batch_stride +
               row * g.out.col_stride;
    if constexpr (type.value == DType::fp32) {
      *to = __float_as_uint(total * scale);
    } else {
      *to = pack_pair<type.value>(total * scale, 0);
    }
  });
}

}  // namespace pytk
