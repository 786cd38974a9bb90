#include "binding/runtime/tensor_map.h"

#include <algorithm>
#include <bit>

namespace pytk {

bool Matrices::aligned(int alignment) const {
  const uint64_t steps =
      ((rows == 1 ? 0 : row_stride) | (batches == 1 ? 0 : batch_stride)) * uint64_t(size_of(type));
  return ((reinterpret_cast<uintptr_t>(data) | steps) & (alignment - 1)) == 0 && steps < uint64_t{1} << 40;
}

CUtensorMap encode_axes(void* data, DType type, std::initializer_list<MapAxis> axes, int swizzle_bytes) {
  cuuint64_t sizes[5], strides[5];
  cuuint32_t box[5], steps[] = {1, 1, 1, 1, 1}, count = 0;
  for (const MapAxis& axis : axes) {
    // The stride of a single row or batch is never used, but it must still be legal.
    strides[count] = axis.size > 1 ? axis.stride_bytes : 16;
    sizes[count] = axis.size, box[count++] = axis.box;
  }
  // Reducing stores need the true type.
  const CUtensorMapDataType map_type = type == DType::fp16    ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16
                                       : type == DType::bf16  ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16
                                       : type == DType::fp32  ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32
                                       : type == DType::int32 ? CU_TENSOR_MAP_DATA_TYPE_INT32
                                                              : CU_TENSOR_MAP_DATA_TYPE_UINT8;
  constexpr CUtensorMapSwizzle swizzles[] = {CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_SWIZZLE_32B,
                                             CU_TENSOR_MAP_SWIZZLE_64B, CU_TENSOR_MAP_SWIZZLE_128B};
  CUtensorMap map;
  check(driver().cuTensorMapEncodeTiled(
            &map, map_type, count, data, sizes, strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzles[std::countr_zero(unsigned(std::max(swizzle_bytes / 16, 1)))],
            CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing a tensor to TMA");
  return map;
}

namespace {

CUtensorMap encode(const Matrices& matrices, int box_rows, int box_cols, bool swizzled) {
  const int bytes = size_of(matrices.type);
  return encode_axes(matrices.data, matrices.type,
                     {{matrices.cols, bytes, box_cols},
                      {matrices.rows, matrices.row_stride * bytes, box_rows},
                      {matrices.batches, matrices.batch_stride * bytes, 1}},
                     swizzled ? box_cols * bytes : 0);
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
  Entry& entry =
      table[(reinterpret_cast<uintptr_t>(matrices.data) + box_rows) * 0x9e3779b97f4a7c15 >> (64 - slot_bits)];
  if (entry.matrices != matrices || entry.box_rows != box_rows || entry.box_cols != box_cols ||
      entry.swizzled != swizzled) {
    entry = {encode(matrices, box_rows, box_cols, swizzled), matrices, box_rows, box_cols, swizzled};
  }
  return entry.map;
}

}  // namespace pytk
