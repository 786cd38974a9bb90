#include "globals.h"

#include <algorithm>
#include <limits>

#include "../abi/fusion.h"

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
  const int halves = traits.fused.gated ? 2 : 1, n = work.n / halves;
  const Matrices matrices{out.data, out.type, work.batches, work.m, n, out.batch_stride, out.row_stride};
  if (out.col_stride != 1 || !matrices.aligned()) return;
  // The copy engine stores whole 16-byte pieces, so it would write past a row that ends inside one.
  out.tma_cols = int64_t{n} * size_of(out.type) % 16 ? n : std::numeric_limits<int>::max();
  const int width = chunk_width(traits.swapped ? traits.tile_m : traits.tile_n / halves, size_of(out.type));
  globals.out_map =
      traits.swapped ? encode_tensor_map(matrices, width, 16) : encode_tensor_map(matrices, 16, width);
}

// Everything but the inputs' maps.
GemmGlobals describe_call(const GemmLayout& layout, const Config& config) {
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
  describe_output(globals, work, traits);
  return globals;
}

void describe_dense_x(GemmGlobals& globals, const Matrices& x, const Config& config) {
  const GemmTraits& traits = *config.kernel->info.gemm;
  const int bytes = size_of(traits.x_type),
            rows = loaded_rows(traits.tile_m, config.work.m, config.cluster.n);
  globals.x_map = encode_tensor_map(x, rows / config.cluster.n, slab_bytes / bytes);
  globals.stage_bytes += rows * traits.tile_k * bytes;
}

// It takes a run of gate rows and the matching run of up rows in turn.
CUtensorMap gated_map(const Matrices& w, int box_rows) {
  const int bytes = size_of(w.type);
  const int64_t row_bytes = w.row_stride * bytes;
  return encode_axes(w.data, w.type,
                     {{w.cols, bytes, slab_bytes / bytes},
                      {gate_run, row_bytes, gate_run},
                      {2, w.rows / 2 * row_bytes, 2},
                      {w.rows / (2 * gate_run), gate_run * row_bytes, box_rows / (2 * gate_run)},
                      {w.batches, w.batch_stride * bytes, 1}},
                     slab_bytes);
}

// Boxes have at most 256 columns, so wider ones are counted in words.
CUtensorMap unswizzled_map(const Matrices& bytes, int box_rows, int box_bytes) {
  const Matrices words{bytes.data,     DType::int32,           bytes.batches,       bytes.rows,
                       bytes.cols / 4, bytes.batch_stride / 4, bytes.row_stride / 4};
  return encode_tensor_map(words, box_rows, box_bytes / 4, false);
}

struct Nvfp4Maps {
  CUtensorMap codes, scales;
  TiledScales blocks;
  int stage_bytes;
};

// The boxes that Nvfp4Tile::load asks for.
Nvfp4Maps describe_nvfp4(const Matrices& codes, const BlockScales& scales, int rows, int tile_k) {
  const int slabs = tile_k / nvfp4_slab;
  Nvfp4Maps maps{.blocks = {scales.layout, scales.matrices.batches > 1}, .stage_bytes = rows * tile_k / 2};
  if (scales.layout == Nvfp4Layout::prepacked) {
    maps.codes = unswizzled_map(codes, rows / piece_rows, piece_code_bytes);
    maps.scales = unswizzled_map(scales.matrices, rows / piece_rows, slabs * piece_scale_bytes);
    maps.stage_bytes += rows * tile_k / nvfp4_block;
    return maps;
  }
  const bool blocked = scales.layout == Nvfp4Layout::blocked;
  maps.codes = encode_tensor_map(codes, rows, tile_k / 2);
  maps.scales = blocked ? unswizzled_map(scales.matrices, slabs, atom_bytes)
                        : encode_tensor_map(scales.matrices, rows, linear_scale_box);
  maps.stage_bytes += blocked ? slabs * atom_bytes : rows * linear_scale_box;
  return maps;
}

}  // namespace

GemmGlobals build_globals(const GemmLayout& layout, const Config& config) {
  const GemmTraits& traits = *config.kernel->info.gemm;
  GemmGlobals globals = describe_call(layout, config);
  describe_dense_x(globals, layout.x, config);
  const int bytes = size_of(traits.w_type), slab_k = slab_bytes / bytes, sharers = config.cluster.m;
  // A transposed w comes in square boxes whose rows run along K, so none can be left out.
  const int w_rows = traits.w_transposed ? traits.tile_n : loaded_rows(traits.tile_n, config.work.n, sharers);
  const int box_rows = (traits.w_transposed ? slab_k : w_rows) / sharers;
  globals.w_map =
      traits.fused.gated ? gated_map(layout.w, box_rows) : encode_tensor_map(layout.w, box_rows, slab_k);
  globals.stage_bytes += w_rows * traits.tile_k * bytes;
  return globals;
}

Nvfp4GemmGlobals build_nvfp4_globals(const GemmLayout& layout, const Config& config) {
  const GemmTraits& traits = *config.kernel->info.gemm;
  Nvfp4GemmGlobals globals{describe_call(layout, config)};
  globals.k_blocks = config.work.k / nvfp4_block;
  const Nvfp4Maps w = describe_nvfp4(layout.w, layout.w_blocks, traits.tile_n, traits.tile_k);
  globals.w_map = w.codes, globals.w_scale_map = w.scales, globals.w_blocks = w.blocks,
  globals.stage_bytes = w.stage_bytes;
  if (traits.nvfp4 == Nvfp4Operands::w) {
    describe_dense_x(globals, layout.x, config);
  } else {
    const Nvfp4Maps x = describe_nvfp4(layout.x, layout.x_blocks, share_rows, share_slabs * nvfp4_slab);
    globals.x_map = x.codes, globals.x_scale_map = x.scales, globals.x_blocks = x.blocks,
    globals.share_bytes = x.stage_bytes;
  }
  return globals;
}

}  // namespace pytk
