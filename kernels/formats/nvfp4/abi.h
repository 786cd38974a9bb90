// NVFP4 operands: e2m1 codes, two to a byte, and an e4m3 scale for each 16 along K.
#pragma once

#include "../../abi/four_bit.h"
#include "../../abi/gemm_params.h"
#include "../../abi/small_m.h"

namespace pytk::nvfp4 {

inline constexpr Name format_name{"nvfp4"};

// The codes that share a scale. Four blocks make a slab, whose scales are one word.
inline constexpr int block_codes = 16;

// Decoding leaves every value this many times too small. The epilogue puts that back.
inline constexpr float decoding_deficit = 128;

// The format's variants. docs/nvfp4.md describes each. In the first two, codes are plain rows.
enum class Layout : int32_t { linear, blocked, prepacked };

// Blocked scales come in atoms of 128 rows by one slab.
inline constexpr int atom_rows = 128, atom_bytes = 512;
inline constexpr int piece_scale_bytes = piece_rows * slab_codes / block_codes;

// TMA moves no less than this of a row of linear scales.
inline constexpr int linear_scale_box = 16;

struct WParams {
  static constexpr Name kind{"nvfp4 w"};
  struct Maps {
    CUtensorMap codes, scales;
  };
  L2Policy policy;
  Layout layout;
  int code_batch_step, scale_batch_step;  // 0 where one matrix serves every batch, else 1
  int k_blocks;
  int bytes;  // that TMA delivers for one stage
};

// A thread decodes one share of x at a time.
inline constexpr int decode_threads = 128, share_codes = 32;

struct DecodeGlobals {
  ByteMatrices codes;
  ScaleBytes scales;
  void* values;    // contiguous, in rows that are padded to whole shares
  int64_t shares;  // in all matrices
  int rows, row_shares, k_blocks;
};

}  // namespace pytk::nvfp4
