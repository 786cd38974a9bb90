#include "binding/linear/joining.h"

#include <algorithm>

namespace pytk {
namespace {

bool is_contiguous(const Tensor& tensor) {
  return !tensor.negated && tensor.dims() > 0 && tensor.fold(0, tensor.dims()) == (tensor.numel() > 1);
}

bool append_rows(Tensor& to, const Tensor& next) {
  if (!to || !next) return !to && !next;
  if (!is_contiguous(to) || !is_contiguous(next) || next.type != to.type || next.place != to.place ||
      next.dims() != to.dims() || next.data != to.data + to.numel() * size_of(to.type))
    return false;
  const int64_t cols = to.sizes.product(1, to.dims());
  if (next.sizes.product(1, next.dims()) != cols) return false;
  to.sizes.at[0] += next.sizes[0], to.strides.at[0] = cols;
  return true;
}

bool append_global_scale(LinearCall& linear, const Product& next) {
  const Tensor &first = linear.product.call.epilogue.global_scale.tensor,
               &own = next.call.epilogue.global_scale.tensor;
  if (!first || !own) return !first && !own;
  for (const Tensor* scale : {&first, &own}) {
    if (scale->type != DType::fp32 || scale->numel() != 1 || scale->negated || scale->place != first.place)
      return false;
  }
  SpreadGlobals& spread = linear.global_scales;
  const int n = linear.product.n;
  if (!spread.factors[0]) spread.factors[0] = reinterpret_cast<const float*>(first.data), spread.ends[0] = n;
  const int index = int(std::ranges::find(spread.ends, 0) - spread.ends);
  spread.factors[index] = reinterpret_cast<const float*>(own.data), spread.ends[index] = n + next.n;
  return true;
}

}  // namespace

bool append_weight(LinearCall& linear, const Product& next) {
  Product& joined = linear.product;
  Operand& w = joined.call.w;
  if (next.call.w.format != w.format || next.k != joined.k || next.quantizing != joined.quantizing ||
      next.n == 0 || int64_t{joined.n} + next.n > max_extent || !append_global_scale(linear, next))
    return false;
  joined.n += next.n;
  if (w.prepacked) w.prepacked->rows = joined.n;
  return append_rows(w.data, next.call.w.data) && append_rows(w.scale.tensor, next.call.w.scale.tensor) &&
         append_rows(w.coded_scales, next.call.w.coded_scales) &&
         append_rows(joined.call.epilogue.bias, next.call.epilogue.bias);
}

}  // namespace pytk
