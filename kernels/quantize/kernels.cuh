// Quantisers. The threads that share a scale hold its values in registers between finding their maximum and
// rounding them, so the input is read once. Only a whole tensor, or a row of over 32,768, is read twice.
#pragma once

#include "../hopper/factors.cuh"
#include "../hopper/sync.cuh"
#include "piece.cuh"

namespace pytk {

// The maximum over `Threads` neighbouring threads: half a warp, a warp, or the whole block once.
template <int Threads>
PYTK_DEVICE uint32_t team_max(uint32_t value) {
  if constexpr (Threads < 32) {
#pragma unroll
    for (int step = Threads / 2; step > 0; step /= 2) value = max(value, __shfl_xor_sync(~0u, value, step));
    return value;
  }
  value = __reduce_max_sync(~0u, value);
  if constexpr (Threads > 32) {
    __shared__ uint32_t of_warp[Threads / 32];
    if (kittens::laneid() == 0) of_warp[kittens::warpid()] = value;
    __syncthreads();
    value = __reduce_max_sync(~0u, of_warp[kittens::laneid() % (Threads / 32)]);
  }
  return value;
}

// A thread's pieces, `row_step` rows and `col_step` columns apart.
template <class T>
struct Pieces {
  Place first;
  int row_step, col_step;
  Piece<T> at[pieces_per_thread];

  PYTK_DEVICE Pieces(const QuantizeGlobals& g, const StridedMatrices& from, Place first, int row_step,
                     int col_step)
      : first(first), row_step(row_step), col_step(col_step) {
#pragma unroll
    for (int i = 0; i < pieces_per_thread; ++i) at[i] = Piece<T>::load(g, from, place(i));
  }
  PYTK_DEVICE Place place(int i) const {
    return {first.batch, first.row + i * row_step, first.col + i * col_step};
  }

