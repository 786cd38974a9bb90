// The loader of an NVFP4 x. wgmma takes that operand only from shared memory, so helper warps decode it into
// the stage. A third consumer warpgroup cannot share that work: ptxas then spills, or serialises wgmma.
//
// A task's x is divided into shares, which are dealt round the helpers. Each fetches its next share into a
// buffer of its own while it decodes this one, so a stage that falls free does not wait for x's codes.
#pragma once

#include "../../gemm/part.cuh"
#include "../../sm90/sync.cuh"
#include "tile.cuh"

namespace pytk::nvfp4 {

template <class Tile, KOrder Order = KOrder::natural>
struct XLoader : LoaderBase<Tile> {
  using params = XParams;
  static constexpr Side side = Side::x;
  static constexpr KOrder k_order = Order;
  static constexpr OperandTraits traits{.format = format_name,
                                        .variants = variant_bits(Layout::linear, Layout::blocked),
                                        .type = Tile::x_type,
                                        .decoded = true};
  static constexpr int helper_warps = 7, helper_registers = 96;
  static constexpr int shares_down = Tile::tile_m / share_rows,
                       shares = shares_down * Tile::slabs / share_slabs;
  static_assert(size_of(Tile::x_type) == 2 && Tile::tile_m % share_rows == 0 &&
                    Tile::slabs % share_slabs == 0,
                "x is decoded to 16 bits, in whole shares");
  static_assert(shares <= helper_warps, "a helper takes at most one share of a stage");

  using x_share = CodedTile<share_rows, share_slabs>;
  struct stage {
    slab_tile<Tile::x_type, Tile::tile_m> slabs[Tile::slabs];
  };
  struct scratch_block {
    alignas(1024) x_share codes[helper_warps];
    kittens::semaphore codes_arrived[helper_warps];
  };
  struct producer_state {
    unsigned share;
    int phase = 0;
  };

  PYTK_DEVICE static void prefetch_maps(const auto& c) {
    tma::prefetch_map(c.maps.codes);
    tma::prefetch_map(c.maps.scales);
  }

  PYTK_DEVICE static void help_begin(const auto& c, producer_state& state, int helper) {
    if (c.round == 0) {
      kittens::init_semaphore(c.scratch.codes_arrived[helper], 1, 0);
      __syncwarp();
    }
    state.share = helper;
    fetch(c, state.share, helper);
  }

  PYTK_DEVICE static void help_load(const auto& c, producer_state& state, stage& to, int helper, int iter,
                                    kittens::semaphore& arrived) {
    if (state.share / shares == iter) decode_share(c, state, to, helper);
    arrive_as_warp(arrived);
  }

  PYTK_DEVICE static auto operand(const auto&, Nothing&, const stage& from, int) {
    return SharedOperand<false>::of(&from);
  }

 private:
  PYTK_DEVICE static int first_row(unsigned share) { return share % shares_down * share_rows; }
  PYTK_DEVICE static int first_slab(unsigned share) { return share / shares_down * share_slabs; }

  PYTK_DEVICE static Origin origin_of(const auto& c, unsigned share) {
    const Layout layout = c.params.layout;
    __builtin_assume(layout != Layout::prepacked);
    return {layout, c.task.row + first_row(share), c.task.k_begin * Tile::slabs + first_slab(share),
            c.params.k_blocks};
  }

  PYTK_DEVICE static void fetch(const auto& c, unsigned share, int helper) {
    if (share >= c.task.k_iters * shares || !elect_one()) return;
    kittens::semaphore& arrived = c.scratch.codes_arrived[helper];
    tma::expect(arrived, c.params.bytes);
    c.scratch.codes[helper].load(c.params, c.maps, origin_of(c, share), c.task.batch,
                                 shared_address(&arrived));
  }

  PYTK_DEVICE static void decode_share(const auto& c, producer_state& state, stage& to, int helper) {
    kittens::wait(c.scratch.codes_arrived[helper], state.phase);
    state.phase ^= 1;
    const int lane = kittens::laneid();
    const Origin origin = origin_of(c, state.share);
    const x_share& coded = c.scratch.codes[helper];

    uint4 segments[4];
    uint32_t scales[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint8_t* four = coded.slab_scales(origin, i / 2) + coded.scale_offset(origin, lane, 0);
      segments[i] = coded.segment(lane, i);
      scales[i] = widen_scales<Tile::x_type>(
          (*reinterpret_cast<const uint32_t*>(four) & coded.scale_mask(origin, i / 2 * 4)) >> i % 2 * 16);
    }
    const uint32_t tile = shared_address(&to.slabs[first_slab(state.share % shares)]);
    const int row = first_row(state.share) + lane;
    __syncwarp();
    state.share += helper_warps;
    fetch(c, state.share, helper);
    __syncwarp();

    const uint32_t line = tile + row * slab_bytes + lane % 8 * 16;
#pragma unroll
    for (int word = 0; word < 4; ++word) decode(line, word, segments, scales);
    fence_for_tma();
    __syncwarp();
  }

  // Writes the 32 values that lanes 0 to 3 of a quad multiply with this word of theirs.
  PYTK_DEVICE static void decode(uint32_t line, int word, const uint4 (&segments)[4],
                                 const uint32_t (&scales)[4]) {
    constexpr bool by_words = Order == KOrder::by_words;
    using decoded = Decoded<Tile::x_type>;
    const auto of_lane = [&](int t) {
      const uint32_t plain[] = {segments[t].x, segments[t].y, segments[t].z, segments[t].w};
      return decoded(by_words ? plain[word] : gather_pairs(segments[word], t));
    };
    const decoded words[] = {of_lane(0), of_lane(1), of_lane(2), of_lane(3)};
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const auto value = [&](int t) {
        return words[t].scaled(pair, scales[by_words ? t : word], (by_words ? word : pair) / 2);
      };
      asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"((line ^ (word % 2 * 4 + pair) * 16) +
                                                                    word / 2 * Tile::tile_m * slab_bytes),
                   "r"(value(0)), "r"(value(1)), "r"(value(2)), "r"(value(3))
                   : "memory");
    }
  }
};

}  // namespace pytk::nvfp4
