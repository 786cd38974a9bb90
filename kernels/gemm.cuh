// The load-compute-finish template behind every GEMM: out = epilogue(x * w^T).
//
// The producer fills input stages by TMA and the consumer warpgroups free them. In a multicast pair each
// block loads half of the shared operand for both, so a stage is free only when both blocks' consumers have
// left it.
#pragma once

#include "epilogue/split_reduce.cuh"
#include "epilogue/tile_store.cuh"
#include "hopper/tile.cuh"
#include "mainloop/direct.cuh"
#include "mainloop/promoted.cuh"
#include "mainloop/scaled.cuh"
#include "schedule/grouped.cuh"

namespace pytk {

template <class Tile, class Mainloop, class Epilogue>
struct gemm_layout {
  using x_tile = slab_tile<Tile::x_type, Tile::tile_m>;
  using w_tile = slab_tile<Tile::w_type, Tile::tile_n>;

  using globals = GemmGlobals;
  struct input_block {
    x_tile x[Tile::slabs];
    w_tile w[Tile::slabs];
  };
  struct scratch_block {
    typename Epilogue::scratch_block epilogue;
    typename SplitReduce<Tile>::scratch_block split;
    typename Mainloop::scratch_block mainloop;
  };
  using finish_block = typename SplitReduce<Tile>::finish_block;
  struct common_state {
    TileWork work;
    GroupCursor cursor;
  };
  using producer_state = typename Mainloop::helper_state;
  struct consumer_state {
    typename Tile::sums sums;
    typename Mainloop::consumer_state mainloop;
    int first_row;       // of this warpgroup, in operand a
    int frees_in_block;  // the rank of the block whose stages this lane frees, or -1
  };
};

template <class Tile, class Mainloop, class Epilogue, int Stages, int BlocksPerSm>
struct gemm_template {
  using layout = gemm_layout<Tile, Mainloop, Epilogue>;

  // Large accumulators need registers that only a whole producer warpgroup can give up. The overlap driver
  // moves them; the tiles that ThunderKittens' driver runs are small enough to do without.
  static constexpr bool borrows_registers = Tile::warps > 8 || (Tile::warps == 8 && Mainloop::registers > 96);
  static constexpr int PRODUCER_REGISTERS = !borrows_registers                          ? 0
                                            : Tile::warps > 8 || Mainloop::helper_warps ? 56
                                                                                        : 40;
  static constexpr int CONSUMER_REGISTERS =
      !borrows_registers ? 0
                         : ((Tile::warps > 8 ? 512 : 504) - PRODUCER_REGISTERS) / (Tile::warps / 4) / 8 * 8;

  static constexpr int NUM_BLOCKS = BlocksPerSm, INPUT_PIPE_STAGES = Stages;
  static constexpr int NUM_CONSUMER_WARPS = Tile::warps,
                       NUM_PRODUCER_WARPS = borrows_registers ? 4 : 1 + Mainloop::helper_warps;
  // Each warp frees a stage in both blocks of a pair, or twice in its own when it has no partner.
  static constexpr int CONSUMER_BARRIER_ARRIVALS = 2 * Tile::warps;

  static constexpr GemmTraits traits{Tile::x_type, Tile::w_type,  Mainloop::accumulation,
                                     Tile::tile_m, Tile::tile_n,  Tile::tile_k,
                                     Stages,       Tile::swapped, Tile::w_transposed};

  PYTK_DEVICE static bool in_pair(const GemmGlobals& g) {
    return g.schedule.cluster.m + g.schedule.cluster.n > 2;
  }

  // Everything here overlaps the previous kernel.
  PYTK_DEVICE static void start(const GemmGlobals& g, typename layout::scratch_block& scratch) {
    const int warp = uniform_warp_id();
    if (warp == NUM_CONSUMER_WARPS && elect_one()) {
      tma::prefetch_map(g.x_map);
      tma::prefetch_map(g.w_map);
      if (g.out.tma_cols) tma::prefetch_map(g.out_map);
    }
    if (g.schedule.cluster_size.value > 1) {
      if (warp < NUM_CONSUMER_WARPS) SplitReduce<Tile>::prepare(g.schedule.cluster.k, scratch.split);
      publish_semaphores();
      cluster_meet();
    }
    if (warp != NUM_CONSUMER_WARPS || g.groups.ends) follow_previous_kernel();
  }

  PYTK_DEVICE static TileWork next_work(const GemmGlobals& g, GroupCursor& cursor, int round) {
    const auto [task, first_row, end_row] =
        g.groups.ends ? next_group_task<Tile::tile_m>(g.groups, g.schedule, g.m, cursor, blockIdx.x, round)
                      : GroupTask{g.schedule.task(blockIdx.x, round), 0, g.m};
    const bool blank = g.groups.ends && task.batch == g.groups.count;
    return {.batch = task.batch - blank,
            .row = first_row + task.tile_row * Tile::tile_m,
            .col = task.tile_col * Tile::tile_n,
            .end_row = end_row,
            .k_begin = task.k_begin,
            .k_iters = blank ? 1 : task.k_iters,
            .blank = blank};
  }

  PYTK_DEVICE static void common_setup(lcf::common_setup_args<layout> args) {
    const GemmGlobals& g = args.globals;
    if (args.task_iter == 0) start(g, args.scratch);
    args.common.work = next_work(g, args.common.cursor, args.task_iter);
    args.num_iters = args.common.work.k_iters;
    if (args.num_iters == 0) {
      Epilogue::drain();
      // A partner may still be signalling this block's semaphores. A split's consumers meet in `finish`, and
      // the barrier counts the producer's threads too.
      const bool has_split = g.schedule.cluster.k > 1 && args.task_iter > 0;
      if (in_pair(g) || (has_split && uniform_warp_id() >= NUM_CONSUMER_WARPS)) cluster_meet();
    }
  }

