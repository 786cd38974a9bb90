#include "binding/python/layers.h"

#include <algorithm>

namespace pytk {

using Keyword = GemmArguments::Keyword;

Launchable::Launchable(py::handle fields, py::handle x, py::handle bias)
    : arguments(PyTuple_GET_ITEM(fields.ptr(), 0)) {
  const auto field = [&](int index) {
    const int64_t value = py::handle(PyTuple_GET_ITEM(fields.ptr(), index)).cast<int64_t>();
    if (value > max_extent) fail<ValueError>("a weight's N and K must each be at most ", max_extent);
    return int(value);
  };
  n = field(1), k = field(2), quantizing = Quantizing(field(3)), row_unit = field(4);
  arguments[Keyword::x] = x.ptr();
  if (!bias.is_none()) arguments[Keyword::bias] = bias.ptr();
}

void Launchable::read(Product& product) const {
  arguments.read(product.call);
  product.n = n, product.k = k, product.quantizing = quantizing;
}

Inputs::Inputs(std::initializer_list<py::handle> given) {
  for (py::handle object : given) objects_[count_++] = object.ptr();
}

void Inputs::add(const Launchable& weight) {
  for (Keyword keyword : {Keyword::w, Keyword::w_scale, Keyword::global_scale, Keyword::bias})
    objects_[count_++] = weight.arguments[keyword];
}

Tensor as_rows(const Tensor& tensor) {
  const int leading = tensor.dims() - 1;
  const auto stride = leading < 0 ? std::nullopt : tensor.fold(0, leading);
  if (!stride || tensor.negated) return {};
  Tensor rows = tensor;
  rows.sizes = {tensor.sizes.product(0, leading), tensor.sizes[-1]};
  rows.strides = {*stride, tensor.strides[-1]};
  return rows;
}

bool is_beside(const Tensor& tensor, const Tensor& x, int64_t cols) {
  Dims sizes = x.sizes;
  sizes.at[x.dims() - 1] = cols;
  return tensor.place == x.place && tensor.sizes == sizes;
}

py::object allocate_rows(py::handle on_device_of, const Dims& sizes, RowsOut& out) {
  const auto matrix = [](const py::object& tensor) { return as_rows(read_optional(tensor, "the result")); };
  const py::object values = stolen(torch::new_empty(on_device_of.ptr(), sizes, out.values.type));
  out.values = matrix(values);
  if (out.quantizing == Quantizing::none) return values;
  const int last = sizes.count - 1;
  Dims scale_sizes = sizes, strides = sizes;
  scale_sizes.at[last] = scales_in_row(sizes[last], out.quantizing);
  for (int dim = 0; dim < last; ++dim) strides.at[dim] = sizes.product(dim + 1, last);
  strides.at[last] = out.quantizing == Quantizing::group ? sizes.product(0, last) : 1;
  const py::object scales =
      stolen(torch::new_empty_strided(on_device_of.ptr(), scale_sizes, strides, DType::fp32));
  out.scales = matrix(scales);
  return py::make_tuple(values, scales);
}

const Machine& machine_to_explain(const Tensor& tensor) {
  const Device* device = hopper_of(tensor);
  if (!device) return Machine::modelled(Machine::h100_sms, Machine::h100_bytes_per_us);
  const DeviceGuard guard(*device);
  return Machine::of(*device);
}

}  // namespace pytk
