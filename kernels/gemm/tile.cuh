// One block's share of the output, and how it maps onto wgmma. Every part of a kernel takes the same Tile.
#pragma once

#include "../sm90/mma.cuh"

namespace pytk {

enum class WOrder {
  k_major,     // [N, K]
  transposed,  // [K, N]
  gate_up,     // [N, K], whose two halves are loaded `gate_run` rows of each in turn
};

struct TileShape {
  DType x, w;  // as wgmma gets them
  int m, n, stages;
  int slabs = 1;  // in a stage
  // Operand a gives each warpgroup 64 rows and operand b gives the columns. Swapped, a is w and b is x, so a
  // few rows of x waste no arithmetic.
  bool swapped = false;
  WOrder w_order = WOrder::k_major;
  int blocks_per_sm = 1;
};

template <TileShape Shape>
struct Tile {
  static constexpr bool swapped = Shape.swapped;
  static constexpr bool w_transposed = Shape.w_order == WOrder::transposed,
                        gated = Shape.w_order == WOrder::gate_up;
  static constexpr DType x_type = Shape.x, w_type = Shape.w;
  static constexpr DType a_type = swapped ? w_type : x_type, b_type = swapped ? x_type : w_type;
  static constexpr int tile_m = Shape.m, tile_n = Shape.n, slabs = Shape.slabs;
  static constexpr int stages = Shape.stages, blocks_per_sm = Shape.blocks_per_sm;
  static constexpr int slab_k = slab_bytes / size_of(x_type), tile_k = slabs * slab_k;
  // Of the accumulator.
  static constexpr int rows = swapped ? tile_n : tile_m, cols = swapped ? tile_m : tile_n;
  static constexpr int warps = rows / 16, threads = 32 * warps;
  // Of w: one, or the gate's rows and the up projection's.
  static constexpr int halves = gated ? 2 : 1;

  using sum_type = std::conditional_t<x_type == DType::int8, int, float>;
  using sums = Fragment<sum_type, cols>;
  using operand_a = SharedOperand<swapped && w_transposed>;
  using operand_b = SharedOperand<!swapped && w_transposed>;

  // The row of w that gives this column of the product.
  PYTK_DEVICE static int w_row(int col, int n) {
    const unsigned at = col;
    return gated ? at / (2 * gate_run) * gate_run + at % gate_run + at / gate_run % 2 * (n / 2) : col;
  }

  static_assert(rows % 64 == 0 && cols >= 16 && cols <= 2 * max_wgmma_cols &&
                    cols % (swapped && x_type != DType::int8 ? 8 : 16) == 0,
                "wgmma has no such shape");
  static_assert(size_of(x_type) == size_of(w_type), "x and w must have elements of one size");
  static_assert(!w_transposed || (size_of(w_type) == 2 && tile_n % 64 == 0),
                "wgmma transposes only 16-bit operands, in boxes of 64");
  static_assert(!gated || tile_n % 32 == 0, "a gated tile's N must be a multiple of 32");
  static_assert(stages >= 2, "a pipeline needs two stages or more");
};

}  // namespace pytk
