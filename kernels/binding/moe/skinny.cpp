// The host's half of moe/skinny_experts.cuh.
#include "binding/families/skinny.h"

#include <algorithm>
#include <bit>

#include "binding/errors.h"
#include "binding/formats/format.h"
#include "binding/moe/sorting.h"

namespace pytk {
namespace {

void run_product(const MoeCall& moe, bool is_down, const Sorting& sorting, const Tensor& from,
                 const Tensor& to, Launcher& launcher) {
  const Product& product = is_down ? moe.second : moe.first;
  const GemmLayout layout = ProductLayout(moe, product).layout;
  // A warp with less than this much of K spends too long on its start and on its team's sum.
  constexpr int least_k = 512;
  const int team = int(std::bit_floor<unsigned>(std::clamp(product.k / least_k, 1, bundle_warps)));
  SkinnyExpertsGlobals globals{skinny_operands(layout, product.n, product.k),
                               sorting.tables.bundles,
                               is_down ? nullptr : sorting.tables.token_of_row,
                               is_down ? ActivationChoice{} : moe.activation,
                               Divisor::of(team),
                               bundle_warps / team};
  globals.x = {reinterpret_cast<const uint8_t*>(from.data), 0, from.strides[0] * size_of(from.type)};
  globals.out = output_of(to);
  const int across = ceil_div(product.n, globals.teams * team_pieces * piece_rows);
  launcher.kernel(text("bundles_", layout.w.format->name.text, "_", torch_name(moe.x.type)),
                  {across, 1, true, 0, 0, sorting.tables.most_bundles}, &globals);
}

}  // namespace

bool skinny_serves(const MoeCall& moe) {
  const auto serves = [](const Product& product) {
    return product.call.w.format->has_coded_scales && product.quantizing == Quantizing::none &&
           product.k % piece_rows == 0;
  };
  // A grid has a row of blocks for each bundle.
  constexpr int most_pairs = 65535;
  return moe.pairs() <= most_pairs && as_matrix(moe.x).aligned && serves(moe.first) && serves(moe.second);
}

void run_skinny(const MoeCall& moe, Launcher& launcher) {
  Sorting sorting(moe, launcher, 1, true);
  sorting.list_bundles();
  const Tensor hidden = launcher.matrix(sorting.rows, moe.second.k, moe.x.type),
               results = launcher.matrix(sorting.rows, moe.second.n, moe.x.type);
  sorting.sort();
  run_product(moe, false, sorting, moe.x, hidden, launcher);
  run_product(moe, true, sorting, hidden, results, launcher);
  sorting.combine(results);
}

}  // namespace pytk
