// A last step that can add the product to what the output holds, as a gradient that accumulates. The sum is
// rounded once, so a 16-bit output is loaded as a residual. To an fp32 one TMA adds in L2, which costs a
// third as much as loading it, and flushes subnormal numbers to zero.
#pragma once

#include "residual.cuh"
#include "store.cuh"

namespace pytk {

template <class Tile, int Slots>
struct Accumulate : Store<Tile, Slots> {
  static_assert(!Tile::swapped && !Tile::gated, "it needs a tile that is neither swapped nor gated");
  static_assert(Tile::cols % chunk_width(Tile::cols, 4) == 0, "chunks that overlap would be added twice");
  using store = Store<Tile, Slots>;
  using params = AccumulateParams;
  static constexpr Features supports = Feature::accumulate;
  static constexpr bool passes_integers = false;

  PYTK_DEVICE static void gather(const auto& c, Nothing& nothing) { Residual<Tile>::gather(c, nothing); }

  PYTK_DEVICE static void apply(const auto& c, auto values) {
    if (!c.params.adds_by_tma) {
      Residual<Tile>::apply(c, values);
      return store::apply(c, values);
    }
    // Such an output's rows are aligned and in no groups, so TMA can clip every chunk.
    store::template send_chunks<DType::fp32>(c, c.corner, values,
                                             [&](auto chunks, int first, int end, uint32_t slots) {
                                               if (!elect_one()) return;
#pragma unroll
                                               for (int slot = 0; slot < Slots; ++slot) {
                                                 if (first + slot < end)
                                                   tma::add(c.maps.out, chunks.corner(c.corner, first + slot),
                                                            c.params.policy, slots + slot * slot_bytes);
                                               }
                                             });
  }
};

}  // namespace pytk
