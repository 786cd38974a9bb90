// Quantises a matrix by rows and by columns from one read, for the three GEMMs of training. Each orientation
// has the bits that `quantize` gives it.
//
// Group and block scales lie within a block's square. Wider ones need find_line_maxima to read it first.
#pragma once

#include "../abi/both_ways.h"
#include "quantize.cuh"

namespace pytk {

// A block's 128 x 128 values, of which each thread holds 8 x 8.
template <class T>
class Square {
 public:
  static constexpr int side = scale_group, threads_across = side / packet_cols;

  PYTK_DEVICE Square(const BothWaysGlobals& g, int index) : g_(g) {
    batch_ = matrix_ = g.squares_per_batch.split(index);
    slab_ = g.squares_across.split(index), first_col_ = index * side;
    first_row_ = slab_ * side, end_row_ = g.rows, starts_matrix_ = slab_ == 0;
    if (g.groups.ends) find_group();
    const int row = first_row_ + down() * packet_cols, col = first_col_ + across() * packet_cols;
    using bits = typename Packet<T>::bits;
    const bits* from = address_of<bits>(g.wide, {batch_, row, col});
    const int rows_left = col < g.cols ? end_row_ - row : 0;
    if (g.wide.aligned) {
#pragma unroll
      for (int i = 0; i < packet_cols; ++i)
        rows_[i] =
            i < rows_left ? *reinterpret_cast<const Packet<T>*>(from + i * g.wide.row_stride) : Packet<T>{};
    } else {
#pragma unroll
      for (int i = 0; i < packet_cols; ++i) {
        rows_[i] = Packet<T>::gather(from + i * g.wide.row_stride, g.wide.col_stride,
                                     i < rows_left ? g.cols - col : 0);
      }
    }
  }

  // Each thread answers for one line of the square.
  PYTK_DEVICE static bool has_row() { return threadIdx.x < side; }
  PYTK_DEVICE const Lines& own_lines() const { return has_row() ? g_.by_rows : g_.by_columns; }
  PYTK_DEVICE bool has_line() const {
    return own_lines().codes.data && own_place().row < (has_row() ? end_row_ : g_.cols);
  }
  // In the scales and the maxima.
  PYTK_DEVICE Place own_place() const {
    return {matrix_, (has_row() ? first_row_ : first_col_) + int(threadIdx.x % side),
            has_row() ? first_col_ / side : slab_};
  }
  PYTK_DEVICE bool starts_line() const { return has_row() ? first_col_ == 0 : starts_matrix_; }
  PYTK_DEVICE int matrix() const { return matrix_; }

  PYTK_DEVICE uint32_t largest_of_all() const {
    uint32_t most = 0;
#pragma unroll
    for (const Packet<T>& row : rows_) most = max(most, row.largest());
    return team_max<both_ways_threads>(most);
  }

  // The padding keeps the writes for rows off each other's banks.
  using Partials = uint32_t[threads_across][both_ways_threads + 4];

  PYTK_DEVICE uint32_t largest_of_own_line(Partials& partials) const {
    Packet<T> of_columns{};
#pragma unroll
    for (int i = 0; i < packet_cols; ++i) {
      partials[across()][down() * packet_cols + i] = rows_[i].largest();
      of_columns.raise_to(rows_[i]);
    }
#pragma unroll
    for (int i = 0; i < packet_cols; ++i)
      partials[down()][side + across() * packet_cols + i] = __float_as_uint(of_columns.value(i));
    __syncthreads();
    uint32_t most = 0;
#pragma unroll
    for (int i = PYTK_HOOKED(miss_a_lines_first_values); i < threads_across; ++i)
      most = max(most, partials[i][threadIdx.x]);
    return most;
  }

  template <class Quantizers>
  PYTK_DEVICE void store_rows(const Quantizers* of_rows) const {
    const StridedMatrices& to = g_.by_rows.codes;
    const int row = first_row_ + down() * packet_cols, col = first_col_ + across() * packet_cols;
    uint8_t* start = address_of<uint8_t>(to, {batch_, row, col});
#pragma unroll
    for (int i = 0; i < packet_cols; ++i) {
      const Codes codes = of_rows[down() * packet_cols + i].round(rows_[i]);
      if (row + i < end_row_ && col < g_.cols) *reinterpret_cast<Codes*>(start + i * to.row_stride) = codes;
    }
  }

  using Codes = Packet<uint8_t>;
  using Turned = Codes[side][threads_across];

