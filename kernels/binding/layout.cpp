#include "layout.h"

#include <utility>

#include "nvfp4_problem.h"

namespace pytk {
namespace {

constexpr char uneven_rows[] = "its rows are not evenly spaced";
constexpr char lazily_negated[] = "it is a lazily negated view";

// Each batch reads all of w again, so below this many rows a copy of x is far cheaper.
constexpr int min_rows_per_batch = 64;

struct RowStrides {
  int64_t batch, row;
};

// The strides of `dims` leading dimensions, cut at `cut` into batches and rows.
std::optional<RowStrides> fold_rows(const Tensor& tensor, int cut, int dims) {
  const auto batch = tensor.fold(0, cut), row = tensor.fold(cut, dims);
  if (!batch || !row) return std::nullopt;
  return RowStrides{*batch, *row};
}

// How many of x's leading dimensions run as batches.
int choose_cut(const GemmCall& call, const Problem& problem) {
  if (problem.batched) return 1;
  if (call.x_blocks) return 0;
  const int dims = call.x.dims() - 1;
  for (int cut = 0; cut < dims; ++cut) {
    if (cut > 0 && call.x.sizes.product(cut, dims) < min_rows_per_batch) break;
    if (fold_rows(call.x, cut, dims) && (!call.out || fold_rows(call.out, cut, dims)) &&
        (problem.x_scale.rows_end != dims || fold_rows(call.x_scale.tensor, cut, dims))) {
      return cut;
    }
  }
  return 0;
}

class LayoutBuilder {
 public:
  LayoutBuilder(const GemmCall& call, const Problem& problem)
      : call_(call), problem_(problem), leading_(call.x.dims() - 1), cut_(choose_cut(call, problem)) {}

  GemmLayout build() {
    layout_.batches = call_.x.sizes.product(0, cut_);
    layout_.m = call_.x.sizes.product(cut_, leading_);
    layout_.x = input(call_.x, layout_.batches, layout_.m, fold_rows(call_.x, cut_, leading_));
    place_w();
    place_out();
    place_x_scale();
    layout_.w_scale = factors(call_.w_scale.tensor, call_.w_scale.value, problem_.w_scale);
    layout_.bias = factors(call_.bias, no_bias, problem_.bias);
    layout_.out_scale = factors(call_.out_scale.tensor, call_.out_scale.value, {});
    layout_.x_groups = move_to_mainloop(layout_.x_scale, call_.x_scale.tensor, problem_.x_scale);
    layout_.w_groups = move_to_mainloop(layout_.w_scale, call_.w_scale.tensor, problem_.w_scale);
    place_groups();
    if (call_.is_nvfp4()) place_block_scales();
    return std::move(layout_);
  }

 private:
  void copy(const Tensor& tensor, const char* reason) { layout_.copies.push_back({tensor.name, reason}); }

  Matrices input(const Tensor& tensor, int64_t batches, int64_t rows, std::optional<RowStrides> strides) {
    const RowStrides used = strides.value_or(RowStrides{});
    const Matrices matrices{tensor.data, tensor.type, used.batch ? batches : 1, rows, tensor.sizes[-1],
                            used.batch,  used.row};
    if (tensor.negated) {
      copy(tensor, lazily_negated);
    } else if (!strides) {
      copy(tensor, uneven_rows);
    } else if (matrices.cols > 1 && tensor.strides[-1] != 1) {
      copy(tensor, "K is not its contiguous dimension");
    } else if (!matrices.aligned(alignment(tensor))) {
      copy(tensor, "its rows do not all start on multiples of 16 bytes");
    }
    return matrices;
  }

  // The GEMV does without the copy engine. It loads a block's codes, or one scale, at a time if it must.
  int alignment(const Tensor& tensor) const {
    if (call_.function != Function::nvfp4_gemv) return 16;
    return tensor.type == DType::e4m3 ? 1 : holds_codes(tensor.type) ? nvfp4_block / 2 : 16;
  }

  BlockScales block_scales(const Tensor& scales, Nvfp4Layout kind, int64_t rows) {
    const int leading = scales.dims() - 1;
    if (kind != Nvfp4Layout::blocked) {
      return {input(scales, problem_.batches, scales.sizes.product(problem_.batched, leading),
                    fold_rows(scales, problem_.batched, leading)),
              kind};
    }
    const int64_t bytes = blocked_bytes(rows, problem_.k);
    Tensor atoms = scales;
    atoms.sizes = {atom_bytes}, atoms.strides = {scales.strides[-1]};
    const RowStrides strides{!problem_.batched ? 0 : leading ? scales.strides[0] : bytes, atom_bytes};
    return {input(atoms, problem_.batches, bytes / atom_bytes, strides), kind};
  }

