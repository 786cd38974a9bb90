// wgmma for every input type and width. ThunderKittens has no int8, has FP8 only in multiples of 32 columns,
// and adds a proxy fence that operands written by TMA do not need.
#pragma once

#include "kittens.cuh"

namespace pytk {

// d (64 x Cols) = a * b^T + (accumulate ? d : 0), over 32 bytes of K. The build writes the specialisations.
template <DType A, DType B, int Cols>
struct wgmma;

// The same for 16-bit types and e4m3, with a in four registers of each thread.
template <DType Type, int Cols>
struct wgmma_from_registers;

}  // namespace pytk

#include <pytk_wgmma.cuh>

namespace pytk {

// A warp's 16 rows of an accumulator. ThunderKittens' register tiles come in steps of 16 columns and hold no
// integers. Lane l holds, as element i:
//   row l / 4 + 8 * (i / 2 % 2),  column 8 * (i / 4) + 2 * (l % 4) + i % 2.
template <class T, int Cols>
struct Fragment {
  static constexpr int size = Cols / 2;
  T at[size];

  // wgmma writes these registers behind the compiler's back. This stops it moving their uses across a wait.
  PYTK_DEVICE void pin() {
#pragma unroll
    for (T& value : at) {
      if constexpr (std::is_same_v<T, float>) {
        asm volatile("" : "+f"(value)::"memory");
      } else {
        asm volatile("" : "+r"(value)::"memory");
      }
    }
  }

  // Tells the compiler that the old values are dead, with no instruction.
  PYTK_DEVICE void discard() {
#pragma unroll
    for (int i = 0; i < size; ++i) {
      if constexpr (std::is_same_v<T, float>) {
        asm volatile("" : "=f"(at[i]));
      } else {
        asm volatile("" : "=r"(at[i]));
      }
    }
  }
};

// One wgmma takes 32 bytes of K, so a slab takes this many steps.
inline constexpr int slab_steps = slab_bytes / 32;

// A thread's share of operand a for one step, where that comes from registers.
using RegisterStep = Fragment<uint32_t, 8>;

// The low word of a shared-memory matrix descriptor. The high word is the same for every 128-byte swizzled
// tile, and ThunderKittens' descriptor would keep it in a register too. A transposed tile is a row of 64 x 64
// boxes, each with K down its rows.
template <bool Transposed>
struct SharedOperand {
  static constexpr bool transposed = Transposed;
  uint32_t word;

  PYTK_DEVICE static SharedOperand of(const void* tile) {
    constexpr uint32_t box_stride = Transposed ? 64 * slab_bytes / 16 : 1;
    return {((shared_address(tile) & 0x3ffff) >> 4) + (box_stride << 16)};
  }
  PYTK_DEVICE SharedOperand skip_rows(int rows) const { return {word + rows * (slab_bytes / 16)}; }
  PYTK_DEVICE uint32_t k_step(int step) const { return word + step * (Transposed ? slab_bytes : 2); }
};

// Starts the product of one slab, in halves if it is too wide for one wgmma. It belongs inside run_wgmma.
template <DType A, DType B, class T, int Cols, class OperandA, class OperandB>
PYTK_DEVICE void multiply_slab(Fragment<T, Cols>& d, OperandA a, OperandB b, bool accumulate) {
  constexpr int width = Cols / ceil_div(Cols, max_wgmma_cols);
#pragma unroll
  for (int step = 0; step < slab_steps; ++step) {
#pragma unroll
    for (int col = 0; col < Cols; col += width) {
      wgmma<A, B, width>::template issue<OperandA::transposed, OperandB::transposed>(
          d.at + col / 2, a.k_step(step), b.skip_rows(col).k_step(step), accumulate || step > 0);
    }
  }
}

// Comes between ordinary writes to these fragments and a wgmma that uses them.
template <class Fragments>
PYTK_DEVICE void fence_wgmma(Fragments* fragments, int count) {
#pragma unroll
  for (int i = 0; i < count; ++i) fragments[i].pin();
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

template <class Fragments>
PYTK_DEVICE void finish_wgmma(Fragments& fragment) {
  kittens::warpgroup::mma_async_wait();
  fragment.pin();
}

// Runs the wgmma that `issue` starts on these fragments, and waits for them.
template <class Fragments, class Issue>
PYTK_DEVICE void run_wgmma(Fragments* fragments, int count, Issue issue) {
  fence_wgmma(fragments, count);
  issue();
  kittens::warpgroup::mma_commit_group();
  kittens::warpgroup::mma_async_wait();
#pragma unroll
  for (int i = 0; i < count; ++i) fragments[i].pin();
}

}  // namespace pytk
