// Formats whose weights are always prepacked: the codes in pieces, and the scales in records.
#pragma once

#include "../../abi/four_bit.h"
#include "../../abi/gemm_params.h"

namespace pytk {

// What the host and the kernels both know of such a format. pytk/_ops/pieces writes its layout.
struct PieceFacts {
  Name name;
  // A record holds the scales of a piece's rows for this much of K, which is one piece or two.
  int record_codes, record_bytes;
  bool for_fp8;  // its codes are ordered for an e4m3 x, or else for a 16-bit one
};

// The pieces along K in one TMA box, which has room for two.
PYTK_SHARED constexpr int pieces_in_box(int tile_k) { return tile_k / slab_codes % 2 ? 1 : 2; }

struct PieceParams {
  static constexpr Name kind{"pieces"};
  struct Maps {
    CUtensorMap codes, scales;  // both count words
  };
  L2Policy policy;
  int code_batch_step, scale_batch_step;  // 0 where one matrix serves every batch, else 1
};

}  // namespace pytk
