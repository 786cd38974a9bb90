#include "globals.h"

#include <algorithm>
#include <limits>

#include "../abi/fusion.h"

namespace pytk {
namespace {

// What is read once should not push the other operand, which is read again and again, out of L2.
Input describe_input(const Matrices& matrices, bool read_once) {
  return {.policy = read_once ? L2Policy::evict_first : L2Policy::normal,
          .batch_step = matrices.batches > 1,
          .last_tile_row = std::numeric_limits<int>::max()};
}

// An output that L2 cannot keep for the next kernel should not push the inputs out either.
L2Policy output_policy(const Workload& work) {
  constexpr double kept_in_l2 = 32e6;
  return work.out_total_bytes() > kept_in_l2 ? L2Policy::evict_first : L2Policy::normal;
}

bool is_one(const Factors& scale) { return !scale.data && scale.value == 1; }

Adjustment adjustment_of(const GemmLayout& layout, bool swapped) {
  if (layout.bias.data && !swapped) return Adjustment::with_column_bias;
  if ((swapped ? layout.x_scale : layout.w_scale).row_stride) return Adjustment::by_columns;
  const bool all_ones = is_one(layout.x_scale) && is_one(layout.w_scale) && is_one(layout.out_scale);
  return all_ones && !layout.bias.data ? Adjustment::none : Adjustment::by_rows;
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
                      .out_policy = output_policy(work),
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
  for (int across = 0; across < cluster.n; ++across) globals.x.sharers |= 1 << across * cluster.m;
  globals.w.sharers = (1 << cluster.m) - 1;
  globals.adjustment = adjustment_of(layout, traits.swapped);
  globals.scales_output = !is_one(layout.out_scale);
  describe_output(globals, work, traits);
  return globals;
}

// Sets the boxes and maps of a K-major operand, and adds its bytes to a stage's. `encode` takes a box's rows,
// which are a multiple of `step`.
template <class Encode>
void describe_dense(GemmGlobals& globals, Input& input, InputMaps& maps, int rows, int tile_rows, int sharers,
                    int step, bool starts_anywhere, const GemmTraits& traits, Encode encode) {
  const auto box = [&](int used) { return ceil_div(used, sharers * step) * step; };
  const int row_bytes = sharers * traits.tile_k * size_of(traits.x_type);
  input.box_rows = input.edge_box_rows = box(std::min(rows, tile_rows));
  maps.whole = encode(input.box_rows);
  globals.stage_bytes += input.box_rows * row_bytes;
  if (starts_anywhere) return;
  input.last_tile_row = (rows - 1) / tile_rows * tile_rows;
  input.edge_box_rows = box(rows - input.last_tile_row);
  input.edge_bytes_saved = (input.box_rows - input.edge_box_rows) * row_bytes;
  if (input.edge_bytes_saved) maps.edge = encode(input.edge_box_rows);
}

void describe_dense_x(GemmGlobals& globals, const Matrices& x, const Config& config) {
  const GemmTraits& traits = *config.kernel->info.gemm;
  describe_dense(globals, globals.x, globals.x_maps, config.work.m, traits.tile_m, config.cluster.n, 1,
                 config.work.groups, traits,
                 [&](int rows) { return encode_tensor_map(x, rows, slab_bytes / size_of(x.type)); });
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
  if (traits.copies_scales)
    globals.x_groups_map =
        encode_tensor_map(*layout.x_groups_by_slab(), 1, traits.tile_m + scale_box_slack, false);
  const int bytes = size_of(traits.w_type), slab_k = slab_bytes / bytes, sharers = config.cluster.m;
  if (traits.w_transposed) {
    // It comes in square boxes whose rows run along K, so none can be left out.
    globals.w.box_rows = ceil_div(slab_k, sharers);
    globals.w_maps.whole = encode_tensor_map(layout.w, globals.w.box_rows, slab_k);
    globals.stage_bytes += traits.tile_n * traits.tile_k * bytes / slab_k * globals.w.box_rows * sharers;
  } else {
    describe_dense(globals, globals.w, globals.w_maps, config.work.n, traits.tile_n, sharers,
                   traits.fused.gated ? 2 * gate_run : 1, false, traits, [&](int rows) {
                     return traits.fused.gated ? gated_map(layout.w, rows)
                                               : encode_tensor_map(layout.w, rows, slab_k);
                   });
  }
  return globals;
}

Nvfp4GemmGlobals build_nvfp4_globals(const GemmLayout& layout, const Config& config) {
  const GemmTraits& traits = *config.kernel->info.gemm;
  Nvfp4GemmGlobals globals{describe_call(layout, config)};
  globals.k_blocks = config.work.k / nvfp4_block;
  const Nvfp4Maps w = describe_nvfp4(layout.w, layout.w_blocks, traits.tile_n, traits.tile_k);
  globals.w_maps.whole = w.codes, globals.w_scale_map = w.scales, globals.w_blocks = w.blocks,
  globals.stage_bytes = w.stage_bytes;
  if (traits.nvfp4 == Nvfp4Operands::w) {
    describe_dense_x(globals, layout.x, config);
  } else {
    const Nvfp4Maps x = describe_nvfp4(layout.x, layout.x_blocks, share_rows, share_slabs * nvfp4_slab);
    globals.x_maps.whole = x.codes, globals.x_scale_map = x.scales, globals.x_blocks = x.blocks,
    globals.share_bytes = x.stage_bytes;
  }
  return globals;
}

}  // namespace pytk
