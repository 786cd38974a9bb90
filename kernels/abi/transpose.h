#pragma once

#include "divisor.h"

namespace pytk {

// A block turns a square whose rows are this long.
inline constexpr int transpose_tile_bytes = 128;

// to[batch][col][row] = from[batch][row][col]. Strides are in bytes. Rows of `to` start on multiples of 16
// bytes and are padded to one.
struct TransposeGlobals {
  const char* from;
  char* to;
  int64_t from_batch_stride, from_row_stride, to_batch_stride, to_row_stride;
  int rows, cols;
  bool from_aligned;
  Divisor tiles_across, tiles_per_batch;
};

}  // namespace pytk
