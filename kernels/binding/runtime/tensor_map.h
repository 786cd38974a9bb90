#pragma once

#include <initializer_list>

#include "abi/small_m.h"
#include "binding/runtime/driver.h"

namespace pytk {

// TMA needs rows that start on multiples of this many bytes.
inline constexpr int tma_alignment = 16;

// A batch of matrices whose rows are contiguous. Strides are in elements.
struct Matrices {
  void* data;
  DType type;
  int64_t batches, rows, cols;
  int64_t batch_stride, row_stride;

  // Whether every row starts on a multiple of this many bytes, a power of two.
  bool aligned(int alignment = tma_alignment) const;
  bool operator==(const Matrices&) const = default;

  ByteMatrices in_bytes() const {
    return {static_cast<const uint8_t*>(data), batch_stride * size_of(type), row_stride * size_of(type)};
  }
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
