// NVFP4 operands: e2m1 codes, two to a byte, and an e4m3 scale for each 16 along K.
#pragma once

#include "../../abi/four_bit.h"
#include "../../abi/gemm_params.h"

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

// A packed x is fetched and decoded by single warps, in shares of this size.
inline constexpr int share_rows = 32, share_slabs = 2;

struct OperandParams {
  struct Maps {
    CUtensorMap codes, scales;
  };
  L2Policy policy;
  Layout layout;
  int code_batch_step, scale_batch_step;  // 0 where one matrix serves every batch, else 1
  int k_blocks;
  int bytes;  // that TMA delivers for one tile of w, or one share of x
};

struct XParams : OperandParams {
  static constexpr Name kind{"nvfp4 x"};
};

struct WParams : OperandParams {
  static constexpr Name kind{"nvfp4 w"};
};

}  // namespace pytk::nvfp4
