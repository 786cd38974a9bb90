// What a GEMM kernel of any family tells the binding about itself, and what all of its parts are told.
#pragma once

#include <cstring>

#include "common.h"
#include "divisor.h"

namespace pytk {

// K is loaded and multiplied in slabs of this many bytes: the width of the widest shared-memory swizzle.
inline constexpr int slab_bytes = 128;

// The most columns of one wgmma, which is also the most rows of one TMA box.
inline constexpr int max_wgmma_cols = 256;

inline constexpr int max_cluster_size = 8;

// A gated w holds its gate rows and then its up rows. They are loaded this many of each in turn, which puts
// the gate and the up value of each output into one thread's registers.
inline constexpr int gate_run = 8;

// ThunderKittens' driver runs these. Its semaphores' counts are fixed, so at most two blocks can multicast.
PYTK_SHARED constexpr bool is_small_tile(int tile_m, int tile_n) { return tile_m * tile_n <= 64 * 64; }

// Of a family, a format or a part's parameters. The binding finds its own half of each by this name.
struct Name {
  char text[16];
  bool operator==(const Name& other) const { return std::memcmp(text, other.text, sizeof text) == 0; }
};

// What a call may ask of a kernel beyond a plain product, as bits.
using Features = uint32_t;
struct Feature {
  enum : Features {
    groups = 1 << 0,
    scalar_scales = 1 << 1,   // x or w has a scale that does not change along K
    row_scales = 1 << 2,      // and it differs from row to row
    w_group_scales = 1 << 3,  // each row of w has its own scales along K
    bias = 1 << 4,
    out_scale = 1 << 5,
    alpha = 1 << 6,  // alpha or beta is not 1
    addend = 1 << 7,
    gate = 1 << 8,
    exact_integers = 1 << 9,
    x_is_vector = 1 << 10,
    gathered_x = 1 << 13,     // a table says which row of x each row of the product takes
    quantized_out = 1 << 14,  // the output gets group scales
    finish = 1 << 15,         // an activation with no gate, a residual, or both
    k_groups = 1 << 16,       // each batch takes its own range of K
    accumulate = 1 << 17,     // the product is added to the output
    // These only say what the call's layout allows, so a kernel may ignore them.
    x_scales_fit_tma = 1 << 11,
    wide_loads = 1 << 12,            // 4-bit rows can be read 16 bytes at a time
    group_scales_fit_tma = 1 << 18,  // those of both operands
    optional = x_scales_fit_tma | wide_loads | group_scales_fit_tma,
  };
};

enum class Accumulation : int32_t { direct, promoted, scaled };

// The format whose bytes the tensor cores take as they are, and its variants.
inline constexpr Name plain_format{"plain"};
// Only an x that pytk has decoded itself is `by_words`, with K in that KOrder.
enum class PlainVariant : int32_t { k_major, transposed, by_words };

template <class... Variants>
constexpr uint32_t variant_bits(Variants... variants) {
  return ((1u << int(variants)) | ...);
}

struct OperandTraits {
  Name format;
  uint32_t variants;  // a bit for each of the format's layouts that the kernel reads
  DType type;         // as the tensor cores get it
  bool decoded;       // threads turn it into that type
  bool multicasts;    // blocks of a cluster can share its loads
};

// Where one part's parameters and tensor maps lie in the kernel's globals.
struct PartParams {
  Name kind;
  uint16_t offset, maps_offset;
};

struct GemmTraits {
  Name family;
  OperandTraits x, w;
  Accumulation accumulation = Accumulation::direct;
  // It serves a call that has no feature outside the first, and every feature of the second.
  Features supports, demands;
  DType out_type = DType::other, addend_type = DType::other;  // `other` where the call chooses
  int n_multiple = 1;
  int tile_m, tile_n, tile_k, stages, stage_bytes;

  // The rest describes a kernel that is built from parts.
  static constexpr int most_parts = 10, most_globals_bytes = 4096;
  bool swapped;     // w is wgmma's 64-row operand
  bool frees_late;  // wgmma runs on while the next stage is prepared
  bool splits_k, streams_k, keeps_lockstep;
  int globals_bytes, part_count;
  PartParams parts[most_parts];

  int accumulator_rows() const { return swapped ? tile_n : tile_m; }
  int accumulator_cols() const { return swapped ? tile_m : tile_n; }
};

// A cluster's blocks either form a grid, sharing w along M and x along N, or all split K.
struct ClusterShape {
  int m = 1, n = 1, k = 1;
  PYTK_SHARED int size() const { return m * n * k; }
  PYTK_SHARED bool multicasts() const { return m + n > 2; }
  bool operator==(const ClusterShape&) const = default;
};

// Of a block in its cluster's grid. Ranks run down first.
struct GridPosition {
  int down, across;
};

struct Cluster : ClusterShape {
  Divisor blocks, rows;

  static Cluster of(ClusterShape shape) { return {shape, Divisor::of(shape.size()), Divisor::of(shape.m)}; }

  PYTK_SHARED GridPosition position(int rank) const {
    int down = k > 1 ? 0 : rank;
    const int across = rows.split(down);
    return {down, across};
  }
};

// The parameters that all parts share.
struct GemmShape {
  static constexpr Name kind{"shape"};
  int m, n;
  Cluster cluster;
};

// One tile and one range of K, which a block takes at a time. Rows and columns count elements.
struct Task {
  int batch;  // in a grouped GEMM, the group
  int row, col, end_row;
  int k_begin, k_iters;  // in stages; k_iters is 0 when no work is left
  bool blank;            // its rows belong to no group, and are stored as zeros
};

}  // namespace pytk
