// Adds split-K to a tile scheduler: the blocks of a cluster each sum a range of one tile's K. It needs no
// workspace, and always adds in the same order.
//
// Warp i of the tile belongs to block i % split. Once every block has left its input stages, the other
// blocks' warps send their registers into the owner's spent stages. The stores signal a semaphore themselves:
// a cluster-wide fence and remote reads cost 1 to 3.5 us. The owner then finishes as if it had summed all of
// K. The stages are never refilled, so the planner gives a cluster that splits K only one tile.
#pragma once

#include "../../sm90/sync.cuh"
#include "../part.cuh"
#include "quad.cuh"

namespace pytk {

template <class Scheduler>
struct SplitK : Scheduler {
  using Tile = typename Scheduler::tile;
  static_assert(Tile::tile_m <= max_wgmma_cols,
                "a tile that is taller than one TMA box needs its cluster for multicast, so cannot split K");
  static constexpr bool splits_k = true;
  using quad_type = Quad<typename Tile::sum_type>;
  static constexpr int quads = Tile::sums::size / 4;

  // The most warps' sums that one block receives.
  static constexpr int most_received() {
    int most = 0;
    for (int split = 2; split <= max_cluster_size; ++split)
      most = std::max(most, ceil_div(Tile::warps, split) * (split - 1));
    return most;
  }

  struct finish_block {
    quad_type received[most_received()][quads][32];
  };
  struct scratch_block {
    kittens::semaphore sums_arrived[Tile::warps];
  };

  PYTK_DEVICE static void prepare(const auto& c) {
    kittens::semaphore& arrived = c.scratch.sums_arrived[uniform_warp_id()];
    kittens::init_semaphore(arrived, 1, 0);
    __syncwarp();
    kittens::tma::expect_bytes(arrived, (c.shape.cluster.k - 1) * sizeof(finish_block::received[0]));
  }

  PYTK_DEVICE static bool meets_to_reduce(const auto& c) { return c.shape.cluster.k > 1; }

  template <bool Promoted>
  PYTK_DEVICE static bool reduce(const auto& c, bool wanted, typename Tile::sums& sums, finish_block& block) {
    if (!meets_to_reduce(c)) return wanted;
    cluster_meet();
    if (!wanted) return false;
    const Divisor& split = c.shape.cluster.blocks;
    const int warp = uniform_warp_id(), rank = cluster_rank(), lane = kittens::laneid();
    int owner = warp;
    const int first = split.split(owner) * (split.value - 1);
    if (rank != owner) {
      const uint32_t to =
          in_block(shared_address(&block.received[first + rank - (rank > owner)][0][lane]), owner);
      const uint32_t arrived = in_block(shared_address(&c.scratch.sums_arrived[warp]), owner);
#pragma unroll
      for (int quad = 0; quad < quads; ++quad)
        send(to + quad * 32 * sizeof(quad_type), quad_type::template bits_of<Promoted>(sums.at + 4 * quad),
             arrived);
      return false;
    }
    kittens::tma::cluster::wait(c.scratch.sums_arrived[warp], 0);
    sums.pin();
#pragma unroll 1
    for (int sender = first; sender < first + split.value - 1; ++sender) {
#pragma unroll
      for (int quad = 0; quad < quads; ++quad) {
        const quad_type received = block.received[sender][quad][lane];
        received.template add_to<Promoted>(sums.at + 4 * quad);
      }
    }
    return true;
  }

 private:
  PYTK_DEVICE static void send(uint32_t to, uint4 bits, uint32_t arrived) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::
            "r"(to),
        "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w), "r"(arrived)
        : "memory");
  }
};

}  // namespace pytk
