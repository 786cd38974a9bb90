// The first and last launches of a path that sorts: the pairs go into rows by expert, and their results come
// back to the tokens.
#pragma once

#include "binding/moe/layer.h"

namespace pytk {

// Its tables lie in the workspace.
class Sorting {
 public:
  // Each expert gets a multiple of `padding` rows.
  Sorting(const MoeCall& moe, Launcher& launcher, int padding, bool lists_tokens);

  // Makes the sort also divide each expert's rows into bundles.
  void list_bundles();
  void sort(bool follows_quantizer = false) const;
  // `results` has a row for each of the sort's.
  void combine(const Tensor& results) const;

  const int rows;  // at most
  SortGlobals tables;

 private:
  int32_t* take(int64_t count) const;

  const MoeCall& moe_;
  Launcher& launcher_;
};

}  // namespace pytk
