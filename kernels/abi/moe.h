// The globals of the kernels that make up a mixture-of-experts layer, and its first GEMM's own parameters.
//
// A pair is a token and one of its choices, numbered token * top_k + slot.
#pragma once

#include "strips.h"

namespace pytk {

struct ActivationChoice {
  ActivationKind kind;
  bool interleaved;  // gate and up values take turns; otherwise all of the gate's come first

  PYTK_SHARED bool is_gated() const { return has_gate(kind); }
};

// The sort counts in shared memory.
inline constexpr int max_experts = 16384;
// This leaves room in 32 bits for the rows that pad each expert's.
inline constexpr int max_pairs = 1 << 30;

struct Choices {
  const void* ids;
  int64_t token_stride, slot_stride;
  bool ids_are_wide;   // int64, or else int32
  const int32_t* map;  // from an id to a local expert; null where ids are local
  int64_t map_stride;
  int id_count, experts, pairs;
  Divisor top_k;
  Factors weights;  // a batch for each token, and a row for each slot
};

inline constexpr int sort_threads = 1024;

// Up to this many of one expert's rows, which share a read of its weights on the skinny path. With 32,
// an SM has registers for fewer warps, and experts with a few rows take 5% longer.
inline constexpr int bundle_rows = 24;
struct alignas(16) Bundle {
  int expert, first_row, rows, unused;
};

struct SortGlobals {
  Choices choices;
  int padding;            // each expert gets a multiple of this many rows, a power of two
  int32_t* ends;          // of each expert's rows
  int32_t* row_of_pair;   // -1 for a pair that has no expert here
  int32_t* token_of_row;  // or null; rows past the last end are left alone
  Bundle* bundles;        // or null; those after the last have no rows
  int most_bundles;
  // The previous kernel is the layer's own quantiser, which the sort need not wait for until its end.
  bool follows_quantizer;
};

// The start of the weights that the next GEMM reads, for L2 to fetch while device memory would stand idle.
struct EarlyWeights {
  const char* data;
  int64_t expert_stride, expert_bytes;
  int blocks, block_bytes;  // that ask for them, before those that take rows
};

// Each row of `from` is activated, quantised, and stored in `to`.
struct RowsGlobals {
  StridedMatrices from;
  // The rows of `to` for each token, or -1. Where it is null, rows are sorted already and keep their place.
  const int32_t* row_of_pair;
  int top_k;
  const int32_t* ends;
  int experts;
  EarlyWeights early;
  ActivationChoice activation;
  int cols;  // of `to`, before its padding
  StridedMatrices to, scales;
  Quantizing quantizing;
};

inline constexpr int combine_threads = 128;

struct CombineGlobals {
  Choices choices;
  const int32_t* row_of_pair;
  StridedMatrices rows;  // padded to whole packets
  StridedMatrices out;
  int cols;
};

// The vectors are a row for each token and the results one for each pair, or in the second product the
// reverse.
struct FewTokensGlobals : StripGlobals {
  Choices choices;
  bool is_down;  // the second product, or else the first
  ActivationChoice activation;
  float decoding_factor;
  int strips;  // in a block
};

// A block's warps form teams, each for a few pieces of w. Each warp has a ring of stages.
inline constexpr int bundle_warps = 4, team_pieces = 4, bundle_ring_bytes = 14 * 1024;

// `out` has a row for each of the sort's, and x's type.
struct SkinnyExpertsGlobals : SkinnyOperands {
  const Bundle* bundles;
  const int32_t* token_of_row;  // null in the second product, whose x is sorted
  ActivationChoice activation;
  Divisor team_warps;
  int teams;  // in a block
};

inline constexpr int top_k_warps = 4;

struct TopKGlobals {
  const float* logits;  // contiguous
  Factors choice_bias;
  int32_t* ids;
  float* weights;
  int tokens, experts, top_k;
  int groups, top_groups;  // 0 for none
  bool is_sigmoid, normalizes;
  float scale;
};

// Parts of the first GEMM

struct GatheredXParams {
  static constexpr Name kind{"gathered x"};
  const char* data;
  const int32_t* source_rows;
  uint32_t row_bytes;
  int k_bytes;
};

struct GatheredScalesParams : KScalesParams {
  static constexpr Name kind{"gathered scales"};
  const int32_t* source_rows;
};

}  // namespace pytk
