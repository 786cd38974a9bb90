// One value of each of several types. An empty type takes no room, where shared memory has none to spare.
// [[no_unique_address]] would do that too, but nvcc 13.0 then lays a struct out differently on the device and
// on the host.
#pragma once

#include <algorithm>
#include <tuple>

#include "../abi/common.h"

namespace pytk {

template <int Index, class... Types>
using nth_type = std::tuple_element_t<Index, std::tuple<Types...>>;

// The last type comes first, and so is aligned as the whole is. Index -1 gives the end.
template <class... Types>
constexpr int pack_offset(int index) {
  constexpr int sizes[] = {(std::is_empty_v<Types> ? 0 : int(sizeof(Types)))...};
  constexpr int alignments[] = {int(alignof(Types))...};
  int at = 0;
  for (int i = sizeof...(Types) - 1; i >= 0; at += sizes[i--]) {
    at = ceil_div(at, alignments[i]) * alignments[i];
    if (i == index) break;
  }
  return at;
}

template <class... Types>
struct alignas(std::max({alignof(Types)...})) Pack {
  template <int Index>
  static constexpr int offset = pack_offset<Types...>(Index);

  char bytes[std::max(1, pack_offset<Types...>(-1))];

  template <int Index>
  PYTK_DEVICE auto& get() {
    return *reinterpret_cast<nth_type<Index, Types...>*>(bytes + offset<Index>);
  }
  template <int Index>
  PYTK_DEVICE auto& get() const {
    return *reinterpret_cast<const nth_type<Index, Types...>*>(bytes + offset<Index>);
  }
};

}  // namespace pytk
