// Stages whose w is NVFP4. It stays in that form until the consumers read it.
#pragma once

#include "../hopper/drivers.cuh"
#include "../hopper/nvfp4_tile.cuh"
#include "../hopper/sync.cuh"
#include "../hopper/tile.cuh"

namespace pytk {

template <class Tile, bool Permutable>
struct Nvfp4Weights {
  using globals = Nvfp4GemmGlobals;
  using x_tile = slab_tile<Tile::x_type, Tile::tile_m>;
  using w_tile = Nvfp4Tile<Tile::tile_n, Tile::slabs>;

  PYTK_DEVICE static void prefetch_maps(const globals& g) {
    tma::prefetch_map(g.w_map);
    tma::prefetch_map(g.w_scale_map);
    tma::prefetch_map(g.x_map);
    if constexpr (Permutable) tma::prefetch_map(g.x_scale_map);
  }

  template <class Args>
  PYTK_DEVICE static auto operand_a(const Args& args) {
    return Nvfp4Operand<Tile::tile_n, Tile::slabs, Permutable>{args.input.w, w_origin(args), args.state.warp};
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
    return {args.globals.w_blocks.layout, args.common.work.col, first_slab(args), args.globals.k_blocks};
  }

  template <class Args>
  PYTK_DEVICE static void load_w(Args& args) {
    const globals& g = args.globals;
    const int batch = args.common.work.batch;
    args.input.w.load(g.w_map, g.w_scale_map, w_origin(args), batch * g.w.batch_step,
                      batch * g.w_blocks.batch_step, g.w.policy, shared_address(&args.inputs_arrived));
  }
};

// x is 16-bit, and a pair of blocks may share it.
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
  struct producer_state {};

  PYTK_DEVICE static void prepare(scratch_block&) {}
  PYTK_DEVICE static void advance(producer_state&) {}

  template <bool SharesX, bool, class Args>
  PYTK_DEVICE static void load(Args& args) {
    const GemmGlobals& g = args.globals;
    const TileWork& work = args.common.work;
    base::load_w(args);
    const int skip = SharesX * (blockIdx.x % 2) * Tile::tile_m / 2;
#pragma unroll
    for (int slab = 0; slab < Tile::slabs; ++slab) {
      tma::load<SharesX>(
          shared_address(&args.input.x[slab]) + skip * slab_bytes, g.x_map,
          {(base::first_slab(args) + slab) * nvfp4_slab, work.row + skip, work.batch * g.x.batch_step},
          g.x.policy, shared_address(&args.inputs_arrived));
    }
  }
};

// x is NVFP4 too. wgmma takes that operand only from shared memory, so helper warps decode it there. The
// codes' arrival has semaphores of its own, and the helpers' arrival completes the stage. A stage has fewer
// shares than there are helpers, so one stage's waits overlap the next one's arithmetic.
template <class Tile, int Stages>
struct Nvfp4PairInputs : Nvfp4Weights<Tile, true> {
  using base = Nvfp4Weights<Tile, true>;
  using x_codes = Nvfp4Tile<Tile::tile_m, Tile::slabs>;
  static constexpr Nvfp4Operands nvfp4 = Nvfp4Operands::both;
  static constexpr int helper_warps = 7, shares = 4;
  static constexpr int chunks_per_thread = Tile::tile_m * 2 * Tile::slabs / (32 * shares);
  static_assert(chunks_per_thread > 0, "each helper thread needs a chunk");

  struct input_block {
    typename base::x_tile x[Tile::slabs];
    typename base::w_tile w;
    x_codes coded_x;
  };
  struct scratch_block {
    kittens::semaphore codes_arrived[Stages];
  };
  struct producer_state : Ring<Stages> {
    int first_helper = 0;  // shares are dealt round the helpers, starting here
  };

  // The whole block calls it, once.
  PYTK_DEVICE static void prepare(scratch_block& scratch) {
    if (uniform_warp_id() == 0) {
      for (kittens::semaphore& arrived : scratch.codes_arrived) kittens::init_semaphore(arrived, 1, 0);
    }
    __syncthreads();
  }

