#include "binding/call/layout.h"

#include <bit>
#include <utility>

#include "binding/formats/format.h"

namespace pytk {
namespace {

constexpr char uneven_rows[] = "its rows are not evenly spaced";
constexpr char lazily_negated[] = "it is a lazily negated view";

// Each batch reads all of w again, so below this many rows a copy of x is far cheaper.
constexpr int min_rows_per_batch = 64;

// How many of x's leading dimensions run as batches.
int choose_batch_dims(const GemmCall& call, const Problem& problem) {
  if (problem.batched) return 1;
  if (call.x.coded_scales) return 0;
  const Tensor& x = call.x.data;
  const int dims = x.dims() - 1;
  for (int count = 0; count < dims; ++count) {
    if (count > 0 && x.sizes.product(count, dims) < min_rows_per_batch) break;
    if (fold_rows(x, count, dims) && (!call.out || fold_rows(call.out, count, dims)) &&
        (problem.x.scale.rows_end != dims || fold_rows(call.x.scale.tensor, count, dims))) {
      return count;
    }
  }
  return 0;
}

class LayoutBuilder {
 public:
  LayoutBuilder(const GemmCall& call, const Problem& problem, GemmLayout& layout)
      : call_(call),
        problem_(problem),
        leading_(call.x.data.dims() - 1),
        batch_dims_(choose_batch_dims(call, problem)),
        layout_(layout) {}

  void build() {
    layout_.batches = call_.x.data.sizes.product(0, batch_dims_);
    layout_.m = call_.x.data.sizes.product(batch_dims_, leading_);
    place_x();
    place_w();
    place_out();
    place_scales();
    place_addend();
    place_groups();
  }

 private:
  void copy(const Tensor& tensor, const char* reason) {
    layout_.copies.push_back({tensor.keyword, tensor.name, reason, false});
  }

  void place_operand(const Operand& operand, const OperandShape& shape, int64_t batches, int64_t rows,
                     std::optional<RowStrides> strides, OperandLayout& to) {
    const Format& format = *operand.format;
    to.format = &format, to.variant = shape.variant;
    to.data =
        place_matrices(operand.data, batches, rows, strides, format.row_alignment(call_), layout_.copies);
    if (operand.coded_scales) to.coded_scales = format.place_scales(call_, operand, shape, layout_.copies);
  }

  void place_x() {
    place_operand(call_.x, problem_.x, layout_.batches, layout_.m,
                  fold_rows(call_.x.data, batch_dims_, leading_), layout_.x);
  }

  void place_w() {
    const Tensor& w = call_.w.data;
    const int64_t batch_stride = *w.fold(0, w.dims() - 2);
    const Matrices transposed{w.data,       w.type,     batch_stride ? problem_.w.matrices : 1,
                              problem_.k,   problem_.n, batch_stride,
                              w.strides[-1]};
    // wgmma can read a 16-bit w whose columns are contiguous.
    if (size_of(w.type) == 2 && !w.negated && w.strides[-1] != 1 && (w.strides[-2] == 1 || problem_.n == 1) &&
        transposed.aligned()) {
      layout_.w.format = call_.w.format, layout_.w.variant = int(PlainVariant::transposed);
      layout_.w.data = transposed;
      return;
    }
    place_operand(call_.w, problem_.w, problem_.w.matrices, w.sizes[-2],
                  RowStrides{batch_stride, w.strides[-2]}, layout_.w);
  }

  // Of a tensor whose rows are x's, which a kernel can address whatever their alignment.
  std::optional<RowStrides> strides_like_x(const Tensor& tensor) {
    const auto strides = fold_rows(tensor, batch_dims_, leading_);
    if (strides && !tensor.negated) return strides;
    copy(tensor, tensor.negated ? lazily_negated : uneven_rows);
    return std::nullopt;
  }

  void place_out() {
    const int64_t cols = problem_.out_sizes[-1];
    Output& out = layout_.out = {call_.out.data, layout_.m * cols, cols, 1, problem_.out_type};
    if (const auto strides = call_.out ? strides_like_x(call_.out) : std::nullopt)
      out.batch_stride = strides->batch, out.row_stride = strides->row,
      out.col_stride = call_.out.strides[-1];
  }

  void place_addend() {
    const Epilogue& epilogue = call_.epilogue;
    layout_.addend = {{}, factors(epilogue.alpha, {}), factors(epilogue.beta, {})};
    if (const auto strides = epilogue.addend ? strides_like_x(epilogue.addend) : std::nullopt)
      layout_.addend.c = {epilogue.addend.data, strides->batch, strides->row, epilogue.addend.strides[-1]};
  }

