// C = scale * A @ B.T, for e4m3 A [M, K] and B [N, K] and a bf16 C [M, N].
// docs/kernels.md walks through it, and fp8_matmul.py calls it.
#include <kittens.cuh>
#include <lcf/lcf.cuh>

using namespace kittens;
using namespace kittens::prototype::lcf;

// A block makes 128 x 128 of C at a time. Each of its two consumer warpgroups makes 64 of those rows.
struct matmul_layout {
  using a_tile = st_fl8_e4m3<64, 128>;
  using b_tile = st_fl8_e4m3<128, 128>;
  using c_tile = st_bf<64, 128>;

  // The kernel's arguments. -1 is a size that is known only at run time, and each tile type adds a tensor
  // map.
  struct globals {
    gl<fp8e4m3, 1, 1, -1, -1, a_tile> A;
    gl<fp8e4m3, 1, 1, -1, -1, b_tile> B;
    gl<bf16, 1, 1, -1, -1, c_tile> C;
    float scale;
  };
  // Shared memory: one stage of the pipeline, and the finished tiles on their way out.
  struct input_block {
    a_tile a[2];
    b_tile b;
  };
  struct finish_block {
    c_tile c[2];
  };
  // Registers: every thread's, and the consumers' own.
  struct common_state {
    int row, col;
  };
  struct consumer_state {
    rt_fl<16, 128> total;
  };
};

struct matmul {
  using layout = matmul_layout;
  static constexpr int NUM_CONSUMER_WARPS = 8, INPUT_PIPE_STAGES = 5, PRODUCER_BARRIER_ARRIVALS = 1;

  // Picks the block's next tile. The counts round up: TMA clips tiles at the matrix's edge.
  __device__ static void common_setup(common_setup_args<layout> args) {
    const int rows = (args.globals.C.rows() + 127) / 128, cols = (args.globals.C.cols() + 127) / 128;
    const int task = args.task_iter * gridDim.x + blockIdx.x;
    args.common = {task % rows, task / rows};
    args.num_iters = task < rows * cols ? args.globals.A.cols() / 128 : 0;
  }

  struct producer {
    __device__ static void setup(producer_setup_args<layout>) { warpgroup::decrease_registers<40>(); }

    // Starts the copies of one step of K. They signal inputs_arrived when they land.
    __device__ static void load(producer_load_args<layout> args) {
      if (warpgroup::warpid() != 0) return;
      const auto [row, col] = args.common;
      tma::expect(args.inputs_arrived, args.input);
      for (int i = 0; i < 2; ++i)
        tma::load_async(args.input.a[i], args.globals.A, {2 * row + i, args.iter}, args.inputs_arrived);
      tma::load_async(args.input.b, args.globals.B, {col, args.iter}, args.inputs_arrived);
    }
  };

  struct consumer {
    __device__ static void setup(consumer_setup_args<layout> args) {
      warpgroup::increase_registers<232>();
      zero(args.state.total);
    }

    // FP8 tensor cores truncate long sums, so each step is summed afresh and added in fp32.
    __device__ static void compute(consumer_compute_args<layout> args) {
      rt_fl<16, 128> step;
      warpgroup::mm_ABt(step, args.input.a[warpgroup::groupid()], args.input.b);
      warpgroup::mma_async_wait();
      if (laneid() == 0) arrive(args.inputs_finished);
      add(args.state.total, args.state.total, step);
    }

    __device__ static void finish(consumer_finish_args<layout> args) {
      const int half = warpgroup::groupid();
      mul(args.state.total, args.state.total, args.globals.scale);
      warpgroup::store(args.finish.c[half], args.state.total);
      // TMA must see the whole warpgroup's writes.
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      warpgroup::sync(4 + half);
      if (warpgroup::warpid() == 0) {
        tma::store_async(args.globals.C, args.finish.c[half], {2 * args.common.row + half, args.common.col});
        tma::store_async_read_wait();
      }
      if (laneid() == 0) arrive(args.finish_finished);
    }
  };
};
