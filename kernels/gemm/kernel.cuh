// The load-compute-finish template behind every wgmma GEMM: out = epilogue(x * w^T). It joins a tile
// scheduler, a loader for each operand, a main loop and an epilogue, and knows none of them by name.
//
// The producer warps fill the stages and the consumer warpgroups free them. Blocks that share an operand each
// load a share of it and multicast that to all, so a stage is free only when the consumers of every such
// block have left it.
#pragma once

#include "epilogue/chain.cuh"
#include "layout.cuh"
#include "warps.cuh"

namespace pytk {

template <class Tile, Scheduler<Tile> S, Loader<Tile, Side::x> X, Loader<Tile, Side::w> W, Mainloop<Tile> M,
          EpilogueOf<Tile> E>
struct gemm_template {
  using layout = gemm_layout<Tile, S, X, W, M, E>;
  using warps = WarpRoles<Tile, X, W, M>;

  static_assert(X::k_order == W::k_order, "the loaders of x and w must deliver K in the same order");
  static_assert(!(Tile::swapped ? X::in_registers : W::in_registers),
                "wgmma takes only operand a from registers, so a w that is decoded needs a swapped tile");
  static_assert((X::in_registers || W::in_registers) == M::takes_registers,
                "the main loop must take operand a from where its loader leaves it");
  static_assert(Tile::tile_m <= max_wgmma_cols || X::traits.multicasts,
                "a tile that is taller than one TMA box needs several blocks to load x");

  // ThunderKittens' driver runs these, and the overlap driver the others.
  static constexpr bool is_small = is_small_tile(Tile::tile_m, Tile::tile_n) && !warps::moves_registers;

  static constexpr int NUM_BLOCKS = Tile::blocks_per_sm, INPUT_PIPE_STAGES = Tile::stages;
  static constexpr int NUM_CONSUMER_WARPS = warps::consumers, NUM_PRODUCER_WARPS = warps::producers;
  static constexpr int PRODUCER_BARRIER_ARRIVALS = 1 + warps::helper_arrivals;
  // Each warp frees a stage in every block that fills it. Where it shares nothing, it does so twice in its
  // own, so that one count serves a lone block and a pair.
  static constexpr int lone_releases = std::max(2, arrivals_per_warp);
  static constexpr int CONSUMER_BARRIER_ARRIVALS = lone_releases * Tile::warps;

  // Only the overlap driver reads these.
  static constexpr int WORKING_PRODUCER_WARPS = 1 + warps::helpers;
  static constexpr int PRODUCER_REGISTERS = warps::producer_registers,
                       CONSUMER_REGISTERS = warps::consumer_registers;
  PYTK_DEVICE static int stage_releases(const typename layout::globals& g) {
    return Tile::warps * max(lone_releases, g.shape.cluster.m + g.shape.cluster.n - 1);
  }

  static constexpr GemmTraits describe() {
    GemmTraits traits{.family = wgmma_family,
                      .x = X::traits,
                      .w = W::traits,
                      .accumulation = M::accumulation,
                      .supports = S::supports | X::supports | W::supports | M::supports | E::supports,
                      .demands = S::demands | X::demands | W::demands | M::demands | E::demands,
                      .out_type = E::out_type,
                      .addend_type = E::addend_type,
                      .n_multiple = std::lcm(std::lcm(W::n_multiple, M::n_multiple), E::n_multiple),
                      .tile_m = Tile::tile_m,
                      .tile_n = Tile::tile_n,
                      .tile_k = Tile::tile_k,
                      .stages = Tile::stages,
                      .stage_bytes = sizeof(typename layout::input_block),
                      .swapped = Tile::swapped,
                      .frees_late = M::frees_late,
                      .splits_k = S::splits_k,
                      .streams_k = S::streams_k,
                      .keeps_lockstep = S::keeps_lockstep};
    layout::list_params(traits);
    return traits;
  }

  PYTK_DEVICE static bool multicasts(const Cluster& cluster) {
    return (X::traits.multicasts || W::traits.multicasts) && cluster.multicasts();
  }

  PYTK_DEVICE static int block_to_free(const Cluster& cluster, int lane) {
    if (!multicasts(cluster)) return lane < lone_releases ? cluster_rank() : -1;
    const GridPosition own = cluster.position(cluster_rank()), other = cluster.position(lane);
    return lane < cluster.blocks.value && (other.down == own.down || other.across == own.across) ? lane : -1;
  }

  // Up to its last line, this overlaps the previous kernel.
  PYTK_DEVICE static void start(lcf::common_setup_args<layout>& args) {
    const int warp = args.common.warp = uniform_warp_id();
    if (warp == NUM_CONSUMER_WARPS) args.scratch.handoff.prepare(Tile::threads);
    if (warp == NUM_CONSUMER_WARPS && elect_one()) {
      X::prefetch_maps(layout::of_x(args));
      W::prefetch_maps(layout::of_w(args));
      M::prefetch_maps(layout::of_mainloop(args));
      E::prefetch_maps(args);
    }
    if (args.globals.shape.cluster.blocks.value > 1) {
      if (warp < NUM_CONSUMER_WARPS) S::prepare(layout::of_scheduler(args));
      publish_semaphores();
      cluster_meet();
    }
    if (warp != NUM_CONSUMER_WARPS || S::reads_memory(layout::of_scheduler(args))) follow_previous_kernel();
  }

