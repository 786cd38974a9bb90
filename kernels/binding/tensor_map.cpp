#include "tensor_map.h"

#include <bit>

namespace pytk {

bool Matrices::aligned(int alignment) const {
  const auto addressable = [&](int64_t count, int64_t stride) {
    const int64_t bytes = stride * size_of(type);
    return count == 1 || (bytes % alignment == 0 && bytes < (int64_t{1} << 40));
  };
  return reinterpret_cast<uintptr_t>(data) % alignment == 0 && addressable(rows, row_stride) &&
         addressable(batches, batch_stride);
}

namespace {

CUtensorMap encode(const Matrices& matrices, int box_rows, int box_cols, bool swizzled) {
  const int bytes = size_of(matrices.type);
  // The stride of a single row or batch is never used, but it must still be legal.
  const cuuint64_t row_bytes =
      matrices.rows > 1 ? matrices.row_stride * bytes : ceil_div<int64_t>(matrices.cols * bytes, 16) * 16;
  const cuuint64_t sizes[] = {cuuint64_t(matrices.cols), cuuint64_t(matrices.rows),
                              cuuint64_t(matrices.batches)};
  const cuuint64_t strides[] = {row_bytes, matrices.batches > 1 ? matrices.batch_stride * bytes : row_bytes};
  const cuuint32_t box[] = {cuuint32_t(box_cols), cuuint32_t(box_rows), 1}, steps[] = {1, 1, 1};
  const CUtensorMapDataType type = bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  constexpr CUtensorMapSwizzle swizzles[] = {CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_SWIZZLE_32B,
                                             CU_TENSOR_MAP_SWIZZLE_64B, CU_TENSOR_MAP_SWIZZLE_128B};
  CUtensorMap map;
  check(driver().cuTensorMapEncodeTiled(
            &map, type, 3, matrices.data, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzles[swizzled ? std::countr_zero(unsigned(box_cols * bytes / 16)) : 0],
            CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing a tensor to the copy engine");
  return map;
}

}  // namespace

// A map is a pure function of these arguments, and weights and reused buffers repeat them. The table never
// grows.
CUtensorMap encode_tensor_map(const Matrices& matrices, int box_rows, int box_cols, bool swizzled) {
  struct Entry {
    CUtensorMap map;
    Matrices matrices;
    int box_rows, box_cols;
    bool swizzled;
  };
  constexpr int slot_bits = 10;
  static Entry table[1 << slot_bits];
  Entry& entry = table[reinterpret_cast<uintptr_t>(matrices.data) * 0x9e3779b97f4a7c15 >> (64 - slot_bits)];
  if (entry.matrices != matrices || entry.box_rows != box_rows || entry.box_cols != box_cols ||
      entry.swizzled != swizzled) {
    entry = {encode(matrices, box_rows, box_cols, swizzled), matrices, box_rows, box_cols, swizzled};
  }
  return entry.map;
}

}  // namespace pytk
