// The argument of the quantise and dequantise kernels.
#pragma once

#include "common.h"

namespace pytk {

// A thread moves this many neighbouring elements at a time.
inline constexpr int piece_cols = 8;
// It keeps this many pieces in registers, which is also how many loads it has in flight.
inline constexpr int pieces_per_thread = 4;
// Kernels that do not follow rows or blocks take patches of this size.
inline constexpr int patch_rows = 16, patch_cols = 512;

struct StridedMatrices {
  void* data;
  int64_t batch_stride, row_stride, col_stride;  // in elements
  DType type;
  bool aligned;  // a whole piece can be moved by vector instructions
};

struct QuantizeGlobals {
  StridedMatrices wide, narrow;  // the floats, and their 8-bit form
  StridedMatrices scale;         // its rows and columns are shifted: 7 for 128 to a scale, 0 for one
  int scale_row_shift;
  int batches, rows, cols;
  uint32_t* block_maxima;  // one for each block of the grid, where the whole tensor has one scale
};

}  // namespace pytk
