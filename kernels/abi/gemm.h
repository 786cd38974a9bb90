// What a GEMM kernel tells the binding about itself, and the globals it gets back.
#pragma once

#include <cuda.h>

#include "../schedule/dense.h"
#include "common.h"

namespace pytk {

// K is loaded and multiplied in slabs of this many bytes: the width of the widest shared-memory swizzle.
inline constexpr int slab_bytes = 128;

// A warp stores its 16 accumulator rows in chunks of this many columns, which make at most 2 KB.
PYTK_SHARED constexpr int chunk_width(int accumulator_cols, int element_bytes) {
  return accumulator_cols < 32 ? 16 : accumulator_cols < 64 || element_bytes == 4 ? 32 : 64;
}

// ThunderKittens' driver runs these. Its semaphores' counts are fixed, which allows no more than a pair to
// share.
PYTK_SHARED constexpr bool is_small_tile(int tile_m, int tile_n) { return tile_m * tile_n <= 64 * 64; }

// The most columns of one wgmma, and the most rows of one box of the copy engine. A taller tile takes two
// wgmma for each step, and runs only where blocks share the loading of x, so it never splits K.
inline constexpr int max_piece = 256;

enum class Accumulation : int32_t { direct, promoted, scaled };

enum class Nvfp4Operands : int32_t { none, w, both };

// The encodings of createpolicy's results for a whole access.
enum class L2Policy : uint64_t { normal = 0x1000000000000000, evict_first = 0x12f0000000000000 };

// What a plan's epilogue fixes. The built-in one takes any output type, and no C.
struct FusedTraits {
  DType out_type = DType::other, c_type = DType::other;
  bool gated = false;
};

struct GemmTraits {
  DType x_type, w_type;  // as wgmma gets them
  Nvfp4Operands nvfp4;
  Accumulation accumulation;
  int tile_m, tile_n, tile_k, stages;
  bool swapped;        // w is wgmma's 64-row operand
  bool w_transposed;   // w is stored [K, N]
  bool frees_late;     // wgmma runs on while the next stage is prepared
  bool permutes_k;     // a packed x is decoded in the order of w's plain rows
  bool copies_scales;  // the copy engine fetches x's group scales
  bool scalars_only;   // it takes no bias, and no scale for each row
  FusedTraits fused;
};

struct Output {
  void* data;
  int64_t batch_stride, row_stride, col_stride;  // in elements
  DType type;
  int tma_cols;  // the copy engine may store chunks that end at or before this column
};

struct Input {
  L2Policy policy;
  int batch_step;  // 0 where one matrix serves every batch, else 1
  // Of a dense operand: the rows that one block loads of a tile, and the same for a last tile that is short.
  int box_rows, edge_box_rows;
  int last_tile_row, edge_bytes_saved;
  uint32_t sharers;  // a bit for each rank that shares the operand with rank 0
};

// The copy engine fills rows outside a matrix with zeros far more slowly than it loads real ones, so a short
// last tile has a map with a shorter box. The rest of its stage holds stale values, whose results are never
// stored.
struct InputMaps {
  CUtensorMap whole, edge;
};

// Scales that change along K. Rows are shifted first: by 7 for blocks, by 0 for groups.
struct GroupFactors {
  Factors factors;
  int64_t k_stride;
  int row_shift;
};

// A box of scales starts on a multiple of 16 bytes, so it holds up to this many rows more than the tile.
inline constexpr int scale_box_slack = 4;

// In a grouped GEMM, matrix i of w serves the rows of x up to ends[i].
struct Groups {
  const int32_t* ends;  // null for a dense GEMM
  int64_t stride;
  int count;
  bool zeroes_the_rest;  // rows after the last end are written as zeros, or else left alone
};

// A block's task, in elements.
struct TileWork {
  int batch, row, col, end_row;
  int k_begin, k_iters;  // in stages
  bool blank;            // its rows belong to no group
};

// The most that the epilogue must apply. Rows and columns are the accumulator's.
enum class Adjustment : int32_t { none, by_rows, by_columns, with_column_bias };

struct GemmGlobals {
  InputMaps x_maps, w_maps;
  CUtensorMap out_map;       // set only where out.tma_cols is not 0
  CUtensorMap x_groups_map;  // set only for a kernel that copies scales
  Input x, w;
  Output out;
  L2Policy out_policy;
  Factors x_scale, w_scale, bias, out_scale;
  GroupFactors x_groups, w_groups;
  DenseSchedule schedule;
  Groups groups;
  int m, n, k_groups;
  Adjustment adjustment;
  bool scales_output;
  int stage_bytes;  // what the copy engine delivers to a stage
};

}  // namespace pytk
