#include "binding/moe/sorting.h"

#include <algorithm>

#include "binding/errors.h"

namespace pytk {

Sorting::Sorting(const MoeCall& moe, Launcher& launcher, int padding, bool lists_tokens)
    : rows(moe.pairs() + std::min(moe.pairs(), moe.experts()) * (padding - 1)),
      moe_(moe),
      launcher_(launcher) {
  tables = {moe.choices(), padding, take(moe.experts()), take(moe.pairs()),
            lists_tokens ? take(rows) : nullptr};
}

int32_t* Sorting::take(int64_t count) const {
  return reinterpret_cast<int32_t*>(launcher_.matrix(1, count, DType::int32).data);
}

void Sorting::list_bundles() {
  // An expert's first row starts a bundle, and it takes a whole bundle more to start another.
  const int used = std::min(moe_.pairs(), moe_.experts());
  tables.most_bundles = used + (moe_.pairs() - used) / bundle_rows;
  tables.bundles = reinterpret_cast<Bundle*>(take(tables.most_bundles * sizeof(Bundle) / sizeof(int32_t)));
}

void Sorting::sort(bool follows_quantizer) const {
  SortGlobals globals = tables;
  globals.follows_quantizer = follows_quantizer;
  const int blocks = std::min(max_cluster_size, ceil_div(moe_.pairs(), sort_threads));
  launcher_.kernel("sort_pairs", {blocks, blocks, true, 0, int(2 * moe_.experts() * sizeof(int))}, &globals);
}

void Sorting::combine(const Tensor& results) const {
  const int cols = moe_.second.n;
  const CombineGlobals globals{tables.choices, tables.row_of_pair, as_matrix(results), as_matrix(moe_.out),
                               cols};
  launcher_.kernel(text("combine_rows_", torch_name(moe_.x.type)),
                   {moe_.tokens(), 1, true, 0, 0, ceil_div(cols, combine_threads * packet_cols)}, &globals);
}

}  // namespace pytk