  PYTK_DEVICE static void common_setup(lcf::common_setup_args<layout> args) {
    const int& warp = args.common.warp;
    if (args.task_iter == 0) start(args);
    // Helpers run ahead of the handoff, so they ask the scheduler themselves.
    if (args.task_iter == 0 || (warps::helpers && warp > NUM_CONSUMER_WARPS)) {
      args.common.task = S::next(layout::of_scheduler(args), args.common.cursor, args.task_iter);
    } else {
      // ThunderKittens' producers wait for the previous `finish` by its parity, after a short task's last
      // load. They would miss that phase if this task's `finish` came first, so the consumers get the handoff
      // that it needs only now.
      if (is_small && warp == NUM_CONSUMER_WARPS) args.scratch.handoff.publish();
      args.common.task = args.scratch.handoff.next;
      if (warp < NUM_CONSUMER_WARPS) args.scratch.handoff.release();
    }
    args.num_iters = args.common.task.k_iters;
    if (args.num_iters == 0) {
      E::drain();
      // No block may exit while another can still signal its semaphores.
      const bool consumers_met = S::meets_to_reduce(layout::of_scheduler(args)) && args.task_iter > 0;
      if (multicasts(args.globals.shape.cluster) || (consumers_met && warp >= NUM_CONSUMER_WARPS))
        cluster_meet();
    }
  }

  struct producer {
    // Calls run(part, context, state, its own number for the warp) for the part that owns this helper warp.
    template <class Run>
    PYTK_DEVICE static void as_helper(auto& args, int helper, Run run) {
      constexpr int w_first = X::helper_warps, mainloop_first = w_first + W::helper_warps;
      if constexpr (X::helper_warps > 0) {
        if (w_first == warps::helpers || helper < w_first)
          return run(X{}, layout::of_x(args), args.state.x, helper);
      }
      if constexpr (W::helper_warps > 0) {
        if (mainloop_first == warps::helpers || helper < mainloop_first)
          return run(W{}, layout::of_w(args), args.state.w, helper - w_first);
      }
      if constexpr (M::helper_warps > 0)
        run(M{}, layout::of_mainloop(args), args.state.mainloop, helper - mainloop_first);
    }

    PYTK_DEVICE static void setup(lcf::producer_setup_args<layout> args) {
      const int helper = args.common.warp - NUM_CONSUMER_WARPS - 1;
      if (helper < 0) {
        X::locate(layout::of_x(args), args.state.x);
        W::locate(layout::of_w(args), args.state.w);
        S::before_loads(layout::of_scheduler(args));
        return;
      }
      as_helper(args, helper,
                []<class P>(P, const auto& c, auto& state, int own) { P::help_begin(c, state, own); });
    }

    PYTK_DEVICE static void load(lcf::producer_load_args<layout> args) {
      const int helper = warps::helpers ? args.common.warp - NUM_CONSUMER_WARPS - 1 : -1;
      if (helper == -1) return start_loads(args);
      as_helper(args, helper, [&]<class P>(P, const auto& c, auto& state, int own) {
        if constexpr (std::is_same_v<P, M>) {
          Nothing none;
          P::help_load(c, state, none, own, args.iter, args.inputs_arrived);
        } else if constexpr (P::side == Side::x) {
          P::help_load(c, state, args.input.x, own, args.iter, args.inputs_arrived);
        } else {
          P::help_load(c, state, args.input.w, own, args.iter, args.inputs_arrived);
        }
      });
    }

    // w goes first, since it is the likelier to come from device memory.
    template <bool SharesX, bool SharesW>
    PYTK_DEVICE static void load_both(lcf::producer_load_args<layout>& args) {
      const uint32_t arrived = shared_address(&args.inputs_arrived);
      W::template load<SharesW>(layout::of_w(args), args.state.w, args.input.w, args.iter, arrived);
      X::template load<SharesX>(layout::of_x(args), args.state.x, args.input.x, args.iter, arrived);
    }

