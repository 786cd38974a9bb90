#include "binding/rowwise/both_ways.h"

#include <algorithm>

#include "binding/errors.h"
#include "binding/rowwise/quantize.h"
#include "binding/runtime/builtin.h"

namespace pytk {

void launch_both_ways(const Device& device, CUstream stream, const BothWaysCall& call) {
  const Dims& sizes = call.wide.sizes;
  const int64_t rows = sizes[1], groups = call.ends ? call.ends.numel() : 0;
  const int64_t down = call.ends ? rows / scale_group + groups + 1 : ceil_div<int64_t>(rows, scale_group),
                across = ceil_div<int64_t>(sizes[2], scale_group), blocks = sizes[0] * down * across;
  if (std::max({down * scale_group, sizes[2], blocks}) > max_extent)
    fail<ValueError>("a tensor of shape ", sizes.str(), " is too large");
  const BothWaysGlobals globals{
      .wide = strided_matrices(call.wide),
      .by_rows = call.by_rows,
      .by_columns = call.by_columns,
      .sharing = call.sharing,
      .rows = int(rows),
      .cols = int(sizes[2]),
      .groups = {reinterpret_cast<const int32_t*>(call.ends.data), int(groups), int(rows)},
      .squares_across = Divisor::of(int(across)),
      .squares_per_batch = Divisor::of(int(down * across))};
  const DeviceGuard guard(device);
  const auto run = [&](const std::string& kernel) {
    builtin_kernel(kernel + "_" + torch_name(call.wide.type))
        .launch(device, stream, {int(blocks), 1, true}, &globals);
  };
  if (call.finds_maxima) run("find_line_maxima");
  const Lines& wanted = call.by_rows.codes.data ? call.by_rows : call.by_columns;
  run(std::string("quantize_both_ways_") + torch_name(wanted.codes.type));
}

}  // namespace pytk
