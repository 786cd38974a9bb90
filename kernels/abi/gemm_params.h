// The parameters of the GEMM's parts. A kernel's globals hold those of its own parts, and the binding fills
// each by its `kind`; see binding/families/wgmma_params.cpp.
#pragma once

#include <cuda.h>

#include "../gemm/scheduler/stream_k_wave.h"
#include "../gemm/scheduler/tile_order.h"
#include "gemm.h"
#include "k_groups.h"

namespace pytk {

inline constexpr Name wgmma_family{"wgmma"};

// The encodings of createpolicy's results for a whole access.
enum class L2Policy : uint64_t { normal = 0x1000000000000000, evict_first = 0x12f0000000000000 };

// Tile schedulers

struct DenseParams {
  static constexpr Name kind{"dense"}, stream_k_kind{"dense, stream"};
  TileOrder order;
};

// Matrix i of w serves the rows of x up to ends[i].
struct Groups {
  const int32_t* ends;  // null for a dense GEMM
  int64_t stride;
  int count;
  bool zeroes_the_rest;  // rows after the last end are written as zeros, or else left alone
};

struct GroupedParams {
  static constexpr Name kind{"grouped"}, stream_k_kind{"grouped, stream"};
  TileOrder order;
  Groups groups;
};

struct KGroupedParams {
  static constexpr Name kind{"k grouped"}, stream_k_kind{"k groups stream"};
  TileOrder order;
  KGroups groups;
};

template <class Params>
struct WithStreamK : Params {
  static constexpr Name kind = Params::stream_k_kind;
  // No tensor maps, but like them these are kept away from the values that every launch reads.
  struct Maps {
    StreamKWave wave;
    void* workspace;
    uint64_t token;  // what a raised flag holds
    // For Lockstep: a word for each block, and the rounds in which all blocks have a task, or else 0.
    uint32_t* progress;
    int lockstep_waves;
  };
  int whole_waves;  // the wave's `round`
};

// Loaders

struct TmaOperand {
  // TMA fills rows outside a matrix with zeros far more slowly than it loads real ones, so a short last tile
  // has a map with a shorter box. The rest of its stage holds stale values, whose results are never stored.
  struct Maps {
    CUtensorMap whole, edge;
  };
  L2Policy policy;
  int batch_step;  // 0 where one matrix serves every batch, else 1
  // The rows that one block loads of a tile, and the bytes that reach a stage from all who share it.
  int box_rows, stage_bytes;
  // The same for tiles from `last_tile_row` on, or zeros where those are no shorter.
  int edge_box_rows, edge_stage_bytes, last_tile_row;
  uint32_t sharers;  // a bit for each rank that shares the operand with rank 0
};

struct TmaXParams : TmaOperand {
  static constexpr Name kind{"tma x"};
};

struct TmaWParams : TmaOperand {
  static constexpr Name kind{"tma w"};
};

// Main loops

// Scales that change along K. Rows are shifted first: by 7 for block scales, by 0 for group scales.
struct KScales {
  Factors factors;
  int64_t k_stride;
  int row_shift;
};

struct KScalesParams {
  static constexpr Name kind{"k scales"};
  KScales x, w;
  int slabs;  // in all of K
};

// A TMA box of scales starts on a multiple of 16 bytes, so it holds up to this many rows more than the tile.
inline constexpr int scale_box_slack = 4;

struct TmaKScalesParams : KScalesParams {
  static constexpr Name kind{"tma k scales"};
  struct Maps {
    CUtensorMap x;
  };
};

struct GroupScalesParams {
  static constexpr Name kind{"group scales"};
  struct Maps {
    CUtensorMap x, w;
  };
  int x_batch_step, w_batch_step;  // 0 where one matrix of scales serves every batch, else 1
};

// Epilogue steps

// The most that a call's scales and bias need. Rows and columns are the accumulator's.
enum class Scaling : int32_t { none, by_rows, by_columns, with_column_bias };

struct ScaleParams {
  static constexpr Name kind{"scale"};
  Factors x_scale, w_scale, bias, out_scale;
  Scaling scaling;
  bool scales_output;
};

// A matrix with the product's shape.
struct AddendMatrix {
  const void* data;  // null where the call has none
  int64_t batch_stride, row_stride, col_stride;
};

struct AddendParams {
  static constexpr Name kind{"addend"};
  AddendMatrix c;
  Factors alpha, beta;
};

// A warp stores its 16 accumulator rows in chunks of this many columns, which make at most 2 KB.
PYTK_SHARED constexpr int chunk_width(int accumulator_cols, int element_bytes) {
  return accumulator_cols < 32 ? 16 : accumulator_cols < 64 || element_bytes == 4 ? 32 : 64;
}

struct StoreParams {
  static constexpr Name kind{"store"};
  struct Maps {
    CUtensorMap out;  // set only where tma_cols is not 0
  };
  Output out;
  L2Policy policy;
  int rows;
  int tma_cols;    // TMA may store chunks that end at or before this column
  int batch_step;  // 0 where all groups share one output matrix, else 1
};

}  // namespace pytk
