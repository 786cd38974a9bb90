#include "binding/call/scale.h"

#include <algorithm>
#include <string_view>

#include "binding/errors.h"

namespace pytk {
namespace {

// One letter for each dimension: L batches, R rows, B blocks of 128 rows, G groups of 128 in K, 1 a single
// element, and * all of x's leading dimensions.
struct Form {
  std::string_view axes;
  ScaleShape::Kind kind;
};

using enum ScaleShape::Kind;
constexpr Form x_forms[] = {{"R", row},      {"R1", row},   {"*", row},    {"*1", row},
                            {"LR", row},     {"LR1", row},  {"L", tensor}, {"L1", tensor},
                            {"L11", tensor}, {"RG", group}, {"*G", group}, {"LRG", group}};
constexpr Form w_forms[] = {{"R", row},     {"R1", row},   {"1R", row},    {"LR", row},     {"LR1", row},
                            {"L1R", row},   {"L", tensor}, {"L1", tensor}, {"L11", tensor}, {"RG", group},
                            {"LRG", group}, {"BG", block}, {"LBG", block}};
constexpr Form bias_forms[] = {{"R", row}, {"1R", row}, {"LR", row}, {"L1R", row}};

struct Reading {
  Dims sizes;
  ScaleShape shape;
};

std::optional<Reading> apply(const Form& form, const ScaledOperand& operand) {
  // Each group of a grouped GEMM has its own scales.
  if (operand.grouped && !form.axes.starts_with('L')) return std::nullopt;
  Reading reading;
  ScaleShape& shape = reading.shape;
  for (char axis : form.axes) {
    if ((axis == 'L' && !operand.batched) || (axis == '*' && !operand.leading)) return std::nullopt;
    if (axis == '1') {
      reading.sizes.push(1);
    } else if (axis == 'G') {
      reading.sizes.push(shape.k_groups = ceil_div<int64_t>(operand.k, scale_group));
    } else if (axis == 'L') {
      reading.sizes.push(shape.batches = operand.batches);
      shape.rows_begin = shape.rows_end = 1;
    } else {
      shape.rows = axis == 'B' ? ceil_div<int64_t>(operand.rows, scale_group) : operand.rows;
      if (axis == '*') {
        reading.sizes = *operand.leading;
      } else {
        reading.sizes.push(shape.rows);
      }
      shape.rows_end = reading.sizes.count;
    }
  }
  shape.kind = form.kind;
  return reading;
}

std::string describe(const Form& form, const ScaledOperand& operand) {
  std::string axes;
  for (char axis : form.axes) {
    axes += axes.empty() ? "" : ", ";
    axes += axis == 'R'   ? operand.rows_letter
            : axis == 'B' ? text("ceil(", operand.rows_letter, "/128)")
            : axis == 'G' ? "ceil(K/128)"
            : axis == '*' ? "..."
                          : std::string(1, axis);
  }
  return text(form.kind == tensor ? "per-batch" : kind_name(form.kind), " [", axes, "]");
}

bool same_meaning(const ScaleShape& a, const ScaleShape& b) {
  return a.batches == b.batches && a.rows == b.rows && a.k_groups == b.k_groups;
}

ScaleShape match(const Tensor& given, const ScaledOperand& operand, std::span<const Form> forms,
                 const char* also, const char* keyword) {
  const Form* found = nullptr;
  ScaleShape shape;
  for (const Form& form : forms) {
    const auto reading = apply(form, operand);
    if (!reading || reading->sizes != given.sizes) continue;
    if (!found) {
      found = &form, shape = reading->shape;
    } else if (!same_meaning(shape, reading->shape) && given.numel() > 0) {
      fail<ValueError>(given.name, " has shape ", given.sizes.str(), ", which could mean ",
                       describe(*found, operand), " or ", describe(form, operand),
                       keyword ? text("; say which with ", keyword, "=\"", kind_name(found->kind), "\" or ",
                                      keyword, "=\"", kind_name(form.kind), "\"")
                               : "; reshape or expand it to a form that fits only one");
    }
  }
  if (found) return shape;
  std::string allowed = also;
  for (const Form& form : forms) {
    const auto reading = apply(form, operand);
    if (!reading || allowed.find(text("= ", reading->sizes.str())) != allowed.npos) continue;
    allowed += text(allowed.empty() ? "" : ", ", describe(form, operand), " = ", reading->sizes.str());
  }
  fail<ValueError>(given.name, " has shape ", given.sizes.str(), "; it must be one of: ", allowed);
}

}  // namespace

const char* kind_name(ScaleShape::Kind kind) {
  constexpr const char* names[] = {"tensor", "row", "group", "block"};
  return names[kind];
}

ScaleShape read_scale_shape(const Tensor& scale, const ScaledOperand& operand, ScaleOf whose) {
  if (scale.numel() == 1) return {};
  std::span<const Form> forms = whose == ScaleOf::x ? std::span<const Form>(x_forms) : w_forms;
  if (whose == ScaleOf::rows_of_w) forms = {forms.begin(), std::ranges::find(forms, group, &Form::kind)};
  const char* keyword = whose == ScaleOf::x   ? "x_granularity"
                        : whose == ScaleOf::w ? "w_granularity"
                                              : nullptr;
  return match(scale, operand, forms, "one element", keyword);
}

ScaleShape read_bias_shape(const Tensor& bias, const ScaledOperand& w) {
  return match(bias, w, bias_forms, "", nullptr);
}

}  // namespace pytk