  struct producer {
    PYTK_DEVICE static void setup(lcf::producer_setup_args<layout> args) {
      const int helper = uniform_warp_id() - NUM_CONSUMER_WARPS - 1;
      if (helper >= 0) Mainloop::help_begin(args.globals, args.common.work, args.state, helper);
    }

    PYTK_DEVICE static void load(lcf::producer_load_args<layout> args) {
      const GemmGlobals& g = args.globals;
      if (NUM_PRODUCER_WARPS > 1 && uniform_warp_id() != NUM_CONSUMER_WARPS) {
        return Mainloop::help_load(g, args.common.work, args.state, args.scratch.mainloop, args.iter,
                                   args.inputs_arrived);
      }
      // As late as it can be, so that the code up to the first load has been fetched.
      if (args.task_iter == 0 && args.iter == 0) follow_previous_kernel();
      if (elect_one()) {
        tma::expect(args.inputs_arrived, g.stage_bytes);
        // Small tiles wait on this one thread, so the choice is made once and each branch is straight code.
        if (!in_pair(g)) {
          load_stage<false, false>(args);
        } else if (g.schedule.cluster.m > 1) {
          load_stage<false, true>(args);
        } else {
          load_stage<true, false>(args);
        }
      }
      __syncwarp();
      if (args.iter == min(Stages, args.num_iters) - 1) Epilogue::prefetch(g, args.common.work);
    }

    // Of an operand that a pair shares, this block loads half of each box's rows.
    template <bool SharesX, bool SharesW>
    PYTK_DEVICE static void load_stage(lcf::producer_load_args<layout>& args) {
      const GemmGlobals& g = args.globals;
      const TileWork& work = args.common.work;
      constexpr int w_box = Tile::w_transposed ? 64 : Tile::tile_n;
      const int half = blockIdx.x % 2;
      const int x_skip = SharesX * half * Tile::tile_m / 2, w_skip = SharesW * half * w_box / 2;
      const int x_batch = work.batch * g.x.batch_step, w_batch = work.batch * g.w.batch_step;
      const uint32_t x = shared_address(&args.input) + x_skip * slab_bytes;
      const uint32_t w = shared_address(&args.input) + sizeof(args.input.x) + w_skip * slab_bytes;
      const uint32_t arrived = shared_address(&args.inputs_arrived);
#pragma unroll
      for (int slab = 0; slab < Tile::slabs; ++slab) {
        const int k = (work.k_begin + args.iter) * Tile::tile_k + slab * Tile::slab_k;
#pragma unroll
        for (int box = 0; box < Tile::tile_n; box += w_box) {
          const tma::Corner at = Tile::w_transposed ? tma::Corner{work.col + box, k + w_skip, w_batch}
                                                    : tma::Corner{k, work.col + w_skip, w_batch};
          tma::load<SharesW>(w + (slab * Tile::tile_n + box) * slab_bytes, g.w_map, at, g.w.policy, arrived);
        }
        tma::load<SharesX>(x + slab * Tile::tile_m * slab_bytes, g.x_map, {k, work.row + x_skip, x_batch},
                           g.x.policy, arrived);
      }
    }
  };

  struct consumer {
    PYTK_DEVICE static void setup(lcf::consumer_setup_args<layout> args) {
      const int lane = kittens::laneid();
      args.state.first_row = uniform_warp_id() / 4 * 64;
      args.state.frees_in_block = lane >= 2 ? -1 : in_pair(args.globals) ? lane : cluster_rank();
      asm volatile("" : "+r"(args.state.frees_in_block));  // or the K loop works it out afresh each time
      args.state.sums = {};
    }

    PYTK_DEVICE static void compute(lcf::consumer_compute_args<layout> args) {
      const void *x = &args.input.x, *w = &args.input.w;
      const auto a = Tile::operand_a::of(Tile::swapped ? w : x).skip_rows(args.state.first_row);
      const auto b = Tile::operand_b::of(Tile::swapped ? x : w);
      Mainloop::step(args.state.sums, a, b, args.state.mainloop, args.scratch.mainloop,
                     [&] { arrive_in_block(args.inputs_finished, args.state.frees_in_block); });
    }

    // The overlap driver asks. A warpgroup whose rows all lie past the edge leaves the tensor cores to the
    // others.
    PYTK_DEVICE static bool sits_out(const lcf::uniform_args<layout>& args,
                                     const typename layout::consumer_state& state) {
      const TileWork& work = args.common.work;
      return Tile::swapped ? work.col + state.first_row >= args.globals.n
                           : work.row + state.first_row >= work.end_row;
    }

    PYTK_DEVICE static void pass(lcf::consumer_compute_args<layout> args) {
      Mainloop::pass(args.state.mainloop);
      arrive_in_block(args.inputs_finished, args.state.frees_in_block);
    }

    PYTK_DEVICE static void finish(lcf::consumer_finish_args<layout> args) {
      const GemmGlobals& g = args.globals;
      const TileWork& work = args.common.work;
      tma::Corner at{work.col, work.row, work.batch};
      (Tile::swapped ? at.col : at.row) += 16 * uniform_warp_id();
      bool stores = at.row < work.end_row && at.col < g.n;
      if (g.schedule.cluster.k > 1) {
        stores = SplitReduce<Tile>::run(g.schedule.cluster_size, stores, args.state.sums, args.scratch.split,
                                        args.finish);
      }
      if (stores) Epilogue::finish(g, work, at, args.state.sums, args.scratch.epilogue);
      if (kittens::laneid() < 2) kittens::arrive(args.finish_finished);
    }
  };
};

}  // namespace pytk
