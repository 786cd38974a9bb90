// The one place that reads the router's ids, so that no id can lead outside a tensor.
#pragma once

#include "../abi/moe.h"

namespace pytk {

// A kernel that has not yet waited for the one before it reads `Early`, past L1, which may still hold an
// earlier call's values.
template <bool Early, class T>
PYTK_DEVICE T load_fresh(const T* from) {
  return Early ? __ldcg(from) : __ldca(from);
}

// It gives the local experts of several pairs, or -1, with all their loads in flight together.
template <bool Early, int Count>
PYTK_DEVICE void find_experts(int (&experts)[Count], const Choices& choices, int first_pair, int step) {
  const auto find_as = [&]<class Id>(const Id* data) {
    Id ids[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      int slot = first_pair + i * step;
      const bool exists = slot < choices.pairs;
      const int token = choices.top_k.split(slot);
      ids[i] =
          exists ? load_fresh<Early>(data + token * choices.token_stride + slot * choices.slot_stride) : -1;
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) experts[i] = ids[i] >= 0 && ids[i] < choices.id_count ? int(ids[i]) : -1;
  };
  if (choices.ids_are_wide) {
    find_as(static_cast<const int64_t*>(choices.ids));
  } else {
    find_as(static_cast<const int32_t*>(choices.ids));
  }
  if (!choices.map) return;
#pragma unroll
  for (int& expert : experts)
    expert = expert < 0 ? -1 : load_fresh<Early>(choices.map + expert * choices.map_stride);
#pragma unroll
  for (int& expert : experts) expert = unsigned(expert) < unsigned(choices.experts) ? expert : -1;
}

}  // namespace pytk
