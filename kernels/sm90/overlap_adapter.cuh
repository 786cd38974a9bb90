// Runs a template that was written for ThunderKittens' driver under the overlap driver, with no change to it.
//
// Its finish block gets memory of its own, and stages are given up to make room. A semaphore keeps each warp
// out of that block until all have left it, which is all that the consumers' meetings were needed for.
#pragma once

#include "overlap_driver.cuh"
#include "sync.cuh"

namespace pytk {

template <class T>
struct OverlapAdapter {
  using own_layout = typename T::layout;
  using own = complete_layout<T>;

  static_assert(
      std::is_empty_v<typename own::scratch_block_t> || requires { requires T::OVERLAP_SAFE; },
      "the overlap driver's warps do not meet between tasks, and a task may start in any stage. If the "
      "scratch_block relies on neither, say so with `static constexpr bool OVERLAP_SAFE = true`");

  struct layout {
    using globals = typename own::globals_t;
    using input_block = typename own::input_block_t;
    struct scratch_block {
      typename own::finish_block_t finish;
      alignas(std::is_empty_v<typename own::scratch_block_t> ? 1 : own::FORCE_ALIGN)
          typename own::scratch_block_t scratch;
      // The template arrives on the first, but may do so before it has left the block.
      kittens::semaphore finish_finished, finish_left;
    };
    static constexpr int FORCE_ALIGN = own::FORCE_ALIGN;
    using common_state = typename own::common_state_t;
    using producer_state = typename own::producer_state_t;
    using consumer_state = typename own::consumer_state_t;
  };

#define PYTK_KEEP(flag) static constexpr int flag = kittens::prototype::detail::flag##_v<T>
  PYTK_KEEP(NUM_BLOCKS);
  PYTK_KEEP(NUM_CONSUMER_WARPS);
  PYTK_KEEP(NUM_PRODUCER_WARPS);
  PYTK_KEEP(PRODUCER_BARRIER_ARRIVALS);
  PYTK_KEEP(CONSUMER_BARRIER_ARRIVALS);
#undef PYTK_KEEP

  // An SM has 228 KB, of which each block pays 1 KB to the system. Each stage has two semaphores.
  static constexpr int room =
      228 * 1024 / NUM_BLOCKS - 1024 - int(sizeof(typename layout::scratch_block)) - 8;
  static constexpr int INPUT_PIPE_STAGES =
      std::min<int>(kittens::prototype::detail::INPUT_PIPE_STAGES_v<T>,
                    room / int(sizeof(typename own::input_alloc_block_t) + 16));
  static_assert(
      INPUT_PIPE_STAGES >= std::min(2, kittens::prototype::detail::INPUT_PIPE_STAGES_v<T>),
      "under the overlap driver, the finish_block and two stages must fit in shared memory side by side");

  // The template moves its own registers.
  static constexpr int WORKING_PRODUCER_WARPS = NUM_PRODUCER_WARPS, PRODUCER_REGISTERS = 0,
                       CONSUMER_REGISTERS = 0;
  PYTK_DEVICE static int stage_releases(const typename layout::globals&) { return CONSUMER_BARRIER_ARRIVALS; }

  struct own_args : lcf::uniform_args<own_layout> {
    PYTK_DEVICE explicit own_args(lcf::uniform_args<layout>& args)
        : lcf::uniform_args<own_layout>(args.common, args.task_iter, args.num_iters, args.globals,
                                        args.scratch.scratch) {}
  };

  PYTK_DEVICE static void common_setup(lcf::common_setup_args<layout> args) {
    if (args.task_iter == 0) {
      if (kittens::warpid() == 0) {
        // synccheck objects to a phase that ends with nobody waiting, so this one's is as long as can be.
        kittens::init_semaphore(args.scratch.finish_finished, (1 << 20) - 1, 0);
        kittens::init_semaphore(args.scratch.finish_left, 32 * NUM_CONSUMER_WARPS, 0);
      }
      meet_unaligned<NUM_CONSUMER_WARPS + NUM_PRODUCER_WARPS, 15>();
      follow_previous_kernel();
    }
    own_args shared(args);
    T::common_setup(shared);
  }

  struct producer {
    PYTK_DEVICE static void setup(lcf::producer_setup_args<layout> args) {
      own_args shared(args);
      T::producer::setup({args.state, shared});
    }

    PYTK_DEVICE static void load(lcf::producer_load_args<layout> args) {
      // A warp that loads nothing could otherwise fall a whole phase behind, and then wait for ever.
      if constexpr (NUM_PRODUCER_WARPS > 1) meet_unaligned<NUM_PRODUCER_WARPS, 13>();
      own_args shared(args);
      T::producer::load({args.state, args.input, args.inputs_arrived, args.iter, shared});
    }
  };

  struct consumer {
    PYTK_DEVICE static void setup(lcf::consumer_setup_args<layout> args) {
      own_args shared(args);
      T::consumer::setup({args.state, shared});
    }

    PYTK_DEVICE static void compute(lcf::consumer_compute_args<layout> args) {
      own_args shared(args);
      T::consumer::compute({args.state, args.input, args.inputs_finished, args.iter, shared});
    }

    PYTK_DEVICE static bool skips_tile(const auto&, const auto&) { return false; }
    PYTK_DEVICE static void skip(lcf::consumer_compute_args<layout>) {}

    PYTK_DEVICE static void finish(lcf::consumer_finish_args<layout> args) {
      kittens::wait(args.scratch.finish_left, args.task_iter % 2 ^ 1);
      own_args shared(args);
      T::consumer::finish({args.state, args.scratch.finish, args.scratch.finish_finished, shared});
      kittens::arrive(args.scratch.finish_left);
    }
  };
};

// For describe_bound.
template <class Template>
struct UnderOverlapDriver : OverlapDriver<OverlapAdapter<Template>, 1> {
  static constexpr bool overlaps_previous = true;
};

}  // namespace pytk
