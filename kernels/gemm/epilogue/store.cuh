// The step that rounds a warp's values and stores them by TMA, so that they drain behind the next task's
// wgmma. Each warp fills its own slots of shared memory, and warps never wait for each other: one store for a
// whole warp's output, or a barrier that staggers the warpgroups, measured up to 3% slower.
#pragma once

#include "../part.cuh"
#include "chunk.cuh"

namespace pytk {

// Where `Type` is `other`, each call chooses the output's type.
template <class Tile, int Slots, DType Type = DType::other>
struct Store : StepBase<Tile> {
  using params = StoreParams;
  static constexpr DType out_type = Type;
  static constexpr Features supports = Type == DType::int32 ? Feature::exact_integers : 0;
  static constexpr bool passes_integers = Type == DType::other;
  // What the slots hold of a 16-bit output.
  static constexpr int cols_at_once = Slots * slot_bytes / 16 / 2;

  // It must start on a multiple of 1024 bytes, where the swizzle does.
  struct scratch_block {
    alignas(16) char slots[Tile::warps][Slots][slot_bytes];
  };

  static constexpr Form after(Form taken) {
    const Form wanted = Type == DType::int32 ? Form::integers : Tile::gated ? Form::joined : Form::floats;
    return taken == wanted && !(Tile::gated && Type == DType::int32) ? Form::stored : Form::refused;
  }

  PYTK_DEVICE static DType type_of(const auto& c) { return c.params.out.type; }

  PYTK_DEVICE static void prefetch_maps(const auto& c) {
    if (c.params.tma_cols) tma::prefetch_map(c.maps.out);
  }

  PYTK_DEVICE static void apply(const auto& c, auto values) {
    const tma::Corner at{c.corner.col / Tile::halves, c.corner.row, c.corner.batch * c.params.batch_step};
    const auto store = [&](auto type) {
      if constexpr (Tile::gated && Tile::swapped) {
        store_elements<type.value>(c, at, values);
      } else {
        store_chunks<type.value>(c, at, values);
      }
    };
    if constexpr (Type == DType::other) {
      with_output_type(c.params.out.type, store);
    } else {
      store(type_constant<Type>{});
    }
  }

  // Shared memory must outlive the stores that read it.
  PYTK_DEVICE static void drain() { tma::wait_for_store_reads(); }

 protected:
  // The fence and the wait are slow, so all slots are filled and sent together. `send` starts the stores of
  // chunks `first` to `end`.
  template <DType Out, class V>
  PYTK_DEVICE static void send_chunks(const auto& c, tma::Corner at, V values, auto send) {
    using chunks = chunks_of<Out>;
    constexpr int end_chunk = ceil_div(V::end_col, chunks::width);
    const uint32_t slots = shared_address(c.scratch.slots[c.warp]);
#pragma unroll
    for (int first = V::first_col / chunks::width; first < end_chunk; first += Slots) {
      const int end = min(first + Slots, end_chunk);
      const tma::Corner corner = chunks::corner(at, first);
      if (first > 0 &&
          (Tile::swapped ? corner.row >= c.task.end_row : corner.col >= c.shape.n / Tile::halves))
        return;
      tma::wait_for_store_reads();
#pragma unroll
      for (int slot = 0; slot < Slots; ++slot) {
        if (first + slot < end)
          chunks::template fill<Out>(slots + slot * slot_bytes, values.fragment.at, first + slot);
      }
      fence_for_tma();
      __syncwarp();
      send(chunks{}, first, end, slots);
      tma::commit_stores();
    }
  }

 private:
  static constexpr int cols = Tile::cols / Tile::halves;
  template <DType Out>
  using chunks_of = Chunks<size_of(Out), cols, Tile::swapped>;

  template <DType Out>
  PYTK_DEVICE static void store_chunks(const auto& c, tma::Corner at, auto values) {
    const Task& task = c.task;
    const int n = c.shape.n / Tile::halves;
    const bool is_near_edge = task.blank | !chunks_of<Out>::fits_tma(c.params, at, Tile::swapped ? cols : 16,
                                                                     Tile::swapped ? 16 : cols, task.end_row);
    send_chunks<Out>(c, at, values, [&](auto chunks, int first, int end, uint32_t slots) {
      if (__builtin_expect(is_near_edge, false)) {
        chunks.store_near_edge(c.params, c.maps.out, at, first, end, task.end_row, n, slots, task.blank);
      } else if (elect_one()) {
#pragma unroll
        for (int slot = 0; slot < Slots; ++slot) {
          if (first + slot < end)
            tma::store(c.maps.out, chunks.corner(at, first + slot), c.params.policy,
                       slots + slot * slot_bytes);
        }
      }
    });
  }

  // A swapped, gated warp is left with eight columns of the output, which is too narrow for TMA.
  template <DType Out>
  PYTK_DEVICE static void store_elements(const auto& c, tma::Corner at, auto values) {
    const Output& out = c.params.out;
    const int lane = kittens::laneid(), row = at.row + lane % 4 * 2;
    auto* corner = static_cast<bits_of_size<size_of(Out)>*>(out.data) + at.batch * out.batch_stride +
                   row * out.row_stride + (at.col + lane / 4) * out.col_stride;
#pragma unroll
    for (int i = values.begin; i < values.end; ++i) {
      const int m = i / 2 * 8 + i % 2;
      if (row + m < c.task.end_row) corner[m * out.row_stride] = c.task.blank ? 0 : to_bits<Out>(values[i]);
    }
  }
};

}  // namespace pytk