  // Shared memory regroups the codes, so that stores are whole lines of L2.
  template <class Quantizers>
  PYTK_DEVICE void store_columns(const Quantizers* of_columns, Turned& turned) const {
#pragma unroll
    for (int i = 0; i < packet_cols; ++i) {
      const int col = across() * packet_cols + i;
      turned[col][down() ^ across()] =
          of_columns[col].round(rounded_packet<float>([&](int row) { return rows_[row].value(i); }));
    }
    __syncthreads();
    const StridedMatrices& to = g_.by_columns.codes;
    const int k = slab_ * side + across() * packet_cols;
    if (k >= g_.rows && !g_.groups.ends) return;
    uint8_t* start = address_of<uint8_t>(to, {batch_, first_col_ + down(), k});
#pragma unroll
    for (int i = 0; i < side; i += threads_across) {
      const int col = down() + i;
      if (first_col_ + col < g_.cols)
        *reinterpret_cast<Codes*>(start + i * to.row_stride) = turned[col][across() ^ col / packet_cols];
    }
  }

 private:
  PYTK_DEVICE static int across() { return threadIdx.x % threads_across; }
  PYTK_DEVICE static int down() { return threadIdx.x / threads_across; }

  // The last one that starts at this slab or before it.
  PYTK_DEVICE void find_group() {
    const KGroups& groups = g_.groups;
    matrix_ = 0;
    for (int first = 1; first <= groups.count; first += both_ways_threads) {
      const int index = first + threadIdx.x;
      matrix_ += __syncthreads_count(index <= groups.count && groups[index].first_slab() <= slab_);
    }
    const KGroup group = groups[matrix_];
    const int done = max(slab_ - group.first_slab(), 0);
    first_row_ = group.begin + done * side, end_row_ = group.end, starts_matrix_ = done == 0;
  }

  const BothWaysGlobals& g_;
  int batch_, matrix_, slab_, first_row_, end_row_, first_col_;
  bool starts_matrix_;
  Packet<T> rows_[packet_cols];
};

template <class T>
inline constexpr int squares_per_sm = sizeof(T) == 2 ? 3 : 2;

// The maxima must start as zeros.
template <class T>
__global__ __launch_bounds__(both_ways_threads,
                             squares_per_sm<T> +
                                 1) void find_line_maxima(const __grid_constant__ BothWaysGlobals g) {
  __shared__ alignas(16) typename Square<T>::Partials partials;
  follow_previous_kernel();
  const Square<T> square(g, blockIdx.x);
  if (g.sharing == Sharing::tensor) {
    const uint32_t largest = square.largest_of_all();
    if (threadIdx.x == 0) atomicMax(address_of<uint32_t>(g.by_rows.maxima, {square.matrix()}), largest);
    return;
  }
  const uint32_t largest = square.largest_of_own_line(partials);
  if (square.has_line())
    atomicMax(address_of<uint32_t>(square.own_lines().maxima, square.own_place()), largest);
}

// It runs backwards, to meet what the kernel before it left in L2.
template <class T, DType Type>
__global__ __launch_bounds__(both_ways_threads, squares_per_sm<T>) void quantize_both_ways(
    const __grid_constant__ BothWaysGlobals g) {
  __shared__ union {
    alignas(16) typename Square<T>::Partials partials;
    typename Square<T>::Turned turned;
  } shared;
  __shared__ alignas(16) char quantizer_bytes[both_ways_threads * sizeof(Quantizer<Type>)];
  auto* quantizers = reinterpret_cast<Quantizer<Type>*>(quantizer_bytes);
  follow_previous_kernel();
  const Square<T> square(g, gridDim.x - 1 - blockIdx.x);
  const Lines& lines = square.own_lines();
  uint32_t largest = 0;
  if (g.sharing == Sharing::group) {
    largest = square.largest_of_own_line(shared.partials);
  } else if (g.sharing == Sharing::block) {
    largest = square.largest_of_all();
  } else if (square.has_line()) {
    largest = __ldcg(address_of<uint32_t>(lines.maxima, square.own_place()));
  }
  const float scale = (quantizers[threadIdx.x] = Quantizer<Type>(largest)).scale();
  if (square.has_line() && (lines.scales.col_stride || square.starts_line()))
    *address_of<float>(lines.scales, square.own_place()) = scale;
  __syncthreads();
  if (g.by_rows.codes.data) square.store_rows(quantizers);
  if (g.by_columns.codes.data) square.store_columns(quantizers + scale_group, shared.turned);
}

}  // namespace pytk
