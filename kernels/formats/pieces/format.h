// The host's half of a format of pieces: its checks, and its loader's tensor maps.
#pragma once

#include "binding/formats/format.h"
#include "formats/pieces/abi.h"

namespace pytk {

class PieceFormat final : public Format {
 public:
  explicit PieceFormat(const PieceFacts& facts);

  const Format& format_of_x(const Tensor&) const override { return plain(); }
  void check_types(const GemmCall& call) const override;
  MatrixShape read_sizes(const GemmCall& call, bool batched) const override;
  int read_variant(const Operand& operand, const OperandShape& shape) const override;
  bool is_tiled(int) const override { return true; }

  const PieceFacts facts;
};

// A row of pieces has 2K words, and TMA's coordinates are 32-bit.
void check_k_of_pieces(const Tensor& w, int64_t k);

// Packing checks this too, but tensors can be resized afterwards.
void check_pieces(const Operand& w, const OperandShape& shape, int record_codes, int record_bytes);

// Boxes have at most 256 columns, so wider ones are counted in words.
CUtensorMap unswizzled_map(const Matrices& bytes, int box_rows, int box_bytes);

}  // namespace pytk