  PYTK_DEVICE static void advance(producer_state& state) {
    state.advance();
    state.first_helper += state.first_helper + shares < helper_warps ? shares : shares - helper_warps;
  }

  template <bool, bool, class Args>
  PYTK_DEVICE static void load(Args& args) {
    const Nvfp4GemmGlobals& g = args.globals;
    const int batch = args.common.work.batch;
    kittens::semaphore& arrived = args.scratch.inputs.codes_arrived[args.state.inputs.stage];
    tma::expect(arrived, g.x_bytes);
    args.input.coded_x.load(g.x_map, g.x_scale_map, x_origin(args), batch * g.x.batch_step,
                            batch * g.x_blocks.batch_step, g.x.policy, shared_address(&arrived));
    base::load_w(args);
  }

  template <class Args>
  PYTK_DEVICE static void help_load(Args& args, int helper) {
    const int ahead = helper - args.state.inputs.first_helper,
              share = ahead < 0 ? ahead + helper_warps : ahead;
    if (share < shares) decode_share(args, share);
    if (elect_one()) kittens::arrive(args.inputs_arrived);
  }

 private:
  template <class Args>
  PYTK_DEVICE static void decode_share(Args& args, int share) {
    const producer_state& ring = args.state.inputs;
    kittens::wait(args.scratch.inputs.codes_arrived[ring.stage], ring.phase);
    const int thread = 32 * share + kittens::laneid();
    const int row = thread % Tile::tile_m, first = thread / Tile::tile_m * chunks_per_thread;
    const auto origin = x_origin(args);
    const x_codes& coded = args.input.coded_x;
    const bool natural = args.globals.w_blocks.layout == Nvfp4Layout::prepacked;

    uint4 words[chunks_per_thread];
    uint32_t scales[chunks_per_thread];
#pragma unroll
    for (int i = 0; i < chunks_per_thread; ++i) {
      const int chunk = first + i;
      words[i] = coded.chunk(row, chunk);
      const uint32_t two =
          reinterpret_cast<const uint16_t*>(coded.scales_of(origin, row, chunk / 2))[chunk % 2];
      scales[i] = coded.inside_k(origin, 2 * chunk + 1) ? two
                  : coded.inside_k(origin, 2 * chunk)   ? two & 0xff
                                                        : 0;
    }
    const auto decode_all = [&](auto in_natural_order) {
#pragma unroll
      for (int i = 0; i < chunks_per_thread; ++i)
        decode<in_natural_order.value>(shared_address(args.input.x), row, first + i, words[i], scales[i]);
    };
    natural ? decode_all(std::true_type{}) : decode_all(std::false_type{});
    fence_for_tma();
    __syncwarp();
  }

  template <class Args>
  PYTK_DEVICE static typename x_codes::Origin x_origin(const Args& args) {
    const Nvfp4Layout layout = args.globals.x_blocks.layout;
    __builtin_assume(layout != Nvfp4Layout::prepacked);
    return {layout, args.common.work.row, base::first_slab(args), args.globals.k_blocks};
  }

  // Word t becomes what lane t of a quad multiplies: the order that Nvfp4Operand gives w.
  template <bool Natural>
  PYTK_DEVICE static void decode(uint32_t tile, int row, int chunk, uint4 codes, uint32_t two_scales) {
    using decoded = Decoded<Tile::x_type>;
    const auto word = [&](int t, uint32_t plain) {
      return decoded(Natural ? gather_pairs(codes, t) : plain);
    };
    const decoded words[] = {word(0, codes.x), word(1, codes.y), word(2, codes.z), word(3, codes.w)};
    const uint32_t scales = widen_scales<Tile::x_type>(two_scales);
    const uint32_t line = tile + (chunk / 2 * Tile::tile_m + row) * slab_bytes;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const auto value = [&](int t) { return words[t].scaled(pair, scales, (Natural ? pair : t) / 2); };
      asm volatile(
          "st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(line + ((chunk % 2 * 4 + pair) ^ row % 8) * 16),
          "r"(value(0)), "r"(value(1)), "r"(value(2)), "r"(value(3))
          : "memory");
    }
  }
};

}  // namespace pytk
