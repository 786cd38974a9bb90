// Output on its way from a warp's registers to global memory, through slots of shared memory.
#pragma once

#include "../../abi/test_hooks.h"
#include "../../sm90/convert.cuh"
#include "../../sm90/mma.cuh"
#include "../../sm90/sync.cuh"
#include "../../sm90/tma.cuh"

namespace pytk {

inline constexpr int slot_bytes = 2048;

// A warp's 16 accumulator rows by `Cols` columns, divided into chunks. A slot holds a chunk as the output
// does, so transposed where `Swapped`.
template <int Bytes, int Cols, bool Swapped>
struct Chunks {
  static constexpr int width = chunk_width(Cols, Bytes), count = ceil_div(Cols, width);
  static constexpr int out_rows = Swapped ? width : 16, out_cols = Swapped ? 16 : width,
                       pitch = out_cols * Bytes;
  static_assert(128 % pitch == 0, "TMA swizzles only rows of 16, 32, 64 or 128 bytes");
  using bits = bits_of_size<Bytes>;

  // TMA's swizzle for rows of this pitch. It also keeps the warp's writes off each other's banks.
  PYTK_DEVICE static uint32_t offset(int out_row, int out_col) {
    const uint32_t plain = out_row * pitch + out_col * Bytes;
    return plain ^ (plain / 128 % (pitch / 16) * 16);
  }

  // Where the tile is no multiple of the chunk, the last one overlaps its neighbour and repeats its values.
  PYTK_DEVICE static int first_col(int index) { return min(index * width, Cols - width); }

  PYTK_DEVICE static tma::Corner corner(tma::Corner warp_at, int index) {
    (Swapped ? warp_at.row : warp_at.col) += first_col(index);
    return warp_at;
  }

  // Rounds a chunk's values and writes them to the slot.
  template <DType Type>
  PYTK_DEVICE static void fill(uint32_t slot, const float* values, int index) {
#pragma unroll
    for (int col = 0; col < width; col += 16) {
      const float* v = values + (first_col(index) + col) / 2;
      if constexpr (Bytes == 2) {
        put_matrices(slot, col,
                     {pack_pair<Type>(v[0], v[1]), pack_pair<Type>(v[2], v[3]), pack_pair<Type>(v[4], v[5]),
                      pack_pair<Type>(v[6], v[7])});
      } else {
        const int lane = kittens::laneid();
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
          put_pair<Type>(slot, lane / 4 + pair % 2 * 8, col + pair / 2 * 8 + lane % 4 * 2, v[2 * pair],
                         v[2 * pair + 1]);
        }
      }
    }
  }

  // TMA clips at the matrix's last row, but knows nothing of a group's.
  PYTK_DEVICE static bool fits_tma(const StoreParams& to, tma::Corner at, int rows, int cols, int end_row) {
    return (at.col + cols <= to.tma_cols) & ((end_row >= to.rows) | (at.row + rows <= end_row));
  }

  // Stores filled slots, by the warp's own threads where TMA cannot. `blank` stores zeros in their
  // place.
  __device__ __noinline__ static void store_near_edge(const StoreParams& params, const CUtensorMap& map,
                                                      tma::Corner warp_at, int first, int end, int end_row,
                                                      int n, uint32_t slot, bool blank) {
    // Through the reference, each store would make the compiler read these again.
    const StoreParams to = params;
#pragma unroll 1
    for (int index = first; index < end; ++index, slot += slot_bytes) {
      const tma::Corner at = corner(warp_at, index);
      if (at.row >= end_row || at.col >= n) return;
      if (blank) clear(slot);
      if (!fits_tma(to, at, out_rows, out_cols, end_row)) {
        store_by_threads(to, at, end_row, n, slot);
      } else if (elect_one()) {
        tma::store(map, at, to.policy, slot);
      }
      __syncwarp();
    }
  }

 private:
  PYTK_DEVICE static void clear(uint32_t slot) {
#pragma unroll 1
    for (int at = 16 * kittens::laneid(); at < slot_bytes; at += 16 * 32) element<uint4>(slot + at) = {};
    fence_for_tma();
    __syncwarp();
  }

