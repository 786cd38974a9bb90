// The host's half of moe/few_tokens.cuh.
#include <algorithm>

#include "binding/errors.h"
#include "binding/families/strips.h"
#include "binding/formats/format.h"
#include "binding/moe/layer.h"

namespace pytk {
namespace {

Turns turns_of(const MoeCall& moe, const Product& product, int vectors) {
  return {*product.call.w.format, product.x_type(moe.x.type), product.k, vectors};
}

void run_product(const MoeCall& moe, bool is_down, const Tensor& from, const Tensor& to, Launcher& launcher) {
  const Product& product = is_down ? moe.second : moe.first;
  const GemmLayout layout = ProductLayout(moe, product).layout;
  const Turns turns = turns_of(moe, product, is_down ? moe.top_k() : 1);
  const int strips = is_down ? moe.top_k() : moe.activation.is_gated() ? 2 : 1;
  const int across = int(to.sizes[1]) / strip_rows, down = int(to.sizes[0]);
  // As many warps as the card holds at once, and no more than end their turns together. The first product has
  // few strips in a block, and measured faster with four warps to each even where they must queue.
  const int64_t room = int64_t{launcher.machine.sms} * most_strip_warps / (int64_t{across} * down * strips);
  const int warps = turns.warps(std::clamp<int64_t>(room, is_down ? 1 : 4, most_strip_warps / strips));
  FewTokensGlobals globals{strip_globals(layout, product.n, product.k, turns, warps),
                           moe.choices(),
                           is_down,
                           moe.activation,
                           layout.x.scale.value,
                           strips};
  globals.from = as_matrix(from), globals.quantizing = product.quantizing, globals.to = output_of(to);
  const Format& format = *layout.w.format;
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
           turns_of(moe, product, vectors).shared_bytes <= most_vector_bytes;
  };
  constexpr int most_pairs = 256;
  return moe.pairs() <= most_pairs && as_matrix(moe.x).aligned && moe.top_k() <= most_strip_warps &&
         serves(moe.first, 1) && serves(moe.second, moe.top_k());
}

void run_few_tokens(const MoeCall& moe, Launcher& launcher) {
  const Tensor hidden = launcher.matrix(moe.pairs(), moe.second.k, moe.x.type);
  run_product(moe, false, moe.x, hidden, launcher);
  run_product(moe, true, hidden, moe.out, launcher);
}

}  // namespace pytk
