// The epilogue step that adds a layer's residual. Addend takes any strides, one element at a time. This takes
// only aligned 16-bit rows, which L2 can fetch ahead and a lane can load in pairs.
#pragma once

#include "../../abi/fused.h"
#include "../../sm90/convert.cuh"
#include "../../sm90/factors.cuh"
#include "../part.cuh"

namespace pytk {

template <class Tile>
struct Residual : StepBase<Tile> {
  static_assert(Tile::tile_n % 64 == 0, "a row of the tile must be whole lines of L2");
  using params = ResidualParams;
  static constexpr Features supports = Feature::finish, demands = Feature::finish;

  // This comes a few stages before the epilogue. Asked for at the task's start, the lines would be gone.
  PYTK_DEVICE static void gather(const auto& c, Nothing&) {
    if (!c.params.residual.data) return;
    constexpr unsigned in_line = 64, across = Tile::tile_n / in_line;
#pragma unroll 1
    for (unsigned line = kittens::laneid(); line < Tile::tile_m * across; line += 32) {
      const int row = c.task.row + line / across, col = c.task.col + line % across * in_line;
      if (row < c.task.end_row && col < c.shape.n) prefetch_line(element_at(c, row, col));
    }
  }

  PYTK_DEVICE static void apply(const auto& c, auto values) {
    if (!c.params.residual.data) return;
    constexpr int first = values.begin / 2, count = values.end / 2 - first;
    const int lane = kittens::laneid(), row = c.corner.row + lane / 4, col = c.corner.col + lane % 4 * 2;
    const auto* corner = reinterpret_cast<const uint32_t*>(element_at(c, row, col));
    const int rows_left = c.task.end_row - row, cols_left = c.shape.n - col;
    // Each pair of values belongs to one 8 x 8 square, which the warp loads as it lies in memory.
    uint32_t pairs[count];
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int in_rows = (first + i) % 2 * 8, in_cols = (first + i) / 2 * 8;
      const int m = Tile::swapped ? in_cols : in_rows, n = Tile::swapped ? in_rows : in_cols;
      pairs[i] =
          m < rows_left && n < cols_left ? __ldcg(corner + m / 2 * c.params.residual.row_stride + n / 2) : 0;
    }
    const auto add = [&](auto type) {
#pragma unroll
      for (int i = 0; i < count; ++i) {
        const uint32_t pair = Tile::swapped ? transposed(pairs[i]) : pairs[i];
        values[2 * (first + i)] += from_bits<type.value>(pair & 0xffff);
        values[2 * (first + i) + 1] += from_bits<type.value>(pair >> 16);
      }
    };
    if (c.params.residual.type == DType::bf16) {
      add(type_constant<DType::bf16>{});
    } else {
      add(type_constant<DType::fp16>{});
    }
  }

 private:
  PYTK_DEVICE static const uint16_t* element_at(const auto& c, int row, int col) {
    const StridedMatrices& from = c.params.residual;
    return static_cast<const uint16_t*>(from.data) + c.task.batch * from.batch_stride +
           row * from.row_stride + col;
  }

  PYTK_DEVICE static uint32_t transposed(uint32_t square) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(square));
    return square;
  }
};

}  // namespace pytk
