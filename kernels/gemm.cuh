// The load-compute-finish template behind every GEMM: out = epilogue(x * w^T).
//
// The producer fills input stages by TMA and the consumer warpgroups free them. Blocks that share an operand
// each load a part of it for all, so a stage is free only when the consumers of every such block have left
// it.
#pragma once

#include "epilogue/briefing.cuh"
#include "epilogue/split_reduce.cuh"
#include "epilogue/tile_store.cuh"
#include "hopper/tile.cuh"
#include "inputs/dense.cuh"
#include "inputs/nvfp4_pair.cuh"
#include "mainloop/decoded.cuh"
#include "mainloop/direct.cuh"
#include "mainloop/promoted.cuh"
#include "mainloop/scale_copier.cuh"
#include "mainloop/scale_readers.cuh"
#include "mainloop/scaled.cuh"
#include "schedule/grouped.cuh"

namespace pytk {

template <class Tile, class Inputs, class Mainloop, class Epilogue>
struct gemm_layout {
  using globals = typename Inputs::globals;
  using input_block = typename Inputs::input_block;
  struct scratch_block {
    typename Epilogue::scratch_block epilogue;
    typename SplitReduce<Tile>::scratch_block split;
    Briefing<typename Epilogue::scaling::factors> briefing;
    typename Mainloop::scratch_block mainloop;
    // Not [[no_unique_address]]: nvcc 13.0 then lays this block out differently on the device and the host.
    typename Inputs::scratch_block inputs;
  };
  using finish_block = typename SplitReduce<Tile>::finish_block;
  struct common_state {
    TileWork work;
    GroupCursor cursor;
    int warp;
  };
  struct producer_state {
    typename Inputs::producer_state inputs;
    typename Mainloop::helper_state mainloop;
  };
  struct consumer_state {
    typename Tile::sums sums;
    typename Inputs::consumer_state inputs;
    typename Mainloop::consumer_state mainloop;
    int first_row;        // of this warpgroup, in operand a
    int frees_in_block;   // the rank of the block whose stages this lane frees, or -1
    uint32_t held_stage;  // the semaphore of the stage that wgmma may still be reading, or 0
  };
};

template <class Tile, class Inputs, class Mainloop, class Epilogue, int Stages, int BlocksPerSm>
struct gemm_template {
  using layout = gemm_layout<Tile, Inputs, Mainloop, Epilogue>;

  // Large accumulators need registers that only a whole producer warpgroup can give up. The overlap driver
  // moves them; the tiles that ThunderKittens' driver runs are small enough to do without.
  static constexpr bool borrows_registers =
      Tile::warps > 8 || (Tile::warps == 8 && Mainloop::registers >= 96) || Inputs::helper_warps;
  static constexpr bool is_small = is_small_tile(Tile::tile_m, Tile::tile_n) && !borrows_registers;
  static constexpr int PRODUCER_REGISTERS = !borrows_registers       ? 0
                                            : Inputs::helper_warps   ? 96
                                            : Mainloop::helper_warps ? 56
                                            : Tile::warps > 8        ? 32
                                                                     : 40;

  static constexpr int NUM_BLOCKS = BlocksPerSm, INPUT_PIPE_STAGES = Stages;
  static constexpr int helper_warps = Mainloop::helper_warps + Inputs::helper_warps;
  static constexpr int PRODUCER_BARRIER_ARRIVALS = 1 + helper_warps;
  static constexpr int NUM_CONSUMER_WARPS = Tile::warps,
                       NUM_PRODUCER_WARPS = std::max(4 * borrows_registers, 1 + helper_warps);
  // What a thread of each warpgroup starts with, added up. Registers come in eights.
  static constexpr int warpgroups = ceil_div(NUM_CONSUMER_WARPS + NUM_PRODUCER_WARPS, 4),
                       pooled_registers = 512 / warpgroups / 8 * 8 * warpgroups;
  static constexpr int CONSUMER_REGISTERS =
      borrows_registers *
      ((pooled_registers - NUM_PRODUCER_WARPS / 4 * PRODUCER_REGISTERS) / (Tile::warps / 4) / 8 * 8);
  // Each warp frees a stage in every block that fills it, or twice in its own when it shares nothing.
  static constexpr int CONSUMER_BARRIER_ARRIVALS = 2 * Tile::warps;
  PYTK_DEVICE static int stage_releases(const GemmGlobals& g) {
    return Tile::warps * max(2, g.schedule.cluster.m + g.schedule.cluster.n - 1);
  }

