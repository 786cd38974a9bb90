// The argument of the kernels that quantise a matrix by rows and, transposed, by columns.
#pragma once

#include "divisor.h"
#include "k_groups.h"
#include "quantize.h"

namespace pytk {

// A block takes a square of 128. Its 256 lines are its rows and then its columns, one for each thread.
inline constexpr int both_ways_threads = 2 * scale_group;

// The values that share a scale.
enum class Sharing : int32_t { tensor, line, group, block };

// One orientation. A matrix is a batch, or a group of rows.
struct Lines {
  StridedMatrices codes;   // [batches, lines, values], padded to whole packets; null if they are not wanted
  StridedMatrices scales;  // [matrices, lines, squares along a line], or only one along a line
  StridedMatrices maxima;  // [matrices, lines, 1], where a scale covers more than a square
};

struct BothWaysGlobals {
  StridedMatrices wide;
  Lines by_rows, by_columns;
  Sharing sharing;
  int rows, cols;
  KGroups groups;
  Divisor squares_across, squares_per_batch;
};

}  // namespace pytk
