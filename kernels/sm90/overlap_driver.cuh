// A second driver over ThunderKittens' load-compute-finish hooks, for blocks that take many large tiles.
//
// ThunderKittens' driver makes the consumer warpgroups meet before and after `finish`, and restarts its ring
// of stages for each task. Here they never meet, so one's wgmma overlaps part of the other's epilogue. The
// price: the finish block lies over the stages with nothing to hold the producer back, so a block may use it
// only in its last task, and must not arrive on `finish_finished`. overlap_adapter.cuh lifts that for users'
// templates.
#pragma once

#include "kittens.cuh"

namespace pytk {

template <int Stages>
struct Ring {
  int stage = 0, phase = 0;
  PYTK_DEVICE void advance() {
    if (++stage == Stages) stage = 0, phase ^= 1;
  }
};

template <class T>
struct OverlapShared {
  using layout = complete_layout<T>;
  union {
    typename layout::input_alloc_block_t inputs[T::INPUT_PIPE_STAGES];
    typename layout::finish_block_t finish;
  };
  typename layout::scratch_block_t scratch;
  kittens::semaphore arrived[T::INPUT_PIPE_STAGES], finished[T::INPUT_PIPE_STAGES], finish_finished;
};

template <class T, int Unroll>
__global__ __launch_bounds__(block_threads<T>,
                             T::NUM_BLOCKS) void overlap_kernel(const __grid_constant__
                                                                typename T::layout::globals globals) {
  using layout = complete_layout<T>;
  constexpr int stages = T::INPUT_PIPE_STAGES;
  extern __shared__ __align__(1024) char dynamic_shared[];
  auto& shared = UniformAllocator(dynamic_shared).allocate<OverlapShared<T>>();

  const int warp = uniform_warp_id();
  if (warp == 0) {
    for (int stage = 0; stage < stages; ++stage) {
      kittens::init_semaphore(shared.arrived[stage], T::PRODUCER_BARRIER_ARRIVALS, 0);
      kittens::init_semaphore(shared.finished[stage], T::stage_releases(globals), 0);
    }
  }
  __syncthreads();

  const auto for_each_task = [&](auto run) {
    typename layout::common_state_t common;
    for (int task = 0;; ++task) {
      int iters = 0;
      lcf::common_setup_args<typename T::layout> args{common, task, iters, globals, shared.scratch};
      T::common_setup(args);
      if (iters <= 0) return;
      run(args);
    }
  };
  if (warp >= T::NUM_CONSUMER_WARPS) {
    if constexpr (T::PRODUCER_REGISTERS) kittens::warpgroup::decrease_registers<T::PRODUCER_REGISTERS>();
    // The others are there only to give up their registers.
    if (warp >= T::NUM_CONSUMER_WARPS + T::WORKING_PRODUCER_WARPS) return;
    typename layout::producer_state_t state;
    Ring<stages> ring{0, 1};
    for_each_task([&](auto& args) {
      T::producer::setup({state, args});
#pragma unroll 1
      for (int iter = 0; iter < args.num_iters; ++iter, ring.advance()) {
        kittens::wait(shared.finished[ring.stage], ring.phase);
        T::producer::load({state, *shared.inputs[ring.stage], shared.arrived[ring.stage], iter, args});
      }
    });
  } else {
    if constexpr (T::CONSUMER_REGISTERS) kittens::warpgroup::increase_registers<T::CONSUMER_REGISTERS>();
    typename layout::consumer_state_t state;
    Ring<stages> ring{0, 0};
    for_each_task([&](auto& args) {
      T::consumer::setup({state, args});
      const auto take_stage = [&](int iter, auto hook) {
        kittens::wait(shared.arrived[ring.stage], ring.phase);
        hook({state, *shared.inputs[ring.stage], shared.finished[ring.stage], iter, args});
        ring.advance();
      };
      using stage_args = lcf::consumer_compute_args<typename T::layout>;
      if (T::consumer::skips_tile(args, state)) {
#pragma unroll 1
        for (int iter = 0; iter < args.num_iters; ++iter)
          take_stage(iter, [](stage_args stage) { T::consumer::skip(stage); });
      } else {
        const auto compute = [](stage_args stage) { T::consumer::compute(stage); };
        // Unrolled by hand: nvcc's own version zeroes the sums once for each of its two loops.
        int iter = 0;
        if (Unroll == 1 || args.num_iters >= Unroll) {
#pragma unroll 1
          do {
#pragma unroll
            for (int copy = 0; copy < Unroll; ++copy) take_stage(iter++, compute);
          } while (iter + Unroll <= args.num_iters);
        } else {
          __syncwarp();  // stops the compiler from merging this path with the unrolled one
        }
#pragma unroll 1
        for (; Unroll > 1 && iter < args.num_iters; ++iter) take_stage(iter, compute);
      }
      T::consumer::finish({state, shared.finish, shared.finish_finished, args});
    });
  }
}

template <class T, int Unroll>
struct OverlapDriver {
  static constexpr int shared_bytes =
      offsetof(OverlapShared<T>, finish_finished) + sizeof(kittens::semaphore);
  static constexpr auto kernel() { return overlap_kernel<T, Unroll>; }
};

}  // namespace pytk
