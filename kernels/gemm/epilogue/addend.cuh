// Epilogue steps that read a matrix C of the product's shape: alpha * sums + beta * C.
#pragma once

#include "../../sm90/convert.cuh"
#include "../../sm90/factors.cuh"
#include "../part.cuh"

namespace pytk {

// The base of a step that takes the call's addend, alpha and beta.
template <class Tile, DType Type>
struct AddendStep : StepBase<Tile> {
  using params = AddendParams;
  static constexpr DType addend_type = Type;
  static constexpr bool takes_whole_tile = true;

 protected:
  // Calls use(element, value of C) for each of a lane's elements. Outside the task's rows and columns, C is
  // zero.
  PYTK_DEVICE static void for_each_addend(const auto& c, auto use) {
    // Enough loads in flight to hide their latency, and few enough to fit beside the sums.
    constexpr int at_once = 16, size = Tile::sums::size;
    using bits = bits_of_size<size_of(Type)>;
    const AddendMatrix& from = c.params.c;
    const int lane = kittens::laneid(), down = lane / 4, across = lane % 4 * 2;
    const int row = c.corner.row + (Tile::swapped ? across : down);
    const int col = c.corner.col / Tile::halves + (Tile::swapped ? down : across);
    const int rows_left = c.task.end_row - row, cols_left = c.shape.n / Tile::halves - col;
    const bits* next = static_cast<const bits*>(from.data) + c.corner.batch * from.batch_stride +
                       row * from.row_stride + col * from.col_stride;
    const int64_t to_up = c.shape.n / 2 * from.col_stride,
                  to_right = Tile::swapped ? from.row_stride : from.col_stride;
    const int64_t to_lower = !Tile::swapped ? 8 * from.row_stride : Tile::gated ? to_up : 8 * from.col_stride;
#pragma unroll
    for (int first = 0; first < size; first += at_once) {
      bits loaded[at_once];
#pragma unroll
      for (int i = first; i < first + at_once; ++i) {
        // As the loop's bound, this would stop it unrolling, and `loaded` would go to local memory.
        if (i >= size) continue;
        const int in_rows = i / 2 % 2 * 8, in_cols = i / 4 * 8 + i % 2;
        const int m = Tile::swapped ? in_cols : in_rows, tile_n = Tile::swapped ? in_rows : in_cols;
        const int n = Tile::gated ? tile_n / (2 * gate_run) * gate_run + tile_n % gate_run : tile_n;
        loaded[i - first] =
            m < rows_left && n < cols_left ? __ldca(next + i % 2 * to_right + i / 2 % 2 * to_lower) : 0;
        if (i % 4 < 3) continue;
        next += !Tile::gated || Tile::swapped ? 8 * to_right : i / 4 % 2 ? 8 * to_right - to_up : to_up;
        // Without this, the compiler works out every address at once, and spills.
        asm volatile("" : "+l"(next));
      }
#pragma unroll
      for (int i = first; i < first + at_once; ++i) {
        if (i < size) use(i, from_bits<Type>(loaded[i - first]));
      }
    }
  }

  PYTK_DEVICE static float read_beta(const AddendParams& params) {
    return params.c.data ? read_factor(params.beta, 0, 0, 1) : 0;
  }
};

// C is not read where beta is zero, so a NaN in it does no harm.
template <class Tile, DType Type>
struct Addend : AddendStep<Tile, Type> {
  using base = AddendStep<Tile, Type>;
  static constexpr Features supports = Feature::alpha | Feature::addend;

  PYTK_DEVICE static void apply(const auto& c, auto values) {
    if (c.params.alpha.data || c.params.alpha.value != 1) {
      const float alpha = read_factor(c.params.alpha, 0, 0, 1);
#pragma unroll
      for (int i = values.begin; i < values.end; ++i) values[i] *= alpha;
    }
    const float beta = base::read_beta(c.params);
    if (beta != 0)
      base::for_each_addend(c, [&](int i, float addend) { values[i] = fmaf(beta, addend, values[i]); });
  }
};

// The same and then `Function`, for an int32 output. It works in doubles, since fp32 would lose the low bits.
template <class Tile, DType Type, class Function>
struct ExactAddend : AddendStep<Tile, Type> {
  static_assert(std::is_same_v<typename Tile::sum_type, int>, "only int8 inputs have exact sums");
  using base = AddendStep<Tile, Type>;
  static constexpr Features supports = Feature::alpha | Feature::addend;

  static constexpr Form after(Form taken) { return taken == Form::sums ? Form::integers : Form::refused; }

  PYTK_DEVICE static void apply(const auto& c, auto values) {
    const double alpha = read_factor(c.params.alpha, 0, 0, 1), beta = base::read_beta(c.params);
    const auto finish = [&](int i, double addend) {
      values[i] = __int_as_float(__double2int_rn(Function{}(fma(alpha, double(values.sums.at[i]), addend))));
    };
    if (beta != 0) {
      base::for_each_addend(c, [&](int i, double addend) { finish(i, beta * addend); });
    } else if (alpha != 1) {
#pragma unroll
      for (int i = values.begin; i < values.end; ++i) finish(i, 0);
    } else {
#pragma unroll
      for (int i = values.begin; i < values.end; ++i)
        values[i] = __int_as_float(Function{}(values.sums.at[i]));
    }
  }
};

}  // namespace pytk
