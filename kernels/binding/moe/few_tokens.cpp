// The host's half of moe/few_tokens.cuh.
#include <algorithm>

#include "binding/errors.h"
#include "binding/formats/format.h"
#include "binding/moe/layer.h"

namespace pytk {
namespace {

// How a product's kernel divides K, and holds its vectors.
struct Turns {
  int count, padded_k;
  int64_t shared_bytes;

  Turns(const MoeCall& moe, const Product& product, int vectors) {
    const DType type = product.x_type(moe.x.type);
    constexpr int group_bytes = 2 * scale_group + sizeof(float);
    const int turn_k = strip_turn_k(product.call.w.format->has_coded_scales, type);
    count = ceil_div(product.k, turn_k), padded_k = count * turn_k;
    shared_bytes = int64_t{vectors} * (padded_k / scale_group) * group_bytes;
  }
};

void run_product(const MoeCall& moe, bool is_down, const Tensor& from, const Tensor& to, Launcher& launcher) {
  const Product& product = is_down ? moe.second : moe.first;
  const GemmLayout layout = ProductLayout(moe, product).layout;
  const Turns turns(moe, product, is_down ? moe.top_k() : 1);
  const int strips = is_down ? moe.top_k() : moe.activation.is_gated() ? 2 : 1;
  const int across = int(to.sizes[1]) / strip_rows, down = int(to.sizes[0]);
  // As many warps as the card holds at once, and no more than end their turns together. The first product has
  // few strips in a block, and measured faster with four warps to each even where they must queue.
  const int64_t room = int64_t{launcher.machine.sms} * few_tokens_warps / (int64_t{across} * down * strips);
  const int most = int(std::clamp<int64_t>(room, is_down ? 1 : 4, few_tokens_warps / strips)),
            warps = ceil_div(turns.count, ceil_div(turns.count, most));
  FewTokensGlobals globals{.choices = moe.choices(),
                           .is_down = is_down,
                           .from = as_matrix(from),
                           .to = {to.data, 0, to.strides[0], to.strides[1], to.type},
                           .quantizing = product.quantizing,
                           .activation = moe.activation,
                           .codes = layout.w.data.in_bytes(),
                           .block_scales = layout.w.k_scales,
                           .row_scales = layout.w.scale,
                           .bias = layout.bias,
                           .decoding_factor = layout.x.scale.value,
                           .n = product.n,
                           .k = product.k,
                           .turns = turns.count,
                           .strips = strips,
                           .warps_per_strip = Divisor::of(warps),
                           .vector_packets = Divisor::of(turns.padded_k / packet_cols)};
  const Format& format = *layout.w.format;
  if (format.has_coded_scales) globals.coded_scales = layout.w.coded_scales.in_bytes();
  launcher.kernel(
      text("few_tokens_", format.has_coded_scales ? format.name.text : torch_name(layout.w.data.type), "_",
           torch_name(moe.x.type)),
      {across, 1, true, 32 * warps * strips, int(turns.shared_bytes), down}, &globals);
}

}  // namespace

bool few_tokens_serves(const MoeCall& moe) {
  const auto serves = [&](const Product& product, int vectors) {
    const Tensor& w = product.call.w.data;
    return product.k % strip_rows == 0 && w.strides[-1] == 1 &&
           Turns(moe, product, vectors).shared_bytes <= few_tokens_most_bytes;
  };
  constexpr int most_pairs = 256;
  return moe.pairs() <= most_pairs && as_matrix(moe.x).aligned && moe.top_k() <= few_tokens_warps &&
         serves(moe.first, 1) && serves(moe.second, moe.top_k());
}

void run_few_tokens(const MoeCall& moe, Launcher& launcher) {
  const Tensor hidden = launcher.matrix(moe.pairs(), moe.second.k, moe.x.type);
  run_product(moe, false, moe.x, hidden, launcher);
  run_product(moe, true, hidden, moe.out, launcher);
}

}  // namespace pytk
