// The argument of the quantise and dequantise kernels.
#pragma once

#include "common.h"
#include "divisor.h"

namespace pytk {

// A thread moves this many neighbouring elements at a time.
inline constexpr int packet_cols = 8;
// It keeps this many packets in registers, which is also how many loads it has in flight.
inline constexpr int packets_per_thread = 4;
// The most threads that share a row, times their element size: more would run out of registers.
inline constexpr int largest_team_bytes = 2048;
// Kernels that do not follow rows or blocks take regions of this size.
inline constexpr int region_rows = 16, region_cols = 512;

struct StridedMatrices {
  void* data;
  int64_t batch_stride, row_stride, col_stride;  // in elements
  DType type;
  bool aligned;  // rows are made of whole packets, which vector instructions can move
};

struct QuantizeGlobals {
  StridedMatrices wide, narrow;  // the floats, and their 8-bit form
  StridedMatrices scale;         // its rows and columns are shifted: 7 for 128 to a scale, 0 for one
  int scale_row_shift;
  int batches, rows, cols;
  Divisor regions_across, regions_per_batch;
  uint32_t* block_maxima;  // one for each block of the grid, where the whole tensor has one scale
  // A format's second level of scales: where quantising leaves it, and what dequantising applies.
  float* global_scale;
  Factors row_scale;
};

}  // namespace pytk