  PYTK_DEVICE uint32_t largest() const {
    uint32_t most = 0;
#pragma unroll
    for (const Piece<T>& piece : at) most = max(most, piece.largest());
    return most;
  }
  PYTK_DEVICE void store(const QuantizeGlobals& g, const Quantizer& quantizer) const {
#pragma unroll
    for (int i = 0; i < pieces_per_thread; ++i) quantizer.round(at[i]).store(g, g.narrow, place(i));
  }
};

PYTK_DEVICE Place scale_place(const QuantizeGlobals& g, Place at) {
  return {at.batch, at.row >> g.scale_row_shift, at.col / scale_group};
}

PYTK_DEVICE void store_scale(const QuantizeGlobals& g, Place at, const Quantizer& quantizer) {
  if (at.row < g.rows && at.col < g.cols) *address_of<float>(g.scale, scale_place(g, at)) = quantizer.scale();
}

// Where a thread's first piece lies, when `Across` threads share each row of a Rows x Cols patch.
template <int Rows, int Cols, int Across>
PYTK_DEVICE Place place_in_patch(const QuantizeGlobals& g, unsigned patch) {
  const unsigned across = ceil_div<unsigned>(g.cols, Cols), down = ceil_div<unsigned>(g.rows, Rows);
  return {int(patch / across / down), int(patch / across % down * Rows + threadIdx.x / Across),
          int64_t(patch % across * Cols + threadIdx.x % Across * piece_cols)};
}

// 256 threads take a patch. Half a warp has a row, and each of its pieces lies in another group.
template <class T>
PYTK_DEVICE Pieces<T> load_patch(const QuantizeGlobals& g, const StridedMatrices& from, unsigned patch) {
  return {g, from, place_in_patch<patch_rows, patch_cols, 16>(g, patch), 0, scale_group};
}

PYTK_DEVICE unsigned patch_count(const QuantizeGlobals& g) {
  return g.batches * ceil_div(g.rows, patch_rows) * ceil_div(g.cols, patch_cols);
}

template <class T>
__global__ __launch_bounds__(256) void quantize_groups(const __grid_constant__ QuantizeGlobals g) {
  follow_previous_kernel();
  const auto pieces = load_patch<T>(g, g.wide, blockIdx.x);
#pragma unroll
  for (int i = 0; i < pieces_per_thread; ++i) {
    const Quantizer quantizer(team_max<16>(pieces.at[i].largest()), g.narrow.type);
    quantizer.round(pieces.at[i]).store(g, g.narrow, pieces.place(i));
    if (threadIdx.x % 16 == 0) store_scale(g, pieces.place(i), quantizer);
  }
}

template <class T>
__global__ __launch_bounds__(512) void quantize_blocks(const __grid_constant__ QuantizeGlobals g) {
  follow_previous_kernel();
  const Pieces<T> pieces(g, g.wide, place_in_patch<scale_group, scale_group, 16>(g, blockIdx.x), 32, 0);
  const Quantizer quantizer(team_max<512>(pieces.largest()), g.narrow.type);
  pieces.store(g, quantizer);
  if (threadIdx.x == 0) store_scale(g, pieces.first, quantizer);
}

// `Team` threads take a row, and a block of `Threads` takes as many rows as it has teams.
template <class T, int Team, int Threads>
__global__ __launch_bounds__(Threads) void quantize_rows(const __grid_constant__ QuantizeGlobals g) {
  follow_previous_kernel();
  constexpr int rows = Threads / Team, step = Team * piece_cols, span = step * pieces_per_thread;
  const unsigned down = ceil_div(g.rows, rows);
  const Place first{int(blockIdx.x / down), int(blockIdx.x % down * rows + threadIdx.x / Team),
                    threadIdx.x % Team * piece_cols};
  // The host gives longer rows to the largest team.
  const auto for_the_rest = [&](auto visit) {
    if constexpr (Team == 1024) {
      for (int64_t col = span; col < g.cols; col += span)
        visit(Pieces<T>(g, g.wide, {first.batch, first.row, first.col + col}, 0, step));
    }
  };
  uint32_t largest = 0;
  for_the_rest([&](const Pieces<T>& rest) { largest = max(largest, rest.largest()); });
  const Pieces<T> pieces(g, g.wide, first, 0, step);
  const Quantizer quantizer(team_max<Team>(max(largest, pieces.largest())), g.narrow.type);
  pieces.store(g, quantizer);
  for_the_rest([&](const Pieces<T>& rest) { rest.store(g, quantizer); });
  if (threadIdx.x % Team == 0) store_scale(g, first, quantizer);
}

template <class T>
__global__ __launch_bounds__(256) void find_maxima(const __grid_constant__ QuantizeGlobals g) {
  follow_previous_kernel();
  uint32_t largest = 0;
  for (unsigned patch = blockIdx.x; patch < patch_count(g); patch += gridDim.x) {
    largest = max(largest, load_patch<T>(g, g.wide, patch).largest());
  }
  largest = team_max<256>(largest);
  if (threadIdx.x == 0) g.block_maxima[blockIdx.x] = largest;
}

// It follows find_maxima on the same grid, and runs backwards to meet what that left in L2.
template <class T>
__global__ __launch_bounds__(256) void quantize_tensor(const __grid_constant__ QuantizeGlobals g) {
  follow_previous_kernel();
  uint32_t largest = 0;
  for (unsigned block = threadIdx.x; block < gridDim.x; block += 256)
    largest = max(largest, g.block_maxima[block]);
  const Quantizer quantizer(team_max<256>(largest), g.narrow.type);
  for (unsigned done = blockIdx.x; done < patch_count(g); done += gridDim.x) {
    load_patch<T>(g, g.wide, patch_count(g) - 1 - done).store(g, quantizer);
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) store_scale(g, {}, quantizer);
}

PYTK_DEVICE float decode(uint8_t code, DType type) {
  if (type == DType::int8) return int8_t(code);
  return __half2float(type == DType::e4m3 ? __nv_cvt_fp8_to_halfraw(code, __NV_E4M3)
                                          : __half_raw{uint16_t(code << 8)});
}

template <class T>
__global__ __launch_bounds__(256) void dequantize(const __grid_constant__ QuantizeGlobals g) {
  follow_previous_kernel();
  const auto pieces = load_patch<uint8_t>(g, g.narrow, blockIdx.x);
#pragma unroll
  for (int i = 0; i < pieces_per_thread; ++i) {
    const Place place = pieces.place(i), at = scale_place(g, place);
    if (place.row >= g.rows || place.col >= g.cols) return;
    const int64_t index =
        at.batch * g.scale.batch_stride + at.row * g.scale.row_stride + at.col * g.scale.col_stride;
    const float scale = factor_value(factor_bits(g.scale.data, g.scale.type, index), g.scale.type);
    Piece<T> wide;
#pragma unroll
    for (int j = 0; j < piece_cols; ++j)
      wide.at[j] = T(__fmul_rn(decode(pieces.at[i].at[j], g.narrow.type), scale));
    wide.store(g, g.wide, place);
  }
}

}  // namespace pytk
