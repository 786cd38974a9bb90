// A mixture-of-experts layer as a list of launches. pytk/_moe has checked its arguments.
#pragma once

#include "abi/moe.h"
#include "binding/call/product.h"
#include "binding/planner/launcher.h"

namespace pytk {

enum class MoePath {
  few_tokens,  // two launches, and no sort
  skinny,      // 4-bit weights times bundles of a few rows, with no wgmma
  gathered,    // the first GEMM gathers its rows, and its epilogue activates and quantises
  fused,       // the same epilogue, on rows that have been copied into order
  general,     // a kernel of its own activates and quantises, so that any GEMM will do
};

struct MoeCall {
  Tensor x, ids, weights, map, out;
  Product first, second;  // each has every expert's w and bias
  ActivationChoice activation;
  std::optional<MoePath> path;  // for tests and tools

  int tokens() const { return int(x.sizes[0]); }
  int top_k() const { return int(ids.sizes[1]); }
  int pairs() const { return tokens() * top_k(); }
  int experts() const { return int(first.call.w.data.sizes[0]); }
  int id_count() const { return map ? int(map.sizes[0]) : experts(); }
  Choices choices() const;
  // Those that have an expert here, and the experts that they use, if every id is equally likely.
  double expected_pairs() const;
  double expected_experts() const;
};

// A grouped GEMM that is checked and laid out, apart from its output.
struct ProductLayout {
  GemmLayout layout;
  Workload work;

  // `scales` are x's, where it is quantised. With no `x`, the layout is good for w alone.
  ProductLayout(const MoeCall& moe, const Product& product, const Tensor& x = {}, const Tensor& scales = {},
                const Tensor& ends = {});
};

bool few_tokens_serves(const MoeCall& moe);
void run_few_tokens(const MoeCall& moe, Launcher& launcher);

bool skinny_serves(const MoeCall& moe);
void run_skinny(const MoeCall& moe, Launcher& launcher);

bool sorted_serves(const MoeCall& moe, MoePath path);
void run_sorted(const MoeCall& moe, MoePath path, Launcher& launcher);

MoePath choose_path(const MoeCall& moe, const Machine& machine);
void run_moe(const MoeCall& moe, MoePath path, Launcher& launcher);

}  // namespace pytk
