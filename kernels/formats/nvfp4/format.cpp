// The host's half of NVFP4: its checks, its three layouts, and its loader's tensor maps.
#include "binding/formats/format.h"

#include "binding/errors.h"
#include "binding/families/wgmma_params.h"
#include "binding/runtime/builtin.h"
#include "formats/nvfp4/abi.h"
#include "formats/pieces/format.h"

namespace pytk::nvfp4 {
namespace {

constexpr char code_types[] = "packed e2m1 (torch.uint8 or torch.float4_e2m1fn_x2)";

// Of one matrix's scales in the blocked layout.
int64_t blocked_bytes(int64_t rows, int64_t k) {
  return ceil_div<int64_t>(rows, atom_rows) * ceil_div<int64_t>(k, slab_codes) * atom_bytes;
}

void require_scales(const Operand& operand) {
  if (!operand.coded_scales) {
    fail<TypeError>(operand.data.name, " is packed e2m1, so it needs ", operand.scale_name,
                    ": one e4m3 scale for each 16 values");
  }
  if (operand.coded_scales.type != DType::e4m3)
    fail<TypeError>(operand.scale_name, " must be torch.float8_e4m3fn; got ",
                    operand.coded_scales.type_str());
}

void check_ranks(const Tensor& x, const Tensor& w, bool batched, bool is_vector) {
  const char* rows = is_vector ? "M" : "N";
  if (w.dims() != 2 && w.dims() != 3)
    fail<ValueError>(w.name, " must be [", rows, ", K/2] or [L, ", rows, ", K/2]; got shape ", w.sizes.str());
  const bool fits = batched ? x.dims() == (is_vector ? 2 : 3) && x.sizes[0] == w.sizes[0]
                            : (is_vector ? x.dims() == 1 : x.dims() > 0);
  if (fits) return;
  fail<ValueError>(x.name, " must be [",
                   batched     ? text(w.sizes[0], is_vector ? ", " : ", M, ")
                   : is_vector ? ""
                               : "..., ",
                   holds_codes(x.type) ? "K/2" : "K", "] since ", w.name, " has shape ", w.sizes.str(),
                   "; got shape ", x.sizes.str());
}

Layout read_layout(const Tensor& codes, const Tensor& scales, const OperandShape& shape) {
  const int64_t blocks = shape.k / block_codes, flat = blocked_bytes(shape.rows, shape.k);
  Dims like_codes = codes.sizes;
  like_codes.at[codes.dims() - 1] = blocks;
  if (scales.sizes == like_codes ||
      scales.sizes == (shape.is_stack ? Dims{shape.matrices, shape.rows, blocks} : Dims{shape.rows, blocks}))
    return Layout::linear;
  if (scales.sizes == Dims{shape.matrices * flat} ||
      (shape.is_stack && scales.sizes == Dims{shape.matrices, flat}))
    return Layout::blocked;
  fail<ValueError>(scales.name, " has shape ", scales.sizes.str(), "; for ", codes.name, " of shape ",
                   codes.sizes.str(), " it must be ", like_codes.str(), ", one for each 16 values, or [",
                   shape.matrices * flat, "] in the blocked layout");
}

class Nvfp4Format final : public Format {
 public:
  Nvfp4Format()
      : Format({.name = format_name,
                .has_coded_scales = true,
                .bytes_per_value = 0.5 + 1. / block_codes,
                .decoding_factor = decoding_deficit,
                .record_codes = slab_codes,
                .record_bytes = piece_scale_bytes}) {}

  const Format& format_of_x(const Tensor& x) const override { return holds_codes(x.type) ? *this : plain(); }

  void check_types(const GemmCall& call) const override {
    const Tensor &x = call.x.data, &w = call.w.data;
    if (!holds_codes(w.type)) fail<TypeError>(w.name, " must be ", code_types, "; got ", w.type_str());
    require_scales(call.w);
    if (holds_codes(x.type) && !call.grouping) return require_scales(call.x);
    if (x.type != DType::fp16 && x.type != DType::bf16) {
      fail<TypeError>(x.name, " must be torch.float16",
                      call.grouping ? " or torch.bfloat16" : text(", torch.bfloat16 or ", code_types),
                      "; got ", x.type_str());
    }
    if (call.x.scale.given) {
      fail<TypeError>(call.x.scale_name, " is only for a packed ", x.name, ", and ", x.name, " is ",
                      x.type_str(), "; fold a factor into global_scale");
    }
  }

  MatrixShape read_sizes(const GemmCall& call, bool batched) const override {
    const Tensor &x = call.x.data, &w = call.w.data;
    check_ranks(x, w, batched, call.options.x_is_vector);
    const auto [n, k] =
        call.w.prepacked.value_or(MatrixShape{w.sizes[-2], 2 * std::min(w.sizes[-1], max_extent)});
    check_k_of_pieces(w, k);
    if (k % block_codes) {
      fail<ValueError>(
          w.name, " has K = ", k, " (shape ", w.sizes.str(),
          ", two values to a byte); K must be a multiple of 16, since each group of 16 shares a scale");
    }
    const int64_t x_k = std::min(x.sizes[-1], max_extent) * (holds_codes(x.type) ? 2 : 1);
    if (x_k != k) {
      fail<ValueError>(x.name, " has K = ", x_k, " (shape ", x.sizes.str(), ") but ", w.name, " has K = ", k,
                       "; packed e2m1 holds two values in each element");
    }
    return {n, k};
  }