  // 16 bytes at a time, if only rows lie outside.
  PYTK_DEVICE static void store_by_threads(const StoreParams& to, tma::Corner at, int end_row, int n,
                                           uint32_t slot) {
    const Output& out = to.out;
    const int rows = min(out_rows, end_row - at.row + PYTK_HOOKED(store_a_row_too_many)),
              cols = min(out_cols, n - at.col - PYTK_HOOKED(drop_the_last_column));
    bits* corner = static_cast<bits*>(out.data) + at.batch * out.batch_stride + at.row * out.row_stride +
                   at.col * out.col_stride;
    if (at.col + out_cols <= to.tma_cols) {
      copy<uint4>(corner, out, rows, cols, slot);
    } else {
      copy<bits>(corner, out, rows, cols, slot);
    }
  }

  template <class Unit = bits>
  PYTK_DEVICE static Unit& element(uint32_t address) {
    return *static_cast<Unit*>(__cvta_shared_to_generic(address));
  }

  template <class Unit>
  PYTK_DEVICE static void copy(bits* corner, const Output& out, int rows, int cols, uint32_t slot) {
    constexpr unsigned width = sizeof(Unit) / Bytes, across = out_cols / width;
    const int64_t row_stride = out.row_stride, col_stride = out.col_stride;
    const auto place = [&](int row, int col) {
      return reinterpret_cast<Unit*>(corner + row * row_stride + col * col_stride);
    };
    if constexpr (width > 1) {
      // A lane keeps its column, and has two loads in flight.
      constexpr int step = 32 / across;
      const int col = kittens::laneid() % across * width;
      if (col >= cols) return;
#pragma unroll 1
      for (int row = kittens::laneid() / across; row < rows; row += 2 * step) {
        const Unit first = element<Unit>(slot + offset(row, col)),
                   second = element<Unit>(slot + offset(min(row + step, out_rows - 1), col));
        __stwb(place(row, col), first);
        if (row + step < rows) __stwb(place(row + step, col), second);
      }
    } else {
#pragma unroll 1
      for (int index = kittens::laneid(); index < rows * int(across); index += 32) {
        const int row = index / across, col = index % across;
        if (col < cols) __stwb(place(row, col), element<Unit>(slot + offset(row, col)));
      }
    }
  }

  // Four 8 x 8 matrices of 16-bit values: rows 0-7 and 8-15 of eight columns, then of the next eight.
  PYTK_DEVICE static void put_matrices(uint32_t slot, int col, uint4 m) {
    const int lane = kittens::laneid();
    if constexpr (Swapped) {
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       slot + offset(col + lane / 16 * 8 + lane % 8, lane & 8)),
                   "r"(m.x), "r"(m.y), "r"(m.z), "r"(m.w)
                   : "memory");
    } else {
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       slot + offset(lane % 16, col + lane / 16 * 8)),
                   "r"(m.x), "r"(m.y), "r"(m.z), "r"(m.w)
                   : "memory");
    }
  }

  template <DType Type>
  PYTK_DEVICE static void put_pair(uint32_t slot, int row, int col, float first, float second) {
    // Floats are stored as floats. Cast to integers, they get a second set of registers and spill.
    if constexpr (Bytes == 4 && Swapped) {
      element<float>(slot + offset(col, row)) = first;
      element<float>(slot + offset(col + 1, row)) = second;
    } else if constexpr (Bytes == 4) {
      asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(slot + offset(row, col)), "f"(first), "f"(second)
                   : "memory");
    } else if constexpr (Swapped) {
      const uint32_t pair = pack_pair<Type>(first, second);
      element(slot + offset(col, row)) = pair;
      element(slot + offset(col + 1, row)) = pair >> 8;
    } else {
      asm volatile("st.shared.b16 [%0], %1;" ::"r"(slot + offset(row, col)),
                   "h"(uint16_t(pack_pair<Type>(first, second)))
                   : "memory");
    }
  }
};

}  // namespace pytk
