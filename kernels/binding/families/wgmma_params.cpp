#include "binding/families/wgmma_params.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "binding/errors.h"
#include "binding/families/stream_k.h"

namespace pytk {
namespace {

constexpr int no_limit = std::numeric_limits<int>::max();

struct Filler {
  Name kind;
  void (*fill)(const Launch&, void* params, void* maps);
};

std::vector<Filler>& fillers() {
  static std::vector<Filler> all;
  return all;
}

// What is read once should not push the other operand, which is read again and again, out of L2. Asking L2 to
// keep x, or always to drop w first, measured no faster and up to 3% slower.
L2Policy input_policy(bool is_read_once) { return is_read_once ? L2Policy::evict_first : L2Policy::normal; }

L2Policy x_policy(const Launch& launch) {
  return input_policy(launch.work.n <= launch.traits.tile_n * launch.config.cluster.n &&
                      launch.layout.x.data.batches == launch.work.batches);
}

GemmShape shape_params(const Launch& launch) {
  return {launch.work.m, launch.work.n, Cluster::of(launch.config.cluster)};
}

DenseParams dense_params(const Launch& launch) { return {launch.config.order}; }

GroupedParams grouped_params(const Launch& launch) { return {launch.config.order, launch.layout.groups}; }

KGroupedParams k_grouped_params(const Launch& launch) {
  return {launch.config.order, launch.layout.k_groups};
}

template <auto Make, class Params = WithStreamK<decltype(Make(std::declval<Launch>()))>>
Params stream_k_params(const Launch& launch, typename Params::Maps& maps) {
  const Config& config = launch.config;
  if (char* workspace = launch.layout.workspace; config.partials_bytes || config.lockstep_waves) {
    maps = {config.stream_k, workspace, next_stream_k_token(),
            reinterpret_cast<uint32_t*>(workspace + config.partials_bytes), config.lockstep_waves};
  }
  return {Make(launch), config.stream_k.round};
}

// How the blocks that share a K-major operand divide its tiles into boxes.
struct Boxes {
  int rows, tile_rows, sharers;
  int step;              // a box's rows are a multiple of this
  bool starts_anywhere;  // its tiles start at groups' first rows, so none is known to be the last
};

// `encode` gives the map for a box of so many rows.
template <class Encode>
void set_boxes(TmaOperand& operand, TmaOperand::Maps& maps, Boxes boxes, const GemmTraits& traits,
               Encode encode) {
  const auto box = [&](int used) { return ceil_div(used, boxes.sharers * boxes.step) * boxes.step; };
  const int row_bytes = boxes.sharers * traits.tile_k * size_of(traits.x.type);
  operand.box_rows = box(std::min(boxes.rows, boxes.tile_rows));
  operand.stage_bytes = operand.box_rows * row_bytes;
  maps.whole = encode(operand.box_rows);
  if (boxes.starts_anywhere) return;
  operand.last_tile_row = (boxes.rows - 1) / boxes.tile_rows * boxes.tile_rows;
  if (const int edge = box(boxes.rows - operand.last_tile_row); edge < operand.box_rows) {
    operand.edge_box_rows = edge, operand.edge_stage_bytes = edge * row_bytes;
    maps.edge = encode(edge);
  }
}

TmaXParams tma_x_params(const Launch& launch, TmaOperand::Maps& maps) {
  const Matrices& x = launch.layout.x.data;
  const ClusterShape& cluster = launch.config.cluster;
  TmaOperand operand{.policy = x_policy(launch), .batch_step = x.batches > 1, .last_tile_row = no_limit};
  for (int across = 0; across < cluster.n; ++across) operand.sharers |= 1 << across * cluster.m;
  set_boxes(operand, maps, {launch.work.m, launch.traits.tile_m, cluster.n, 1, launch.work.groups > 0},
            launch.traits,
            [&](int rows) { return encode_tensor_map(x, rows, slab_bytes / size_of(x.type)); });
  return {operand};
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

TmaWParams tma_w_params(const Launch& launch, TmaOperand::Maps& maps) {
  const Matrices& w = launch.layout.w.data;
  const GemmTraits& traits = launch.traits;
  const int bytes = size_of(w.type), slab_k = slab_bytes / bytes, sharers = launch.config.cluster.m;
  TmaOperand operand{.policy = w_policy(launch),
                     .batch_step = w.batches > 1,
                     .last_tile_row = no_limit,
                     .sharers = (1u << sharers) - 1};
  if (PlainVariant(launch.layout.w.variant) == PlainVariant::transposed) {
    // It comes in square boxes whose rows run along K, so none can be left out.
    operand.box_rows = ceil_div(slab_k, sharers);
    operand.stage_bytes = traits.tile_n * traits.tile_k * bytes / slab_k * operand.box_rows * sharers;
    maps.whole = encode_tensor_map(w, operand.box_rows, slab_k);
  } else {
    const bool gated = launch.work.features & Feature::gate;
    set_boxes(operand, maps, {launch.work.n, traits.tile_n, sharers, gated ? 2 * gate_run : 1, false}, traits,
              [&](int rows) { return gated ? gated_map(w, rows) : encode_tensor_map(w, rows, slab_k); });
  }
  return {operand};
}

KScalesParams k_scales_params(const Launch& launch) {
  return {launch.layout.x.k_scales, launch.layout.w.k_scales, ceil_div(launch.work.k, scale_group)};
}

TmaKScalesParams tma_k_scales_params(const Launch& launch, TmaKScalesParams::Maps& maps) {
  maps.x =
      encode_tensor_map(*launch.layout.x_scales_for_tma(), 1, launch.traits.tile_m + scale_box_slack, false);
  return {k_scales_params(launch)};
}

GroupScalesParams group_scales_params(const Launch& launch, GroupScalesParams::Maps& maps) {
  const Matrices x = *launch.layout.x.group_scales_for_tma(launch.work.batches),
                 w = *launch.layout.w.group_scales_for_tma(launch.work.batches);
  maps = {encode_tensor_map(x, 1, launch.traits.tile_m, false),
          encode_tensor_map(w, 1, launch.traits.tile_n, false)};
  return {x.batches > 1, w.batches > 1};
}

ScaleParams scale_params(const Launch& launch) {
  const GemmLayout& layout = launch.layout;
  const bool swapped = launch.traits.swapped;
  constexpr Features any = Feature::scalar_scales | Feature::bias | Feature::out_scale;
  const Scaling scaling = layout.bias.data && !swapped                       ? Scaling::with_column_bias
                          : (swapped ? layout.x : layout.w).scale.row_stride ? Scaling::by_columns
                          : launch.work.features & any                       ? Scaling::by_rows
                                                                             : Scaling::none;
  return {layout.x.scale, layout.w.scale, layout.bias, layout.out_scale, scaling, !is_one(layout.out_scale)};
}

AddendParams addend_params(const Launch& launch) { return launch.layout.addend; }

ChosenActivationParams activation_params(const Launch& launch) { return {launch.layout.fused.activation}; }

ResidualParams residual_params(const Launch& launch) { return {launch.layout.fused.residual}; }

GroupQuantizeParams group_quantize_params(const Launch& launch) {
  return {launch.layout.fused.out_scales, launch.layout.fused.out_group_stride};
}

StoreParams store_params(const Launch& launch, StoreParams::Maps& maps) {
  const Workload& work = launch.work;
  const GemmTraits& traits = launch.traits;
  const Output& out = launch.layout.out;
  // An output that L2 cannot keep for the next kernel should not push the inputs out either.
  constexpr double kept_in_l2 = 32e6;
  StoreParams params{.out = out,
                     .policy = work.out_bytes() > kept_in_l2 ? L2Policy::evict_first : L2Policy::normal,
                     .rows = work.m,
                     .batch_step = !work.groups};
  const int halves = work.features & Feature::gate ? 2 : 1, n = work.n / halves;
  const Matrices matrices{out.data, out.type, work.batches, work.m, n, out.batch_stride, out.row_stride};
  if (out.col_stride != 1 || !matrices.aligned()) return params;
  // TMA stores 16 bytes at a time, so it would write past a row whose length is no multiple of that.
  params.tma_cols = int64_t{n} * size_of(out.type) % tma_alignment ? n : no_limit;
  const int width = chunk_width(traits.swapped ? traits.tile_m : traits.tile_n / halves, size_of(out.type));
  maps.out = traits.swapped ? encode_tensor_map(matrices, width, 16) : encode_tensor_map(matrices, 16, width);
  return params;
}

AccumulateParams accumulate_params(const Launch& launch, StoreParams::Maps& maps) {
  AccumulateParams params{store_params(launch, maps)};
  if (!(launch.work.features & Feature::accumulate)) return params;
  const Output& out = params.out;
  params.adds_by_tma = out.type == DType::fp32;
  if (!params.adds_by_tma) params.residual = {out.data, out.batch_stride, out.row_stride, 1, out.type, true};
  return params;
}

const bool added = add_params<shape_params, stream_k_params<grouped_params>, tma_x_params, tma_w_params,
                              scale_params, store_params, k_scales_params, tma_k_scales_params,
                              stream_k_params<dense_params>, addend_params, dense_params, grouped_params,
                              activation_params, residual_params, group_quantize_params, k_grouped_params,
                              stream_k_params<k_grouped_params>, group_scales_params, accumulate_params>();

}  // namespace

L2Policy w_policy(const Launch& launch) {
  const Workload& work = launch.work;
  const int64_t rows_per_w = int64_t{work.m} * work.batches / launch.layout.w.data.batches;
  return input_policy(rows_per_w <= launch.traits.tile_m * launch.config.cluster.m / (work.groups ? 2 : 1));
}

void add_filler(Name kind, void (*fill)(const Launch&, void*, void*)) { fillers().push_back({kind, fill}); }

void fill_globals(const Launch& launch, char* globals) {
  const std::vector<Filler>& known = fillers();
  std::memset(globals, 0, launch.traits.globals_bytes);
  for (const PartParams& part : std::span(launch.traits.parts, launch.traits.part_count)) {
    const auto filler = std::ranges::find(known, part.kind, &Filler::kind);
    if (filler == known.end())
      fail<RuntimeError>("pytk's binding cannot fill parameters of kind ", part.kind.text);
    filler->fill(launch, globals + part.offset, globals + part.maps_offset);
  }
}

}  // namespace pytk
