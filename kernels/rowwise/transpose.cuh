// Makes an 8-bit or 16-bit operand K-major. Threads turn words in registers, and shared memory regroups them
// so that loads and stores both move whole lines.
#pragma once

#include "../abi/transpose.h"
#include "../sm90/convert.cuh"
#include "../sm90/sync.cuh"

namespace pytk {

// Sixteen bytes of a row, with zeros past the edges.
template <int Bytes>
PYTK_DEVICE uint4 load_clipped(const TransposeGlobals& g, const char* matrix, int row, int col) {
  if (row >= g.rows) return {};
  const auto* from = reinterpret_cast<const bits_of_size<Bytes>*>(matrix + row * g.from_row_stride) + col;
  if (g.from_aligned && col + 16 / Bytes <= g.cols) return __ldcs(reinterpret_cast<const uint4*>(from));
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < 16 / Bytes; ++i) {
    if (col + i < g.cols) words[i * Bytes / 4] |= uint32_t{from[i]} << i * Bytes % 4 * 8;
  }
  return {words[0], words[1], words[2], words[3]};
}

// Element `which` of each row's word, in one word.
template <int Rows>
PYTK_DEVICE uint32_t column_of(const uint32_t (&rows)[Rows], int which) {
  if constexpr (Rows == 2) {
    return __byte_perm(rows[0], rows[1], which ? 0x7632 : 0x5410);
  } else {
    const uint32_t halves = which / 2 ? 0x7362 : 0x5140;
    return __byte_perm(__byte_perm(rows[0], rows[1], halves), __byte_perm(rows[2], rows[3], halves),
                       which % 2 ? 0x7632 : 0x5410);
  }
}

template <int Bytes>
__global__ __launch_bounds__(256) void transpose(const __grid_constant__ TransposeGlobals g) {
  constexpr int side = transpose_tile_bytes / Bytes, in_word = 4 / Bytes, in_vector = 16 / Bytes;
  __shared__ alignas(16) uint32_t turned[side][32];
  int across = blockIdx.x;
  const int batch = g.tiles_per_batch.split(across), first_row = g.tiles_across.split(across) * side;
  const int first_col = across * side, line = threadIdx.x / 8, vector = threadIdx.x % 8;
  follow_previous_kernel();

  uint32_t words[4][in_word];
#pragma unroll
  for (int i = 0; i < in_word; ++i) {
    const uint4 loaded = load_clipped<Bytes>(g, g.from + batch * g.from_batch_stride,
                                             first_row + line * in_word + i, first_col + vector * in_vector);
    words[0][i] = loaded.x, words[1][i] = loaded.y, words[2][i] = loaded.z, words[3][i] = loaded.w;
  }
#pragma unroll
  for (int i = 0; i < in_vector; ++i)
    turned[vector * in_vector + i][line ^ 4 * vector] = column_of(words[i / in_word], i % in_word);
  __syncthreads();

  const int row = first_row + vector * in_vector;
#pragma unroll
  for (int col = line; col < side; col += 32) {
    if (row >= g.rows || first_col + col >= g.cols) return;
    char* to = g.to + batch * g.to_batch_stride + (first_col + col) * g.to_row_stride + int64_t{row} * Bytes;
    *reinterpret_cast<uint4*>(to) = reinterpret_cast<const uint4*>(turned[col])[vector ^ col / in_vector];
  }
}

}  // namespace pytk
