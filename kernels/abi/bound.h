// How a user's template describes its globals, so that the binding can fill them in.
#pragma once

#include "common.h"

namespace pytk {

// A tensor map inside a ThunderKittens `gl`. Offsets count bytes from the start of the member.
struct BoundMap {
  int offset;
  int axis;  // the dimension that a tile's rows run along, or -1 for a vector
  int rows, cols, swizzle_bytes;
};

struct BoundMember {
  enum Kind { tensor, real, integer, unsigned_integer, flag };
  static constexpr int most_maps = 8;

  char name[64];
  int offset, bytes;
  Kind kind;
  // The rest describes a tensor. Its dimensions are batch, depth, rows and columns.
  DType type;
  int data_offset;
  int sizes[4];  // -1 where the size is a run-time value, which is stored at size_offsets
  int size_offsets[4];
  int map_count;
  BoundMap maps[most_maps];
};

// The most that a kernel's parameters may take.
inline constexpr int max_globals_bytes = 32764;

struct BoundGlobals {
  int bytes, cluster_size, member_count;
  bool overlaps_previous;  // its driver waits for the previous kernel itself
};

}  // namespace pytk
