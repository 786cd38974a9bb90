#pragma once

#include "mma.cuh"

namespace pytk {

// One block's share of the output, and how it maps onto wgmma. Operand a gives each warpgroup 64 rows and
// operand b gives the columns. Swapped, a is w and b is x, so a few rows of x waste no arithmetic.
template <DType X, DType W, int TileM, int TileN, int Slabs, bool Swapped, bool WTransposed>
struct Tile {
  static constexpr DType x_type = X, w_type = W;
  static constexpr DType a_type = Swapped ? W : X, b_type = Swapped ? X : W;
  static constexpr int tile_m = TileM, tile_n = TileN, slabs = Slabs;
  static constexpr int slab_k = slab_bytes / size_of(X), tile_k = Slabs * slab_k;
  static constexpr int rows = Swapped ? TileN : TileM, cols = Swapped ? TileM : TileN;
  static constexpr int warps = rows / 16, threads = 32 * warps;
  static constexpr bool swapped = Swapped, w_transposed = WTransposed;

  using sum_type = std::conditional_t<X == DType::int8, int, float>;
  using sums = Fragment<sum_type, cols>;
  using operand_a = Operand<Swapped && WTransposed>;
  using operand_b = Operand<!Swapped && WTransposed>;

  static_assert(rows % 64 == 0 && cols >= 16 && cols <= 2 * max_piece &&
                    cols % (Swapped && X != DType::int8 ? 8 : 16) == 0,
                "wgmma has no such shape");
  static_assert(size_of(X) == size_of(W), "x and w must have elements of one size");
  static_assert(!WTransposed || (size_of(W) == 2 && TileN % 64 == 0),
                "wgmma transposes only 16-bit operands, in boxes of 64");
};

}  // namespace pytk
