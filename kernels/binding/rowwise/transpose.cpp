#include "binding/rowwise/transpose.h"

#include <algorithm>

#include "abi/transpose.h"
#include "binding/errors.h"
#include "binding/runtime/builtin.h"
#include "binding/runtime/tensor_map.h"

namespace pytk {

void launch_transpose(const Device& device, CUstream stream, const Tensor& from, const Tensor& to) {
  const int64_t bytes = size_of(from.type), side = transpose_tile_bytes / bytes;
  const int64_t batches = from.sizes[0], rows = from.sizes[2], cols = from.sizes[1];
  const int64_t across = ceil_div(cols, side), per_batch = across * ceil_div(rows, side);
  if (std::max({rows, cols, batches * per_batch}) > max_extent)
    fail<ValueError>("a tensor of shape ", from.sizes.str(), " is too large");
  const Matrices source{from.data, from.type, batches, rows, cols, from.strides[0], from.strides[2]};
  const TransposeGlobals globals{.from = from.data,
                                 .to = to.data,
                                 .from_batch_stride = source.batch_stride * bytes,
                                 .from_row_stride = source.row_stride * bytes,
                                 .to_batch_stride = to.strides[0] * bytes,
                                 .to_row_stride = to.strides[1] * bytes,
                                 .rows = int(rows),
                                 .cols = int(cols),
                                 .from_aligned = source.aligned(),
                                 .tiles_across = Divisor::of(int(across)),
                                 .tiles_per_batch = Divisor::of(int(per_batch))};
  const DeviceGuard guard(device);
  builtin_kernel(text("transpose_", 8 * bytes, "_bit"))
      .launch(device, stream, {int(batches * per_batch), 1, true}, &globals);
}

}  // namespace pytk
