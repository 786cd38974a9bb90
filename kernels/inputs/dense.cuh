// Stages whose x and w both go straight from the copy engine to wgmma.
#pragma once

#include "../abi/fusion.h"
#include "../hopper/tile.cuh"
#include "source.cuh"

namespace pytk {

template <class Tile, class Globals = GemmGlobals, bool Gated = false>
struct DenseInputs {
  using globals = Globals;
  static constexpr Nvfp4Operands nvfp4 = Nvfp4Operands::none;
  static constexpr int helper_warps = 0;
  static constexpr bool permutes_k = false;
  static constexpr int w_box = Tile::w_transposed ? 64 : Tile::tile_n;

  struct input_block {
    slab_tile<Tile::x_type, Tile::tile_m> x[Tile::slabs];
    slab_tile<Tile::w_type, Tile::tile_n> w[Tile::slabs];
  };
  struct scratch_block {};
  struct producer_state {
    TileSource x, w;
    PYTK_DEVICE int bytes_saved() const { return x.bytes_saved + w.bytes_saved; }
  };
  struct consumer_state {};

  PYTK_DEVICE static void prefetch_maps(const globals& g) {
    TileSource::prefetch(g.x_maps, g.x);
    TileSource::prefetch(g.w_maps, g.w);
  }

  PYTK_DEVICE static void aim(const globals& g, const TileWork& work, producer_state& state) {
    state = {TileSource::of_x<Tile::tile_m>(g, work), TileSource::of_w<w_box>(g, work)};
  }

  template <bool SharesX, bool SharesW, class Args>
  PYTK_DEVICE static void load(Args& args) {
    const globals& g = args.globals;
    const TileWork& work = args.common.work;
    const TileSource &x_from = args.state.inputs.x, &w_from = args.state.inputs.w;
    const int x_skip = SharesX * x_from.skip, w_skip = SharesW * w_from.skip;
    const int x_batch = work.batch * g.x.batch_step, w_batch = work.batch * g.w.batch_step;
    const uint32_t x = shared_address(&args.input) + x_skip * slab_bytes;
    const uint32_t w = shared_address(&args.input) + sizeof(args.input.x) + w_skip * slab_bytes;
    const int w_row = unsigned(w_from.row + w_skip) / (Gated ? 2 * gate_run : 1);
    const uint32_t arrived = shared_address(&args.inputs_arrived);
#pragma unroll
    for (int slab = 0; slab < Tile::slabs; ++slab) {
      const int k = (work.k_begin + args.iter) * Tile::tile_k + slab * Tile::slab_k;
#pragma unroll 1  // the producer has few registers
      for (int box = 0; box < Tile::tile_n; box += w_box) {
        const tma::Corner at = Tile::w_transposed ? tma::Corner{w_from.row + box, k + w_skip, w_batch}
                                                  : tma::Corner{k, w_row, w_batch};
        tma::load<SharesW, Gated>(w + (slab * Tile::tile_n + box) * slab_bytes, *w_from.map, at, g.w.policy,
                                  arrived, w_from.ranks);
      }
      tma::load<SharesX>(x + slab * Tile::tile_m * slab_bytes, *x_from.map, {k, x_from.row + x_skip, x_batch},
                         g.x.policy, arrived, x_from.ranks);
    }
  }

  template <class Args>
  PYTK_DEVICE static void begin(Args&) {}

  template <class Args>
  PYTK_DEVICE static auto operand_a(const Args& args) {
    const void *x = &args.input.x, *w = &args.input.w;
    return Tile::operand_a::of(Tile::swapped ? w : x).skip_rows(args.state.first_row);
  }

  template <class Args>
  PYTK_DEVICE static auto operand_b(const Args& args) {
    const void *x = &args.input.x, *w = &args.input.w;
    return Tile::operand_b::of(Tile::swapped ? x : w);
  }
};

}  // namespace pytk
