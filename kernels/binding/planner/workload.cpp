#include "binding/planner/workload.h"

#include <algorithm>
#include <bit>

#include "binding/errors.h"
#include "binding/formats/format.h"

namespace pytk {
namespace {

struct NamedFeature {
  Features bit;
  const char* name;
};
constexpr NamedFeature named_features[] = {{Feature::groups, "groups"},
                                           {Feature::scalar_scales, "scales"},
                                           {Feature::row_scales, "row scales"},
                                           {Feature::w_group_scales, "group scales of w"},
                                           {Feature::bias, "bias"},
                                           {Feature::out_scale, "out_scale"},
                                           {Feature::alpha, "alpha or beta"},
                                           {Feature::addend, "an addend"},
                                           {Feature::gate, "a gate"},
                                           {Feature::k_groups, "groups along K"},
                                           {Feature::accumulate, "adding to out"},
                                           {Feature::finish, "an activation or a residual"}};

Features features_of(const GemmCall& call, const Problem& problem, const GemmLayout& layout) {
  const OperandLayout &x = layout.x, &w = layout.w;
  const auto has = [](bool present, Features feature) { return present ? feature : 0; };
  const auto has_wide_rows = [&](const OperandLayout& operand) {
    return operand.format->has_wide_rows(operand, int(problem.k));
  };
  const bool is_vector = call.options.x_is_vector;
  return has(bool(call.grouping), Feature::groups) |
         has(!is_one(x.scale) || !is_one(w.scale), Feature::scalar_scales) |
         has(x.scale.row_stride || w.scale.row_stride, Feature::row_scales) |
         has(problem.w.scale.kind == ScaleShape::group, Feature::w_group_scales) |
         has(bool(call.epilogue.bias), Feature::bias) | has(!is_one(layout.out_scale), Feature::out_scale) |
         has(!is_one(layout.addend.alpha) || (call.epilogue.addend && !is_one(layout.addend.beta)),
             Feature::alpha) |
         has(bool(call.epilogue.addend), Feature::addend) | has(call.epilogue.gated, Feature::gate) |
         has(problem.out_type == DType::int32, Feature::exact_integers) |
         has(is_vector, Feature::x_is_vector) | has(bool(call.grouping.k_ends), Feature::k_groups) |
         has(call.epilogue.accumulates, Feature::accumulate) |
         has(w.group_scales_for_tma(layout.batches) && x.group_scales_for_tma(layout.batches),
             Feature::group_scales_fit_tma) |
         has(layout.x_scales_for_tma().has_value(), Feature::x_scales_fit_tma) |
         has(is_vector && has_wide_rows(x) && has_wide_rows(w), Feature::wide_loads);
}

bool reads(const OperandTraits& traits, const OperandKind& operand) {
  return traits.format == operand.format->name && traits.variants >> operand.variant & 1 &&
         (traits.decoded || traits.type == operand.type);
}

}  // namespace

double OperandKind::bytes_per_value() const {
  return format->bytes_per_value ? format->bytes_per_value : size_of(type);
}

Workload Workload::of(const GemmCall& call, const Problem& problem, const GemmLayout& layout) {
  const Options& options = call.options;
  const DType input = call.x.data.type;
  const bool decodes_x = layout.x.format->has_coded_scales && !options.x_is_vector;
  return {.x = decodes_x ? OperandKind{&Format::plain(),
                                       int(layout.x.format->decoded_variant(layout, options.batch_invariant)),
                                       Format::decoded_type}
                         : OperandKind{layout.x.format, layout.x.variant, input},
          .w = {layout.w.format, layout.w.variant, call.w.data.type},
          .accumulation = problem.scales_along_k()               ? Accumulation::scaled
                          : is_fp8(input) && !options.fast_accum ? Accumulation::promoted
                                                                 : Accumulation::direct,
          .features = features_of(call, problem, layout),
          .out_type = problem.out_type,
          .addend_type = call.epilogue.addend ? call.epilogue.addend.type : DType::other,
          .batches = int(layout.batches),
          .m = int(layout.m),
          .n = int(problem.n),
          .k = int(call.grouping.k_ends ? ceil_div(problem.k, layout.batches) : problem.k),
          .groups = layout.groups.count,
          .max_sms = options.max_sms,
          // Every tile shape sums K in the same order, so only a split can change a row's bits. Integers
          // never change.
          .may_split_k = !options.batch_invariant || input == DType::int8,
          .decodes_x = decodes_x,
          .cluster = options.cluster.value_or(ClusterShape{0, 0, 0})};
}

bool Workload::is_served_by(const GemmTraits& traits) const {
  // A w that is decoded has its own scales along K, and they decide how its sums are kept.
  const bool sums_so =
      traits.w.decoded ? accumulation != Accumulation::scaled : traits.accumulation == accumulation;
  return sums_so && reads(traits.x, x) && reads(traits.w, w) &&
         !(features & ~(traits.supports | Feature::optional)) && !(traits.demands & ~features) &&
         (traits.out_type == DType::other ? out_type != DType::int8 : traits.out_type == out_type) &&
         (!(features & Feature::addend) || traits.addend_type == addend_type) && n % traits.n_multiple == 0;
}

std::string Workload::str() const {
  constexpr const char* sums[] = {"direct", "promoted", "scaled"};
  std::string asked = text(torch_name(x.type), " x, ", torch_name(w.type), " w with N = ", n, ", ",
                           sums[int(accumulation)], " sums, ", torch_name(out_type), " out");
  for (const auto& [bit, name] : named_features) asked += features & bit ? text(", ", name) : "";
  return addend_type == DType::other ? asked : text(asked, "; the addend is ", torch_name(addend_type));
}

std::string Workload::key() const {
  Workload without_addresses = *this;
  without_addresses.x.format = without_addresses.w.format = nullptr;
  std::string key = text(x.format->name.text, " ", w.format->name.text);
  for (int word : std::bit_cast<std::array<int, sizeof(Workload) / sizeof(int)>>(without_addresses))
    key += " " + std::to_string(word);
  return key;
}

int Workload::w_matrices() const { return batches * std::clamp(groups, 1, m); }

}  // namespace pytk
