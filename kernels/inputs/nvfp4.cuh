// Stages whose w is NVFP4. It stays in that form until the consumers read it.
#pragma once

#include "../hopper/nvfp4_operand.cuh"
#include "../hopper/sync.cuh"
#include "../hopper/tile.cuh"
#include "source.cuh"

namespace pytk {

template <class Tile, bool PermutesK>
struct Nvfp4Weights {
  using globals = Nvfp4GemmGlobals;
  using x_tile = slab_tile<Tile::x_type, Tile::tile_m>;
  using w_tile = Nvfp4Tile<Tile::tile_n, Tile::slabs>;
  using w_operand = std::conditional_t<PermutesK, ChunkOperand<Tile::x_type, Tile::tile_n, Tile::slabs>,
                                       GatheredOperand<Tile::x_type, Tile::tile_n, Tile::slabs>>;
  static constexpr bool permutes_k = PermutesK;

  struct consumer_state {
    uint32_t scale_offset;
  };

  PYTK_DEVICE static void prefetch_maps(const globals& g) {
    tma::prefetch_map(g.w_maps.whole);
    tma::prefetch_map(g.w_scale_map);
    TileSource::prefetch(g.x_maps, g.x);
    if (g.share_bytes) tma::prefetch_map(g.x_scale_map);
  }

  template <class Args>
  PYTK_DEVICE static void begin(Args& args) {
    uint32_t& offset = args.state.inputs.scale_offset;
    offset = w_operand::scale_offset({args.globals.w_blocks.layout, args.common.work.col}, args.common.warp);
    asm volatile("" : "+r"(offset));  // or the K loop works it out afresh each time
  }

  template <class Args>
  PYTK_DEVICE static auto operand_a(const Args& args) {
    return w_operand(args.input.w, w_origin(args), args.common.warp, args.state.inputs.scale_offset);
  }

  template <class Args>
  PYTK_DEVICE static auto operand_b(const Args& args) {
    return Tile::operand_b::of(&args.input.x);
  }

 protected:
  template <class Args>
  PYTK_DEVICE static int first_slab(const Args& args) {
    return (args.common.work.k_begin + args.iter) * Tile::slabs;
  }

  template <class Args>
  PYTK_DEVICE static typename w_tile::Origin w_origin(const Args& args) {
    const Nvfp4Layout layout = args.globals.w_blocks.layout;
    __builtin_assume(!PermutesK || layout != Nvfp4Layout::prepacked);
    return {layout, args.common.work.col, first_slab(args), args.globals.k_blocks};
  }

  template <class Args>
  PYTK_DEVICE static void load_w(Args& args) {
    const globals& g = args.globals;
    const int batch = args.common.work.batch;
    args.input.w.load(g.w_maps.whole, g.w_scale_map, w_origin(args), batch * g.w.batch_step,
                      batch * g.w_blocks.batch_step, g.w.policy, shared_address(&args.inputs_arrived));
  }
};

// x is 16-bit, and a row of blocks may share it.
template <class Tile>
struct Nvfp4WeightInputs : Nvfp4Weights<Tile, false> {
  using base = Nvfp4Weights<Tile, false>;
  static constexpr Nvfp4Operands nvfp4 = Nvfp4Operands::w;
  static constexpr int helper_warps = 0;

  struct input_block {
    typename base::x_tile x[Tile::slabs];
    typename base::w_tile w;
  };
  struct scratch_block {};
  struct producer_state {
    TileSource x;
    PYTK_DEVICE int bytes_saved() const { return x.bytes_saved; }
  };

  PYTK_DEVICE static void aim(const GemmGlobals& g, const TileWork& work, producer_state& state) {
    state.x = TileSource::of_x<Tile::tile_m>(g, work);
  }

  template <bool SharesX, bool, class Args>
  PYTK_DEVICE static void load(Args& args) {
    const GemmGlobals& g = args.globals;
    const TileWork& work = args.common.work;
    base::load_w(args);
    const TileSource& from = args.state.inputs.x;
    const int skip = SharesX * from.skip;
#pragma unroll
    for (int slab = 0; slab < Tile::slabs; ++slab) {
      tma::load<SharesX>(
          shared_address(&args.input.x[slab]) + skip * slab_bytes, *from.map,
          {(base::first_slab(args) + slab) * nvfp4_slab, from.row + skip, work.batch * g.x.batch_step},
          g.x.policy, shared_address(&args.inputs_arrived), from.ranks);
    }
  }
};

}  // namespace pytk