  void place_block_scales() {
    layout_.w_blocks = block_scales(call_.w_blocks, problem_.w_blocks, problem_.n);
    layout_.x_blocks =
        call_.x_blocks ? block_scales(call_.x_blocks, problem_.x_blocks, problem_.m) : BlockScales{};
    layout_.x_scale.value = call_.x_blocks ? decoding_deficit * decoding_deficit : decoding_deficit;
  }

  void place_w() {
    const Tensor& w = call_.w;
    const int64_t batch_stride = *w.fold(0, w.dims() - 2);
    const Matrices transposed{w.data,       w.type,     batch_stride ? problem_.w_matrices : 1,
                              problem_.k,   problem_.n, batch_stride,
                              w.strides[-1]};
    layout_.w_transposed = size_of(w.type) == 2 && !w.negated && w.strides[-1] != 1 &&
                           (w.strides[-2] == 1 || problem_.n == 1) && transposed.aligned();
    layout_.w = layout_.w_transposed
                    ? transposed
                    : input(w, problem_.w_matrices, w.sizes[-2], RowStrides{batch_stride, w.strides[-2]});
  }

  void place_out() {
    Output& out = layout_.out = {call_.out.data, layout_.m * problem_.n, problem_.n, 1, problem_.out_type};
    if (!call_.out) return;
    const auto strides = fold_rows(call_.out, cut_, leading_);
    if (call_.out.negated) return copy(call_.out, lazily_negated);
    if (!strides) return copy(call_.out, uneven_rows);
    out.batch_stride = strides->batch, out.row_stride = strides->row, out.col_stride = call_.out.strides[-1];
  }

  void place_x_scale() {
    const Tensor& tensor = call_.x_scale.tensor;
    ScaleShape shape = problem_.x_scale;
    const bool follows_x = !problem_.batched && shape.rows_end == leading_;
    if (follows_x) shape.rows_begin = cut_;
    Factors& scale = layout_.x_scale = factors(tensor, call_.x_scale.value, shape);
    if (cut_ > 0 && !problem_.batched && !follows_x) scale.batch_stride = layout_.m * scale.row_stride;
  }

  // Scales that change along K are the main loop's business, and leave the epilogue a scale of 1.
  static GroupFactors move_to_mainloop(Factors& scale, const Tensor& tensor, const ScaleShape& shape) {
    if (!shape.along_k()) return {.factors = {.type = DType::fp32}};
    return {std::exchange(scale, {.value = 1}), tensor.strides[-1], shape.kind == ScaleShape::block ? 7 : 0};
  }

  void place_groups() {
    const Tensor& offsets = call_.offsets;
    layout_.groups = {};
    if (!offsets) return;
    if (offsets.negated) copy(offsets, lazily_negated);
    layout_.groups = {reinterpret_cast<const int32_t*>(offsets.data), offsets.strides[0],
                      int(problem_.w_matrices), !call_.out};
  }

  Factors factors(const Tensor& tensor, float otherwise, const ScaleShape& shape) {
    if (!tensor) return {.value = otherwise};
    const auto strides = fold_rows(tensor, shape.rows_begin, shape.rows_end);
    if (tensor.negated || !strides) {
      copy(tensor, tensor.negated ? lazily_negated : uneven_rows);
      return {};
    }
    return {
        .data = tensor.data, .batch_stride = strides->batch, .row_stride = strides->row, .type = tensor.type};
  }

  const GemmCall& call_;
  const Problem& problem_;
  const int leading_, cut_;
  GemmLayout layout_;
};

}  // namespace

std::optional<Matrices> GemmLayout::x_groups_by_slab() const {
  const Factors& factors = x_groups.factors;
  if (factors.type != DType::fp32 || factors.row_stride != 1 || x_groups.row_shift || !x_groups.k_stride)
    return std::nullopt;
  const Matrices scales{const_cast<void*>(factors.data),
                        factors.type,
                        factors.batch_stride ? batches : 1,
                        ceil_div<int64_t>(x.cols, scale_group),
                        m,
                        factors.batch_stride,
                        x_groups.k_stride};
  return scales.aligned() ? std::optional(scales) : std::nullopt;
}

GemmLayout lay_out(const GemmCall& call, const Problem& problem) {
  return LayoutBuilder(call, problem).build();
}

}  // namespace pytk
