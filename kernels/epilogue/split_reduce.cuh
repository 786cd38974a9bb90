// Adds up a tile whose K was split over a cluster, with no workspace and always in the same order.
//
// Warp i of the tile belongs to block i % split. Once every block has left its input stages, the other
// blocks' warps send their registers into the owner's spent stages. The stores signal a semaphore themselves,
// which spares the microsecond that a cluster-wide fence costs. The owner then finishes as if it had summed
// all of K. Stages are never refilled afterwards: a cluster that splits K takes only one tile.
#pragma once

#include "../hopper/sync.cuh"
#include "../hopper/tile.cuh"
#include "../hopper/tma.cuh"

namespace pytk {

template <class Tile>
struct SplitReduce {
  using sum_type = typename Tile::sum_type;
  static constexpr int quads = Tile::sums::size / 4;

  static constexpr bool possible = Tile::tile_m <= max_piece;

  static constexpr int most_parts() {
    if (!possible) return 1;
    int most = 0;
    for (int split = 2; split <= max_cluster_size; ++split)
      most = std::max(most, ceil_div(Tile::warps, split) * (split - 1));
    return most;
  }

  struct alignas(16) Quad {
    sum_type at[4];
  };
  struct finish_block {
    Quad parts[most_parts()][quads][32];
  };
  struct scratch_block {
    kittens::semaphore parts_arrived[Tile::warps];
  };

  // Each consumer warp calls this before the cluster first meets.
  PYTK_DEVICE static void prepare(int split, scratch_block& scratch) {
    kittens::semaphore& arrived = scratch.parts_arrived[uniform_warp_id()];
    kittens::init_semaphore(arrived, 1, 0);
    __syncwarp();
    kittens::tma::expect_bytes(arrived, (split - 1) * sizeof(finish_block::parts[0]));
  }

  // Returns whether this warp now holds whole sums. Warps that are not `wanted` only join the meeting.
  //
  // A vector store puts its first value in an even register, as wgmma does. `Crossed` swaps neighbours, so
  // that a promoted total and its partial sum lie in different register banks and add at full rate.
  template <bool Crossed>
  PYTK_DEVICE static bool run(const Divisor& split, bool wanted, typename Tile::sums& sums,
                              scratch_block& scratch, finish_block& block) {
    cluster_meet();
    if (!wanted) return false;
    const int warp = uniform_warp_id(), rank = cluster_rank(), lane = kittens::laneid();
    int owner = warp;
    const int first_part = split.split(owner) * (split.value - 1);
    if (rank != owner) {
      const uint32_t to =
          in_block(shared_address(&block.parts[first_part + rank - (rank > owner)][0][lane]), owner);
      const uint32_t arrived = in_block(shared_address(&scratch.parts_arrived[warp]), owner);
#pragma unroll
      for (int quad = 0; quad < quads; ++quad)
        send<Crossed>(to + quad * 32 * sizeof(Quad), sums.at + 4 * quad, arrived);
      return false;
    }
    kittens::tma::cluster::wait(scratch.parts_arrived[warp], 0);
    sums.pin();
#pragma unroll 1
    for (int part = first_part; part < first_part + split.value - 1; ++part) {
#pragma unroll
      for (int quad = 0; quad < quads; ++quad) {
        const Quad received = block.parts[part][quad][lane];
#pragma unroll
        for (int i = 0; i < 4; ++i) sums.at[4 * quad + i] += received.at[i ^ Crossed];
      }
    }
    return true;
  }

 private:
  template <bool Crossed>
  PYTK_DEVICE static void send(uint32_t to, const sum_type* four, uint32_t arrived) {
    const auto word = [&](int i) { return reinterpret_cast<const uint32_t&>(four[i ^ Crossed]); };
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::
            "r"(to),
        "r"(word(0)), "r"(word(1)), "r"(word(2)), "r"(word(3)), "r"(arrived)
        : "memory");
  }
};

}  // namespace pytk