  static constexpr GemmTraits traits{Tile::x_type,
                                     Tile::w_type,
                                     Inputs::nvfp4,
                                     Mainloop::accumulation,
                                     Tile::tile_m,
                                     Tile::tile_n,
                                     Tile::tile_k,
                                     Stages,
                                     Tile::swapped,
                                     Tile::w_transposed,
                                     Mainloop::frees_late,
                                     Inputs::permutes_k,
                                     Mainloop::copies_scales,
                                     Epilogue::scaling::scalars_only,
                                     Epilogue::fused};

  PYTK_DEVICE static bool multicasts(const GemmGlobals& g) {
    return Inputs::nvfp4 != Nvfp4Operands::both && g.schedule.cluster.multicasts();
  }

  PYTK_DEVICE static int block_to_free(const GemmGlobals& g, int lane) {
    if (!multicasts(g)) return lane < 2 ? cluster_rank() : -1;
    const Seat own = g.schedule.seat(cluster_rank()), other = g.schedule.seat(lane);
    return lane < g.schedule.cluster_size.value && (other.down == own.down || other.across == own.across)
               ? lane
               : -1;
  }

  // Everything here overlaps the previous kernel.
  PYTK_DEVICE static void start(const typename layout::globals& g, typename layout::scratch_block& scratch,
                                int warp) {
    if (warp == NUM_CONSUMER_WARPS) scratch.briefing.prepare(Tile::threads);
    if (warp == NUM_CONSUMER_WARPS && elect_one()) {
      Inputs::prefetch_maps(g);
      if (Mainloop::copies_scales) tma::prefetch_map(g.x_groups_map);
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
    const int& warp = args.common.warp;
    if (args.task_iter == 0) start(args.globals, args.scratch, args.common.warp = uniform_warp_id());
    if (args.task_iter == 0 || (helper_warps && warp > NUM_CONSUMER_WARPS)) {
      args.common.work = next_work(g, args.common.cursor, args.task_iter);
    } else {
      // ThunderKittens' producers wait for the previous `finish` by parity, after a short task's last load.
      // They would wait for ever if this task's came first, so the consumers are let go only now.
      if (is_small && warp == NUM_CONSUMER_WARPS) args.scratch.briefing.publish();
      args.common.work = args.scratch.briefing.next;
      if (warp < NUM_CONSUMER_WARPS) args.scratch.briefing.release();
    }
    args.num_iters = args.common.work.k_iters;
    if (args.num_iters == 0) {
      Epilogue::drain();
      // A partner may still be signalling this block's semaphores. A split's consumers meet in `finish`, and
      // the barrier counts the producer's threads too.
      const bool has_split = g.schedule.cluster.k > 1 && args.task_iter > 0;
      if (multicasts(g) || (has_split && warp >= NUM_CONSUMER_WARPS)) cluster_meet();
    }
  }

  struct producer {
    PYTK_DEVICE static void setup(lcf::producer_setup_args<layout> args) {
      const int helper = args.common.warp - NUM_CONSUMER_WARPS - 1;
      if (helper < 0) return Inputs::aim(args.globals, args.common.work, args.state.inputs);
      if constexpr (Inputs::helper_warps) {
        Inputs::help_begin(args, helper);
      } else if constexpr (Mainloop::helper_warps) {
        Mainloop::help_begin(args.globals, args.common.work, args.state.mainloop, helper);
      }
    }

    PYTK_DEVICE static void load(lcf::producer_load_args<layout> args) {
      const int helper = helper_warps ? args.common.warp - NUM_CONSUMER_WARPS - 1 : -1;
      if (helper == -1) {
        start_copies(args);
      } else if constexpr (Inputs::helper_warps) {
        Inputs::help_load(args, helper);
      } else if constexpr (Mainloop::helper_warps) {
        Mainloop::help_load(args.globals, args.common.work, args.state.mainloop, args.scratch.mainloop,
                            args.iter, args.inputs_arrived);
      }
    }

    PYTK_DEVICE static void start_copies(lcf::producer_load_args<layout>& args) {
      const GemmGlobals& g = args.globals;
      // As late as it can be, so that the code up to the first load has been fetched.
      if (args.task_iter == 0 && args.iter == 0) follow_previous_kernel();
      if (elect_one()) {
        tma::expect(args.inputs_arrived, g.stage_bytes - args.state.inputs.bytes_saved());
        // Small tiles wait on this one thread, so the choice is made once and each branch is straight code.
        if (!multicasts(g)) {
          Inputs::template load<false, false>(args);
        } else if (Inputs::nvfp4 != Nvfp4Operands::none || g.schedule.cluster.m == 1) {
          Inputs::template load<true, false>(args);
        } else if (is_small || g.schedule.cluster.n == 1) {
          Inputs::template load<false, true>(args);
        } else {
          Inputs::template load<true, true>(args);
        }
      }
      __syncwarp();
      if (args.iter == min(Stages, args.num_iters) - 1) Epilogue::scaling::prefetch(g, args.common.work);
      // Finding the next group is slow, so that starts once the consumers have left the last task's stages.
      const bool briefs_early = g.groups.ends && args.task_iter > 0;
      if (args.iter == (briefs_early ? min(Stages, args.num_iters) : args.num_iters) - 1)
        brief_consumers(args);
    }

    PYTK_DEVICE static void brief_consumers(lcf::producer_load_args<layout>& args) {
      const GemmGlobals& g = args.globals;
      args.scratch.briefing.write(
          args.task_iter, next_work(g, args.common.cursor, args.task_iter + 1),
          [&](auto& factors) { Epilogue::scaling::gather(g, args.common.work, factors); });
      if (!is_small) args.scratch.briefing.publish();
    }
  };

  struct consumer {
    PYTK_DEVICE static void setup(lcf::consumer_setup_args<layout> args) {
      args.state.first_row = args.common.warp / 4u * 64;
      if (args.task_iter == 0) args.state.frees_in_block = block_to_free(args.globals, kittens::laneid());
      asm volatile("" : "+r"(args.state.frees_in_block));  // or the K loop works it out afresh each time
      Inputs::begin(args);
      Mainloop::begin(args.common.work, args.state.mainloop);
      args.state.held_stage = 0;
      // ptxas keeps discarded sums alive through the epilogue, so a second whole tile would not fit.
      if constexpr (Mainloop::overwrites_sums && !Epilogue::holds_whole_tile) {
        args.state.sums.discard();
      } else {
        args.state.sums = {};
        if constexpr (Mainloop::frees_late) args.state.sums.pin();
      }
    }

    PYTK_DEVICE static void compute(lcf::consumer_compute_args<layout> args) {
      Mainloop::step(args.state.sums, Inputs::operand_a(args), Inputs::operand_b(args), args.state.mainloop,
                     args.scratch.mainloop, [&] {
                       if constexpr (Mainloop::frees_late) {
                         free_held_stage(args.state);
                         args.state.held_stage = shared_address(&args.inputs_finished);
                       } else {
                         arrive_in_block(shared_address(&args.inputs_finished), args.state.frees_in_block);
                       }
                     });
    }

    PYTK_DEVICE static void free_held_stage(const typename layout::consumer_state& state) {
      arrive_in_block(state.held_stage, state.held_stage ? state.frees_in_block : -1);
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
      arrive_in_block(shared_address(&args.inputs_finished), args.state.frees_in_block);
    }

    PYTK_DEVICE static void finish(lcf::consumer_finish_args<layout> args) {
      const GemmGlobals& g = args.globals;
      const TileWork& work = args.common.work;
      if constexpr (Mainloop::frees_late) {
        finish_wgmma(args.state.sums);
        free_held_stage(args.state);
      }
      tma::Corner at{work.col, work.row, work.batch};
      (Tile::swapped ? at.col : at.row) += 16 * args.common.warp;
      bool stores = at.row < work.end_row && at.col < g.n;
      if (SplitReduce<Tile>::possible && g.schedule.cluster.k > 1) {
        stores = SplitReduce<Tile>::template run<Mainloop::accumulation != Accumulation::direct>(
            g.schedule.cluster_size, stores, args.state.sums, args.scratch.split, args.finish);
      }
      args.scratch.briefing.await(args.task_iter);
      if (stores) {
        Epilogue::finish(args.globals, work, args.common.warp, at, args.state.sums,
                         args.scratch.briefing.factors, args.scratch.epilogue);
      }
      if (is_small && kittens::laneid() < 2) kittens::arrive(args.finish_finished);
    }
  };
};

}  // namespace pytk
