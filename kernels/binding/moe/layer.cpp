#include "binding/moe/layer.h"

#include <cmath>

#include "binding/errors.h"
#include "binding/formats/format.h"

namespace pytk {

Choices MoeCall::choices() const {
  return {.ids = ids.data,
          .token_stride = ids.strides[0],
          .slot_stride = ids.strides[1],
          .ids_are_wide = ids.type != DType::int32,
          .map = map ? reinterpret_cast<const int32_t*>(map.data) : nullptr,
          .map_stride = map ? map.strides[0] : 0,
          .id_count = id_count(),
          .experts = experts(),
          .pairs = pairs(),
          .top_k = Divisor::of(top_k()),
          .weights = {.data = weights.data,
                      .batch_stride = weights.strides[0],
                      .row_stride = weights.strides[1],
                      .type = weights.type}};
}

double MoeCall::expected_pairs() const {
  return double(pairs()) * std::min(experts(), id_count()) / id_count();
}

double MoeCall::expected_experts() const {
  return experts() * (1 - std::pow(1 - std::min(1., double(top_k()) / id_count()), tokens()));
}

ProductLayout::ProductLayout(const MoeCall& moe, const Product& product, const Tensor& x,
                             const Tensor& scales, const Tensor& ends) {
  GemmCall call = product.call;
  call.x.data = x ? x
                  : view_of(Launcher::anywhere, product.x_type(moe.x.type), {moe.pairs(), product.padded_k()},
                            {row_padding, 1});
  call.x.scale = {scales, 1, bool(scales)};
  call.grouping.offsets = view_of(ends ? ends.data : Launcher::anywhere, DType::int32, {moe.experts()}, {1});
  call.x.data.place = call.x.scale.tensor.place = call.grouping.offsets.place = moe.x.place;
  call.epilogue.out_dtype = moe.x.type;
  // The sort leaves an expert's rows in any order, and split-K adds in an order that follows a row's place.
  call.options.batch_invariant = true;
  const Problem problem = check_gemm(call);
  layout = lay_out(call, problem);
  layout.groups.zeroes_the_rest = false;
  work = Workload::of(call, problem, layout);
  // Each row of tiles decodes such weights again, so it matters whether an expert's rows fit in one.
  if (call.w.format->has_coded_scales) work.routed_rows = int(std::ceil(moe.expected_pairs()));
}

MoePath choose_path(const MoeCall& moe, const Machine& machine) {
  const auto serves = [&](MoePath path) {
    if (path == MoePath::few_tokens) return few_tokens_serves(moe);
    return path == MoePath::skinny ? skinny_serves(moe) : sorted_serves(moe, path);
  };
  if (moe.path && !serves(*moe.path)) fail<ValueError>("that path does not serve this call");
  if (moe.path) return *moe.path;
  const double used = moe.expected_experts(), pairs = moe.expected_pairs();
  const auto bytes_of = [&](const Product& product) {
    const Operand& w = product.call.w;
    return OperandKind{w.format, 0, w.data.type}.bytes_per_value() * product.n * product.k;
  };
  // With no sort, an expert is read again for each of its tokens. That must cost less than the launches
  // saved. The skinny path also reads faster, which repays its launches from about 100 MB.
  constexpr double saved_us = 10, most_unsorted_bytes = 100e6;
  const double expert_bytes = bytes_of(moe.first) + bytes_of(moe.second);
  const bool may_skip_sort =
      (pairs - used) * expert_bytes / machine.bytes_per_us < saved_us && serves(MoePath::few_tokens);
  // With more rows than this, many experts need a second bundle, and wgmma is faster.
  const bool suits_skinny = pairs < 0.75 * bundle_rows * used && serves(MoePath::skinny);
  if (may_skip_sort && !(suits_skinny && pairs * expert_bytes > most_unsorted_bytes))
    return MoePath::few_tokens;
  if (suits_skinny) return MoePath::skinny;
  // The fused epilogue has only the widest tile. Narrow ones fill the card sooner, and read weights 3%
  // faster.
  const int tile_cols = ceil_div(moe.first.n, 2 * scale_group);
  if (pairs < 16 * used || std::max(used, pairs / 128) * tile_cols < 0.7 * machine.sms)
    return MoePath::general;
  // A row is gathered again for each column of tiles. That is hidden while the weights' bytes set the pace.
  const bool gathers = tile_cols <= (pairs < 96 * used ? 8 : 2);
  return gathers && serves(MoePath::gathered) ? MoePath::gathered
         : serves(MoePath::fused)             ? MoePath::fused
                                              : MoePath::general;
}

void run_moe(const MoeCall& moe, MoePath path, Launcher& launcher) {
  if (path == MoePath::few_tokens) return run_few_tokens(moe, launcher);
  if (path == MoePath::skinny) return run_skinny(moe, launcher);
  run_sorted(moe, path, launcher);
}

}  // namespace pytk