    PYTK_DEVICE static void start_loads(lcf::producer_load_args<layout>& args) {
      const Cluster& cluster = args.globals.shape.cluster;
      // As late as it can be, so that the code up to the first load has been fetched.
      if (args.task_iter == 0 && args.iter == 0) follow_previous_kernel();
      if constexpr (X::in_registers || W::in_registers) fence_before_refill();
      if (elect_one()) {
        tma::expect(args.inputs_arrived, X::stage_bytes(layout::of_x(args), args.state.x) +
                                             W::stage_bytes(layout::of_w(args), args.state.w));
        // Small tiles wait on this one thread, so the choice is made once and each branch is straight code.
        if (!multicasts(cluster)) {
          load_both<false, false>(args);
        } else if (!W::traits.multicasts || (X::traits.multicasts && cluster.m == 1)) {
          load_both<true, false>(args);
        } else if (!X::traits.multicasts || is_small || cluster.n == 1) {
          load_both<false, true>(args);
        } else {
          load_both<true, true>(args);
        }
      }
      __syncwarp();
      const int to_fill_stages = min(Tile::stages, args.num_iters);
      if (args.iter == to_fill_stages - 1) E::prefetch(args);
      // A slow scheduler starts early: as soon as the consumers have left the last task's stages.
      const bool is_early = S::reads_memory(layout::of_scheduler(args)) && args.task_iter > 0;
      if (args.iter == (is_early ? to_fill_stages : args.num_iters) - 1) hand_off(args);
    }

    PYTK_DEVICE static void hand_off(lcf::producer_load_args<layout>& args) {
      args.scratch.handoff.write(args.task_iter,
                                 S::next(layout::of_scheduler(args), args.common.cursor, args.task_iter + 1),
                                 [&](auto& to) { E::gather(args, to); });
      if (!is_small) args.scratch.handoff.publish();
    }
  };

  struct consumer {
    PYTK_DEVICE static void setup(lcf::consumer_setup_args<layout> args) {
      auto& state = args.state;
      state.first_row = args.common.warp / 4u * 64;
      if (args.task_iter == 0)
        state.frees_in_block = block_to_free(args.globals.shape.cluster, kittens::laneid());
      keep_in_register(state.frees_in_block);
      X::begin(layout::of_x(args), state.x);
      W::begin(layout::of_w(args), state.w);
      M::begin(layout::of_mainloop(args), state.mainloop);
      state.held_stage = 0;
      // ptxas keeps discarded sums alive through the epilogue, so a second whole tile would not fit.
      if constexpr (M::overwrites_sums && !E::takes_whole_tile) {
        state.sums.discard();
      } else {
        state.sums = {};
        if constexpr (M::frees_late) state.sums.pin();
      }
    }

    PYTK_DEVICE static void compute(lcf::consumer_compute_args<layout> args) {
      auto& state = args.state;
      const auto release = [&] {
        if constexpr (M::frees_late) {
          free_held_stage(state);
          state.held_stage = shared_address(&args.inputs_finished);
        } else {
          arrive_in_block(shared_address(&args.inputs_finished), state.frees_in_block);
        }
      };
      const auto step = [&](const auto& a, const auto& b) {
        if constexpr (M::takes_registers) {
          M::step(layout::of_mainloop(args), state.mainloop, state.sums, a, b, release);
        } else {
          M::step(layout::of_mainloop(args), state.mainloop, state.sums, a.skip_rows(state.first_row), b,
                  release);
        }
      };
      const auto w = W::operand(layout::of_w(args), state.w, args.input.w, args.iter);
      const auto x = X::operand(layout::of_x(args), state.x, args.input.x, args.iter);
      if constexpr (Tile::swapped) {
        step(w, x);
      } else {
        step(x, w);
      }
    }

    PYTK_DEVICE static void free_held_stage(const typename layout::consumer_state& state) {
      arrive_in_block(state.held_stage, state.held_stage ? state.frees_in_block : -1);
    }

    // Under the overlap driver, a warpgroup whose rows all lie outside the output calls `skip` in place of
    // `compute`, which leaves the tensor cores to the others.
    PYTK_DEVICE static bool skips_tile(const lcf::uniform_args<layout>& args,
                                       const typename layout::consumer_state& state) {
      const Task& task = args.common.task;
      return Tile::swapped ? task.col + state.first_row >= args.globals.shape.n
                           : task.row + state.first_row >= task.end_row;
    }

    PYTK_DEVICE static void skip(lcf::consumer_compute_args<layout> args) {
      M::skip(args.state.mainloop);
      arrive_in_block(shared_address(&args.inputs_finished), args.state.frees_in_block);
    }

    PYTK_DEVICE static void finish(lcf::consumer_finish_args<layout> args) {
      const Task& task = args.common.task;
      if constexpr (M::frees_late) {
        finish_wgmma(args.state.sums);
        free_held_stage(args.state);
      }
      tma::Corner corner{task.col, task.row, task.batch};
      (Tile::swapped ? corner.col : corner.row) += 16 * args.common.warp;
      const bool is_inside = corner.row < task.end_row && corner.col < args.globals.shape.n;
      const bool has_sums = S::template reduce<M::accumulation != Accumulation::direct>(
          layout::of_scheduler(args), is_inside, args.state.sums, args.finish);
      args.scratch.handoff.await(args.task_iter);
      if (has_sums) E::run(args, corner, args.state.sums);
      if (is_small && kittens::laneid() < lone_releases) kittens::arrive(args.finish_finished);
    }
  };
};

}  // namespace pytk
