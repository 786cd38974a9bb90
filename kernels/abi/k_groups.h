// Groups of rows, laid out along K for a weight gradient.
//
// Once rows are transposed they run along K, which is multiplied 128 at a time. So each group starts a slab
// of its own and is padded with zeros. Its place follows from its own first row, with no sum over the groups
// before it:
//
//     rows    | 0: 200 | 1: 0 | 2: 100 | the rest: 30 |
//     slabs   | 0 0    | 1    | 2 -    | the rest     |
#pragma once

#include "common.h"

namespace pytk {

struct KGroup {
  int index, begin, end;  // the last two count rows

  PYTK_SHARED int first_slab() const { return begin / scale_group + index; }
  // An empty group has a slab of zeros, so that its product is written like any other.
  PYTK_SHARED int slabs() const { return end > begin ? ceil_div(end - begin, scale_group) : 1; }
};

struct KGroups {
  const int32_t* ends;  // null where there are no groups; they must not fall
  int count, rows;

#ifdef __CUDACC__
  // Group `count` is the rows after the last end.
  PYTK_DEVICE KGroup operator[](int index) const {
    const int before = index > 0 ? __ldcg(ends + index - 1) : 0,
              end = index < count ? __ldcg(ends + index) : rows;
    const int begin = min(max(before, 0), rows);
    return {index, begin, min(max(end, begin), rows)};
  }
#endif
};

}  // namespace pytk
