// Decodes an NVFP4 x to fp16, once for the whole GEMM: wgmma takes that operand only from shared memory, and
// decoding it there again for each tile left the tensor cores idle for a third of the time.
#pragma once

#include "../../sm90/sync.cuh"
#include "../../small_m/code_run.cuh"
#include "tile.cuh"

namespace pytk::nvfp4 {

// The values are exact, and `decoding_deficit` times too small. Four threads take 128 codes of a row, each
// four words of them: neighbours, or for `ByWords` one of each segment. Codes past K give zeros.
template <DType Type, bool ByWords>
__global__ __launch_bounds__(decode_threads) void decode_rows(const __grid_constant__ DecodeGlobals g) {
  for (int64_t at = int64_t{blockIdx.x} * decode_threads + threadIdx.x; at < g.shares;
       at += int64_t{gridDim.x} * decode_threads) {
    const int64_t line = at / g.row_shares;
    const uint32_t share = at - line * g.row_shares, batch = line / g.rows,
                   row = line - int64_t{batch} * g.rows;
    const auto* codes =
        reinterpret_cast<const uint32_t*>(batch_start(g.codes, batch) + row * g.codes.row_stride);
    const uint8_t* scales = row_start(g.scales, batch, row);
    // Only now, so that the divisions overlap the previous kernel.
    follow_previous_kernel();
    uint32_t words[4], scale_bits[4], pairs[4][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = ByWords ? share / 4 * 16 + 4 * i + share % 4 : 4 * share + i, block = word / 2;
      words[i] = block < g.k_blocks ? __ldcg(codes + word) : 0;
      scale_bits[i] = block < g.k_blocks ? __ldcg(scale_in(scales, g.scales, block)) : 0;
    }
#pragma unroll
    for (int i = 0; i < 16; ++i)
      pairs[i / 4][i % 4] =
          Decoded<Type>(words[i / 4]).scaled(i % 4, widen_scales<Type>(scale_bits[i / 4]), 0);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // Pair j of a word holds its values j and j + 4.
      const auto neighbours = [&](int first) {
        return __byte_perm(pairs[i][first % 4], pairs[i][first % 4 + 1], first < 4 ? 0x5410 : 0x7632);
      };
      static_cast<uint4*>(g.values)[4 * at + i] =
          ByWords ? uint4{pairs[0][i], pairs[1][i], pairs[2][i], pairs[3][i]}
                  : uint4{neighbours(0), neighbours(2), neighbours(4), neighbours(6)};
    }
  }
}

}  // namespace pytk::nvfp4
