#include "binding/formats/format.h"

#include "binding/errors.h"

namespace pytk {
namespace {

std::vector<const Format*>& formats() {
  static std::vector<const Format*> all;
  return all;
}

}  // namespace

Format::Format(const FormatFacts& facts) : FormatFacts(facts) { formats().push_back(this); }

const Format& Format::named(std::string_view name) {
  for (const Format* format : formats()) {
    if (format->name.text == name) return *format;
  }
  fail<ValueError>("pytk has no format named ", name);
}

Matrices Format::place_scales(const GemmCall& call, const Operand& operand, const OperandShape& shape,
                              Copies& copies) const {
  const Tensor& scales = operand.coded_scales;
  const int leading = scales.dims() - 1;
  return place_matrices(scales, shape.matrices, scales.sizes.product(shape.is_stack, leading),
                        fold_rows(scales, shape.is_stack, leading), scale_alignment(call), copies);
}

}  // namespace pytk
