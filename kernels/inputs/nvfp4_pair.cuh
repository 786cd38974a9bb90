// Stages whose x is NVFP4 too. wgmma takes that operand only from shared memory, so helper warps decode it
// there, and their arrival completes the stage.
//
// A task's x is cut into shares, which are dealt round the helpers. Each fetches its next share into a buffer
// of its own while it decodes this one, so a stage that falls free does not wait for x's codes.
#pragma once

#include "nvfp4.cuh"

namespace pytk {

template <class Tile, bool PermutesK>
struct Nvfp4PairInputs : Nvfp4Weights<Tile, PermutesK> {
  using base = Nvfp4Weights<Tile, PermutesK>;
  using x_share = Nvfp4Tile<share_rows, share_slabs>;
  static constexpr Nvfp4Operands nvfp4 = Nvfp4Operands::both;
  static constexpr int helper_warps = 7;
  static constexpr int shares_down = Tile::tile_m / share_rows,
                       shares = shares_down * Tile::slabs / share_slabs;
  static_assert(shares > 0 && shares <= helper_warps, "a helper takes at most one share of a stage");

  struct input_block {
    typename base::x_tile x[Tile::slabs];
    typename base::w_tile w;
  };
  struct scratch_block {
    alignas(1024) x_share codes[helper_warps];
    kittens::semaphore codes_arrived[helper_warps];
  };
  struct producer_state {
    unsigned share;
    int phase = 0;
    PYTK_DEVICE int bytes_saved() const { return 0; }
  };

  PYTK_DEVICE static void aim(const GemmGlobals&, const TileWork&, producer_state&) {}

  template <bool, bool, class Args>
  PYTK_DEVICE static void load(Args& args) {
    base::load_w(args);
  }

  template <class Args>
  PYTK_DEVICE static void help_begin(Args& args, int helper) {
    if (args.task_iter == 0) {
      kittens::init_semaphore(args.scratch.inputs.codes_arrived[helper], 1, 0);
      __syncwarp();
    }
    args.state.inputs.share = helper;
    fetch(args, helper);
  }

  template <class Args>
  PYTK_DEVICE static void help_load(Args& args, int helper) {
    if (args.state.inputs.share / shares == args.iter) decode_share(args, helper);
    if (elect_one()) kittens::arrive(args.inputs_arrived);
  }

 private:
  PYTK_DEVICE static int first_row(unsigned share) { return share % shares_down * share_rows; }
  PYTK_DEVICE static int first_slab(unsigned share) { return share / shares_down * share_slabs; }

  template <class Args>
  PYTK_DEVICE static typename x_share::Origin x_origin(const Args& args) {
    const TileWork& work = args.common.work;
    const Nvfp4Layout layout = args.globals.x_blocks.layout;
    __builtin_assume(layout != Nvfp4Layout::prepacked);
    const unsigned share = args.state.inputs.share;
    return {layout, work.row + first_row(share), work.k_begin * Tile::slabs + first_slab(share),
            args.globals.k_blocks};
  }

  template <class Args>
  PYTK_DEVICE static void fetch(Args& args, int helper) {
    const Nvfp4GemmGlobals& g = args.globals;
    if (args.state.inputs.share >= args.num_iters * shares || !elect_one()) return;
    const int batch = args.common.work.batch;
    kittens::semaphore& arrived = args.scratch.inputs.codes_arrived[helper];
    tma::expect(arrived, g.share_bytes);
    args.scratch.inputs.codes[helper].load(g.x_maps.whole, g.x_scale_map, x_origin(args),
                                           batch * g.x.batch_step, batch * g.x_blocks.batch_step, g.x.policy,
                                           shared_address(&arrived));
  }

  template <class Args>
  PYTK_DEVICE static void decode_share(Args& args, int helper) {
    producer_state& state = args.state.inputs;
    kittens::wait(args.scratch.inputs.codes_arrived[helper], state.phase);
    state.phase ^= 1;
    const int lane = kittens::laneid();
    const auto origin = x_origin(args);
    const x_share& coded = args.scratch.inputs.codes[helper];

    uint4 chunks[4];
    uint32_t scales[4];
#pragma unroll
    for (int chunk = 0; chunk < 4; ++chunk) {
      const uint8_t* four = coded.slab_scales(origin, chunk / 2) + coded.scale_offset(origin, lane, 0);
      chunks[chunk] = coded.chunk(lane, chunk);
      scales[chunk] = widen_scales<Tile::x_type>(
          (*reinterpret_cast<const uint32_t*>(four) & coded.scale_mask(origin, chunk / 2 * 4)) >>
          chunk % 2 * 16);
    }
    const uint32_t tile = shared_address(&args.input.x[first_slab(state.share % shares)]);
    const int row = first_row(state.share) + lane;
    __syncwarp();
    state.share += helper_warps;
    fetch(args, helper);
    __syncwarp();

    const uint32_t line = tile + row * slab_bytes + lane % 8 * 16;
#pragma unroll
    for (int word = 0; word < 4; ++word) decode(line, word, chunks, scales);
    fence_for_tma();
    __syncwarp();
  }

  // Writes the 32 values that lanes 0 to 3 of a quad multiply with this word of theirs.
  PYTK_DEVICE static void decode(uint32_t line, int word, const uint4 (&chunks)[4],
                                 const uint32_t (&scales)[4]) {
    using decoded = Decoded<Tile::x_type>;
    const auto of_lane = [&](int t) {
      const uint32_t plain[] = {chunks[t].x, chunks[t].y, chunks[t].z, chunks[t].w};
      return decoded(PermutesK ? plain[word] : gather_pairs(chunks[word], t));
    };
    const decoded words[] = {of_lane(0), of_lane(1), of_lane(2), of_lane(3)};
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const auto value = [&](int t) {
        return words[t].scaled(pair, scales[PermutesK ? t : word], (PermutesK ? word : pair) / 2);
      };
      asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"((line ^ (word % 2 * 4 + pair) * 16) +
                                                                    word / 2 * Tile::tile_m * slab_bytes),
                   "r"(value(0)), "r"(value(1)), "r"(value(2)), "r"(value(3))
                   : "memory");
    }
  }
};

}  // namespace pytk