  void place_scales() {
    ScaleShape shape = problem_.x.scale;
    const bool follows_x = !problem_.batched && shape.rows_end == leading_;
    if (follows_x) shape.rows_begin = batch_dims_;
    Factors& of_x = layout_.x.scale = factors(call_.x.scale, shape);
    if (batch_dims_ > 0 && !problem_.batched && !follows_x) of_x.batch_stride = layout_.m * of_x.row_stride;
    of_x.value *= call_.x.format->decoding_factor * call_.w.format->decoding_factor;
    layout_.w.scale = factors(call_.w_factors(), problem_.w.scale);
    move_to_mainloop(layout_.x, call_.x.scale.tensor, problem_.x.scale);
    move_to_mainloop(layout_.w, call_.w.scale.tensor, problem_.w.scale);
    layout_.bias = factors(call_.epilogue.bias, no_bias, problem_.bias);
    layout_.out_scale = factors(call_.epilogue.out_scale, {});
  }

  // Scales that change along K are the main loop's business, and leave the epilogue a scale of 1.
  static void move_to_mainloop(OperandLayout& operand, const Tensor& tensor, const ScaleShape& shape) {
    constexpr int block_shift = std::countr_zero(unsigned(scale_group));
    operand.k_scales = shape.along_k()
                           ? KScales{std::exchange(operand.scale, {.value = 1}), tensor.strides[-1],
                                     shape.kind == ScaleShape::block ? block_shift : 0}
                           : KScales{.factors = {.type = DType::fp32}};
  }

  void place_groups() {
    const Tensor& offsets = call_.grouping.offsets;
    layout_.groups = {};
    layout_.k_groups = {reinterpret_cast<const int32_t*>(call_.grouping.k_ends.data), int(problem_.batches),
                        int(problem_.k)};
    if (!offsets) return;
    if (offsets.negated) copy(offsets, lazily_negated);
    layout_.groups = {reinterpret_cast<const int32_t*>(offsets.data), offsets.strides[0],
                      int(problem_.w.matrices), !call_.out};
  }

  Factors factors(const Scale& scale, const ScaleShape& shape) {
    return factors(scale.tensor, scale.value, shape);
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
  const int leading_, batch_dims_;
  GemmLayout& layout_;
};

}  // namespace

std::optional<RowStrides> fold_rows(const Tensor& tensor, int batch_dims, int dims) {
  const auto batch = tensor.fold(0, batch_dims), row = tensor.fold(batch_dims, dims);
  if (!batch || !row) return std::nullopt;
  return RowStrides{*batch, *row};
}

Matrices place_matrices(const Tensor& tensor, int64_t batches, int64_t rows,
                        std::optional<RowStrides> strides, int alignment, Copies& copies) {
  const RowStrides used = strides.value_or(RowStrides{});
  const Matrices matrices{tensor.data, tensor.type, used.batch ? batches : 1, rows, tensor.sizes[-1],
                          used.batch,  used.row};
  const char* reason = tensor.negated                                 ? lazily_negated
                       : !strides                                     ? uneven_rows
                       : matrices.cols > 1 && tensor.strides[-1] != 1 ? "K is not its contiguous dimension"
                       : !matrices.aligned(alignment) ? "its rows do not all start on multiples of 16 bytes"
                                                      : nullptr;
  if (reason) copies.push_back({tensor.keyword, tensor.name, reason, true});
  return matrices;
}

std::optional<Matrices> OperandLayout::group_scales_for_tma(int64_t batches) const {
  const auto& [factors, k_stride, row_shift] = k_scales;
  if (!k_stride || row_shift || factors.type != DType::fp32 || (factors.row_stride != 1 && data.rows > 1))
    return std::nullopt;
  const Matrices scales{const_cast<void*>(factors.data),
                        factors.type,
                        factors.batch_stride ? batches : 1,
                        ceil_div<int64_t>(data.cols, scale_group),
                        data.rows,
                        factors.batch_stride,
                        k_stride};
  return scales.aligned() ? std::optional(scales) : std::nullopt;
}

std::optional<Matrices> GemmLayout::x_scales_for_tma() const {
  const auto& [factors, k_stride, row_shift] = x.k_scales;
  if (factors.type != DType::fp32 || factors.row_stride != 1 || row_shift || !k_stride) return std::nullopt;
  const int64_t span = (batches - 1) * factors.batch_stride + (x.data.cols - 1) / scale_group * k_stride + m;
  const Matrices scales{const_cast<void*>(factors.data), factors.type, 1, 1, span};
  return scales.aligned() && span <= max_extent ? std::optional(scales) : std::nullopt;
}

GemmLayout lay_out(const GemmCall& call, const Problem& problem) {
  GemmLayout layout;
  LayoutBuilder(call, problem, layout).build();
  return layout;
}

}  // namespace pytk
