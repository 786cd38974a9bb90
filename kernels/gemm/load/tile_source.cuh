// Where a block's rows of a plain operand come from, for one task.
#pragma once

#include "../../abi/gemm_params.h"
#include "../../abi/test_hooks.h"

namespace pytk {

struct TileSource {
  const CUtensorMap* map;
  int row;
  int skip;  // rows of the tile before the box that this block loads for all who share it
  int stage_bytes;
  uint16_t ranks;  // that share it

  // The block is number `turn` of the sharers. If its tile lies outside the matrix, it loads the last one
  // again. Where the sharers do not divide the tile, the last boxes overlap.
  template <int TileRows>
  PYTK_DEVICE static TileSource of(const TmaOperand& operand, const TmaOperand::Maps& maps, int row, int turn,
                                   int first_rank) {
    const bool is_edge = row >= operand.last_tile_row && operand.edge_box_rows;
    const int box = is_edge ? operand.edge_box_rows * !PYTK_HOOKED(misplace_edge_boxes) : operand.box_rows;
    return {is_edge ? &maps.edge : &maps.whole, min(row, operand.last_tile_row),
            min(turn * box, TileRows - box), is_edge ? operand.edge_stage_bytes : operand.stage_bytes,
            uint16_t(operand.sharers << first_rank)};
  }
};

}  // namespace pytk
