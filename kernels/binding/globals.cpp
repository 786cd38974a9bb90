#include "globals.h"

#include <algorithm>
#include <limits>

namespace pytk {
namespace {

// What is read once should not push the other operand, which is read again and again, out of L2.
Input describe_input(const Matrices& matrices, bool read_once) {
  return {read_once ? L2Policy::evict_first : L2Policy::normal, matrices.batches > 1};
}

// The rows that a stage receives. A pair of blocks always loads a whole tile, half each.
int loaded_rows(int tile_rows, int rows, int sharers) {
  return sharers > 1 ? tile_rows : std::min(tile_rows, rows);
}

void describe_output(GemmGlobals& globals, const Workload& work, const GemmTraits& traits) {
  Output& out = globals.out;
  const Matrices matrices{out.data, out.type, work.batches, work.m, work.n, out.batch_stride, out.row_stride};
  if (out.col_stride != 1 || !matrices.aligned()) return;
  // The copy engine stores whole 16-byte pieces, so it would write past a row that ends inside one.
  out.tma_cols = int64_t{work.n} * size_of(out.type) % 16 ? work.n : std::numeric_limits<int>::max();
  const int width = chunk_width(traits.swapped ? traits.tile_m : traits.tile_n, size_of(out.type));
  globals.out_map =
      traits.swapped ? encode_tensor_map(matrices, width, 16) : encode_tensor_map(matrices, 16, width);
}

}  // namespace

GemmGlobals build_globals(const GemmLayout& layout, const Config& config) {
  const Workload& work = config.work;
  const GemmTraits& traits = *config.kernel->info.gemm;
  const ClusterShape& cluster = config.cluster;
  GemmGlobals globals{.out = layout.out,
                      .x_scale = layout.x_scale,
                      .w_scale = layout.w_scale,
                      .bias = layout.bias,
                      .out_scale = layout.out_scale,
                      .x_groups = layout.x_groups,
                      .w_groups = layout.w_groups,
                      .schedule = config.schedule(),
                      .groups = layout.groups,
                      .m = work.m,
                      .n = work.n,
                      .k_groups = ceil_div(work.k, scale_group)};
  globals.x =
      describe_input(layout.x, work.n <= traits.tile_n * cluster.n && layout.x.batches == work.batches);
  const int64_t rows_per_w = int64_t{work.m} * work.batches / layout.w.batches;
  globals.w = describe_input(layout.w, rows_per_w <= traits.tile_m * cluster.m / (work.groups ? 2 : 1));

  const int slab_k = slab_bytes / size_of(traits.x_type),
            x_rows = loaded_rows(traits.tile_m, work.m, cluster.n);
  // A transposed w comes in square boxes whose rows run along K, so none can be left out.
  const int w_rows = traits.w_transposed ? traits.tile_n : loaded_rows(traits.tile_n, work.n, cluster.m);
  globals.x_map = encode_tensor_map(layout.x, x_rows / cluster.n, slab_k);
  globals.w_map = encode_tensor_map(layout.w, (traits.w_transposed ? slab_k : w_rows) / cluster.m, slab_k);
  globals.stage_bytes = (x_rows + w_rows) * traits.tile_k * size_of(traits.x_type);
  describe_output(globals, work, traits);
  return globals;
}

}  // namespace pytk
