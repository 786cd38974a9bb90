// Adds stream-K to a tile scheduler: the whole card shares the K of a short last wave, as stream_k_wave.h
// lays out. Partial sums pass through a workspace, from each warp to the same warp of the tile's owner, which
// always adds them in the same order.
//
// The workspace needs no clearing. A flag is raised by writing the launch's own random token, and its reader
// lowers it again, so a captured graph can replay the launch.
#pragma once

#include "../../abi/test_hooks.h"
#include "../../sm90/sync.cuh"
#include "dense.cuh"
#include "quad.cuh"

namespace pytk {

// Only a dense call has such a wave, so a grouped one is left to `Scheduler`.
template <class Scheduler>
struct StreamK : Scheduler {
  using Tile = typename Scheduler::tile;
  using params = WithStreamK<typename Scheduler::params>;
  static constexpr bool streams_k = true;

  PYTK_DEVICE static Task next(const auto& c, typename Scheduler::cursor& at, int round) {
    const bool is_whole = round < c.params.whole_waves;
    if (is_usual(is_whole && !Scheduler::reads_memory(c)))
      return DenseScheduler<Tile>::task_of(c, blockIdx.x, round);
    if (is_whole && Scheduler::reads_memory(c)) return Scheduler::next(c, at, round);
    const auto [share, tile] = place_of(c, round);
    Task task = DenseScheduler<Tile>::task_of(c, tile, c.params.whole_waves);
    task.k_begin = share.k_begin, task.k_iters = share.k_iters;
    return task;
  }

  template <bool Promoted>
  PYTK_DEVICE static bool reduce(const auto& c, bool wanted, typename Tile::sums& sums,
                                 typename Scheduler::finish_block& block) {
    const StreamKWave& wave = c.maps.wave;
    const bool is_whole = c.round < c.params.whole_waves;
    if (is_usual(is_whole && !Scheduler::meets_to_reduce(c))) return wanted;
    if (is_whole) return Scheduler::template reduce<Promoted>(c, wanted, sums, block);
    if (!wanted) return false;
    const auto [share, tile] = place_of(c, c.round);
    Partial* partials =
        static_cast<Partial*>(c.maps.workspace) + (tile * Tile::warps + c.warp) * wave.partials();
    if (share.range > 0) {
      send<Promoted>(partials[share.range - 1], sums, c.maps.token);
      return false;
    }
    await(partials, wave.partials(), c.maps.token);
#pragma unroll 1
    for (int sender = PYTK_HOOKED(drop_a_partial_sum); sender < wave.partials(); ++sender)
      add<Promoted>(partials[sender], sums);
    return true;
  }

 private:
  using quad_type = Quad<typename Tile::sum_type>;
  static constexpr int quads = Tile::sums::size / 4;

  struct Partial {
    alignas(partial_flag_bytes) uint64_t flag;
    alignas(partial_flag_bytes) uint4 sums[quads][32];
  };
  static_assert(sizeof(Partial) == partial_bytes(Tile::cols));

  // A kernel starts with a cold instruction cache, so a short one is slowed by every jump over code.
  // This keeps a condition from being split into several jumps.
  PYTK_DEVICE static bool is_usual(bool condition) { return __all_sync(~0u, condition); }

  struct Place {
    StreamKShare share;
    int tile;  // in the wave
  };

  PYTK_DEVICE static Place place_of(const auto& c, int round) {
    int rank;
    // Given blockIdx.x, the compiler works this out at the start and holds it in registers through every
    // task.
    asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(rank));
    const Divisor& blocks = c.shape.cluster.blocks;
    const StreamKShare share = c.maps.wave.share(blocks.split(rank), round - c.params.whole_waves);
    return {share, share.patch * blocks.value + rank};
  }

  template <bool Promoted>
  PYTK_DEVICE static void send(Partial& to, const typename Tile::sums& sums, uint64_t token) {
#pragma unroll
    for (int quad = 0; quad < quads; ++quad)
      __stcg(&to.sums[quad][kittens::laneid()], quad_type::template bits_of<Promoted>(sums.at + 4 * quad));
    __syncwarp();
    if (elect_one())
      asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(&to.flag), "l"(token) : "memory");
    __syncwarp();
  }

  PYTK_DEVICE static void await(Partial* partials, int count, uint64_t token) {
    uint64_t* flag = &partials[min(kittens::laneid(), count - 1)].flag;
    uint64_t seen;
    do {
      asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(flag) : "memory");
    } while (__any_sync(~0u, seen != token));
    __syncwarp();
    __stcg(flag, uint64_t{0});
  }

  template <bool Promoted>
  PYTK_DEVICE static void add(const Partial& from, typename Tile::sums& sums) {
#pragma unroll
    for (int quad = 0; quad < quads; ++quad) {
      const uint4 bits = __ldcg(&from.sums[quad][kittens::laneid()]);
      std::bit_cast<quad_type>(bits).template add_to<Promoted>(sums.at + 4 * quad);
    }
  }
};

}  // namespace pytk
