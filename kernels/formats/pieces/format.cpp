#include "formats/pieces/format.h"

#include "binding/errors.h"
#include "binding/families/wgmma_params.h"

namespace pytk {

PieceFormat::PieceFormat(const PieceFacts& facts)
    : Format({.name = facts.name,
              .has_coded_scales = true,
              .bytes_per_value = 0.5 + double(facts.record_bytes) / (piece_rows * facts.record_codes),
              .decoding_factor = 1,
              .quantized_x_type = facts.for_fp8 ? DType::e4m3 : DType::other,
              .record_codes = facts.record_codes,
              .record_bytes = facts.record_bytes}),
      facts(facts) {}

void PieceFormat::check_types(const GemmCall& call) const {
  const Tensor &x = call.x.data, &scales = call.w.coded_scales;
  if (!call.w.prepacked || call.options.x_is_vector || call.w.data.type != DType::uint8 || !scales ||
      scales.type != DType::uint8)
    fail<TypeError>("w is damaged: ", name.text, " is prepacked, as torch.uint8 codes and scales");
  if (facts.for_fp8 ? x.type != DType::e4m3 : x.type != DType::fp16 && x.type != DType::bf16) {
    fail<TypeError>(x.name, " must be ",
                    facts.for_fp8 ? "torch.float8_e4m3fn" : "torch.float16 or torch.bfloat16",
                    " for this scheme; got ", x.type_str());
  }
  if (!facts.for_fp8 && call.x.scale.given)
    fail<TypeError>(call.x.scale_name, " is only for a quantised ", x.name,
                    ", and this scheme takes 16 bits");
}

MatrixShape PieceFormat::read_sizes(const GemmCall& call, bool batched) const {
  const Tensor &x = call.x.data, &w = call.w.data;
  const MatrixShape shape = *call.w.prepacked;
  check_plain_ranks(x, w, batched);
  check_k_of_pieces(w, shape.k);
  // Kernels read x 16 bytes at a time.
  if (x.sizes[-1] != shape.k || shape.k % 16) {
    fail<ValueError>(x.name, " has K = ", x.sizes[-1], " (shape ", x.sizes.str(), ") but ", w.name,
                     " has K = ", shape.k, "; both must be one multiple of 16");
  }
  return shape;
}

int PieceFormat::read_variant(const Operand& operand, const OperandShape& shape) const {
  check_pieces(operand, shape, facts.record_codes, facts.record_bytes);
  return 0;
}

void check_k_of_pieces(const Tensor& w, int64_t k) {
  constexpr int64_t max_k = 1'000'000'000;
  if (k > max_k)
    fail<ValueError>(w.name, " of shape ", w.sizes.str(), " is too large: K must be at most ", max_k);
}

void check_pieces(const Operand& w, const OperandShape& shape, int record_codes, int record_bytes) {
  for (const auto& [tensor, row_bytes] :
       {std::pair{&w.data, ceil_div<int64_t>(shape.k, slab_codes) * piece_code_bytes},
        {&w.coded_scales, ceil_div<int64_t>(shape.k, record_codes) * record_bytes}}) {
    Dims wanted = shape.is_stack ? Dims{shape.matrices} : Dims{};
    wanted.push(ceil_div<int64_t>(shape.rows, piece_rows));
    wanted.push(row_bytes);
    if (tensor->sizes != wanted) {
      fail<ValueError>("w is damaged: it was packed for N = ", shape.rows, " and K = ", shape.k,
                       ", which needs shape ", wanted.str(), ", but holds ", tensor->sizes.str());
    }
  }
}

CUtensorMap unswizzled_map(const Matrices& bytes, int box_rows, int box_bytes) {
  const Matrices words{bytes.data,     DType::int32,           bytes.batches,       bytes.rows,
                       bytes.cols / 4, bytes.batch_stride / 4, bytes.row_stride / 4};
  return encode_tensor_map(words, box_rows, box_bytes / 4, false);
}

namespace {

// It takes a row of the gate's pieces and one of the up projection's in turn. It has the five axes that a
// gated load names.
CUtensorMap gated_map(const Matrices& bytes, int box_rows, int box_bytes) {
  return encode_axes(bytes.data, DType::int32,
                     {{bytes.cols / 4, 4, box_bytes / 4},
                      {1, 0, 1},
                      {2, bytes.rows / 2 * bytes.row_stride, 2},
                      {bytes.rows / 2, bytes.row_stride, box_rows / 2},
                      {bytes.batches, bytes.batch_stride, 1}},
                     0);
}

// The boxes that PieceLoader::load asks for.
PieceParams piece_params(const Launch& launch, PieceParams::Maps& maps) {
  const OperandLayout& w = launch.layout.w;
  const auto map_of = launch.work.features & Feature::gate ? gated_map : unswizzled_map;
  const int rows = launch.traits.tile_n / piece_rows, tile_k = launch.traits.tile_k;
  maps.codes = map_of(w.data, rows, pieces_in_box(tile_k) * piece_code_bytes);
  // A short stage shares its one record with the next.
  maps.scales =
      map_of(w.coded_scales, rows, ceil_div(tile_k, w.format->record_codes) * w.format->record_bytes);
  return {w_policy(launch), w.data.batches > 1, w.coded_scales.batches > 1};
}

const bool added = add_params<piece_params>();

}  // namespace
}  // namespace pytk
