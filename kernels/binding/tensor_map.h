#pragma once

#include <initializer_list>

#include "../abi/common.h"
#include "driver.h"

namespace pytk {

// A batch of matrices whose rows are contiguous. Strides are in elements.
struct Matrices {
  void* data;
  DType type;
  int64_t batches, rows, cols;
  int64_t batch_stride, row_stride;

  // Whether every row starts on a multiple of this many bytes. The copy engine needs 16.
  bool aligned(int alignment = 16) const;
  bool operator==(const Matrices&) const = default;
};

struct MapAxis {
  int64_t size, stride_bytes;
  int box;
};

// Axes run from the innermost. A swizzle of 0 or 16 bytes is none.
CUtensorMap encode_axes(void* data, DType type, std::initializer_list<MapAxis> axes, int swizzle_bytes);

// A map with the exact sizes and strides, so that boxes over an edge load zeros and store nothing.
// A swizzled box is swizzled over its own width, which is 16, 32, 64 or 128 bytes.
CUtensorMap encode_tensor_map(const Matrices& matrices, int box_rows, int box_cols, bool swizzled = true);

}  // namespace pytk
