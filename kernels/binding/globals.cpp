#include "globals.h"

#include <algorithm>
#include <limits>

namespace pytk {
namespace {

// Returns the rows that a stage receives. `sharers` blocks each load a share of the tile for all.
int describe_input(Input& input, const Matrices& matrices, int tile_rows, int sharers, bool read_once) {
  const int rows = sharers > 1 ? tile_rows : int(std::min<int64_t>(tile_rows, matrices.rows));
  input.map = encode_tensor_map(matrices, rows / sharers, slab_bytes / size_of(matrices.type));
  // What is read once should not push out the other operand, which is read again and again.
  input.policy = read_once ? L2Policy::evict_first : L2Policy::normal;
  input.batch_step = matrices.batches > 1;
  return rows;
}

// Its rows run along K, so every one of them counts, and those past the end must be loaded as zeros.
int describe_transposed(Input& input, const Matrices& matrices, int tile_n, int sharers, bool read_once) {
  input = {encode_tensor_map(matrices, 64 / sharers, 64),
           read_once ? L2Policy::evict_first : L2Policy::normal, matrices.batches > 1};
  return tile_n;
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
  const bool x_once = work.n <= traits.tile_n * cluster.n && layout.x.batches == work.batches;
  const bool w_once =
      work.m / layout.w.batches * work.batches <= traits.tile_m * cluster.m / (work.groups ? 2 : 1);
  const int x_rows = describe_input(globals.x, layout.x, traits.tile_m, cluster.n, x_once);
  const int w_rows = (traits.w_transposed ? describe_transposed : describe_input)(
      globals.w, layout.w, traits.tile_n, cluster.m, w_once);
  globals.stage_bytes = (x_rows + w_rows) * traits.tile_k * size_of(traits.x_type);
  describe_output(globals, work, traits);
  return globals;
}

}  // namespace pytk