  int read_variant(const Operand& operand, const OperandShape& shape) const override {
    if (!operand.prepacked) return int(read_layout(operand.data, operand.coded_scales, shape));
    check_pieces(operand, shape, slab_codes, piece_scale_bytes);
    return int(Layout::prepacked);
  }

  // The GEMV does without TMA. It loads 16 codes, or one scale, at a time if it must.
  int row_alignment(const GemmCall& call) const override {
    return call.options.x_is_vector ? block_codes / 2 : tma_alignment;
  }

  bool has_wide_rows(const OperandLayout& operand, int k) const override {
    return k % (2 * block_codes) == 0 && operand.data.aligned() && operand.coded_scales.aligned(2);
  }

  bool is_tiled(int variant) const override { return Layout(variant) == Layout::prepacked; }

  // Blocked scales become a matrix with an atom in each row.
  Matrices place_scales(const GemmCall& call, const Operand& operand, const OperandShape& shape,
                        Copies& copies) const override {
    if (Layout(shape.variant) != Layout::blocked) return Format::place_scales(call, operand, shape, copies);
    const Tensor& scales = operand.coded_scales;
    const int64_t bytes = blocked_bytes(shape.rows, shape.k);
    Tensor atoms = scales;
    atoms.sizes = {atom_bytes}, atoms.strides = {scales.strides[-1]};
    const RowStrides strides{!shape.is_stack ? 0 : scales.dims() > 1 ? scales.strides[0] : bytes, atom_bytes};
    return place_matrices(atoms, shape.matrices, bytes / atom_bytes, strides, scale_alignment(call), copies);
  }

  ScaleBytes scale_bytes(const OperandLayout& operand, int k) const override {
    const ByteMatrices bytes = operand.coded_scales.in_bytes();
    const uint64_t row = bytes.row_stride, slabs = ceil_div(k, slab_codes);
    if (Layout(operand.variant) != Layout::blocked) return {bytes, 32 * row, atom_rows * row, 4};
    return {{bytes.data, bytes.batch_stride, 16}, 4, slabs * atom_bytes, atom_bytes};
  }

  // Gathering plain rows of w into K's natural order is slow where few rows of x share each decoded weight.
  // The order changes the last bits, so it must not follow M in a call that is batch invariant.
  PlainVariant decoded_variant(const GemmLayout& layout, bool batch_invariant) const override {
    const bool gathers = Layout(layout.w.variant) != Layout::prepacked;
    return gathers && layout.m <= 128 && !batch_invariant ? PlainVariant::by_words : PlainVariant::k_major;
  }

  void decode(const Device& device, CUstream stream, const OperandLayout& from, const OperandLayout& to,
              const Workload& work) const override {
    static const Kernel &natural = builtin_kernel("decode_nvfp4"),
                        &by_words = builtin_kernel("decode_nvfp4_by_words");
    const int row_shares = int(to.data.cols / share_codes);
    const DecodeGlobals globals{.codes = from.data.in_bytes(),
                                .scales = scale_bytes(from, work.k),
                                .values = to.data.data,
                                .shares = to.data.batches * work.m * row_shares,
                                .rows = work.m,
                                .row_shares = row_shares,
                                .k_blocks = work.k / block_codes};
    const int64_t most = work.max_sms ? work.max_sms : 64 * device.sms;
    const int blocks = int(std::min(most, ceil_div<int64_t>(globals.shares, decode_threads)));
    (PlainVariant(to.variant) == PlainVariant::by_words ? by_words : natural)
        .launch(device, stream, {blocks, 1, work.max_sms == 0}, &globals);
  }
};

const Nvfp4Format format;

// The boxes that CodedTile::load asks for.
WParams w_params(const Launch& launch, WParams::Maps& maps) {
  const OperandLayout& operand = launch.layout.w;
  const Matrices &codes = operand.data, &scales = operand.coded_scales;
  const int rows = launch.traits.tile_n, tile_k = launch.traits.tile_k;
  const int slabs = tile_k / slab_codes, code_bytes = tile_k / 2;
  const Layout layout = Layout(operand.variant);
  int scale_bytes;
  if (layout == Layout::prepacked) {
    maps.codes = unswizzled_map(codes, rows / piece_rows, piece_code_bytes);
    maps.scales = unswizzled_map(scales, rows / piece_rows, slabs * piece_scale_bytes);
    scale_bytes = rows * tile_k / block_codes;
  } else {
    const bool blocked = layout == Layout::blocked;
    maps.codes = encode_tensor_map(codes, rows, code_bytes);
    maps.scales = blocked ? unswizzled_map(scales, slabs, atom_bytes)
                          : encode_tensor_map(scales, rows, linear_scale_box);
    scale_bytes = blocked ? slabs * atom_bytes : rows * linear_scale_box;
  }
  return {.policy = w_policy(launch),
          .layout = layout,
          .code_batch_step = codes.batches > 1,
          .scale_batch_step = scales.batches > 1,
          .k_blocks = launch.work.k / block_codes,
          .bytes = rows * code_bytes + scale_bytes};
}

const bool added = add_params<w_params>();

}  // namespace
}  // namespace pytk::nvfp4
