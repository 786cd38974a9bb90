// A minimal hand-made binding of a ThunderKittens FP8 kernel. As it stands it is right for whole tiles.
// The bits of `faults` switch on the mistakes of docs/pitfalls.md one at a time.
#include <kittens.cuh>
#include <prototype.cuh>

enum Faults { keeps_default_shared_limit = 1, uses_default_stream = 2 };

using namespace kittens;
namespace lcf = kittens::prototype::lcf;

struct product {
  struct layout {
    using tile = st_fl8_e4m3<64, 128>;
    using input = gl<fp8e4m3, 1, 1, -1, -1, tile>;
    struct globals {
      input x, w;
      gl<float, 1, 1, -1, -1> out;
    };
    struct input_block {
      tile x, w;
    };
    struct consumer_state {
      rt_fl<16, 64> sums;
    };
  };
  static constexpr int NUM_CONSUMER_WARPS = 4, NUM_PRODUCER_WARPS = 1, INPUT_PIPE_STAGES = 4;

  __device__ static void common_setup(lcf::common_setup_args<layout> args) {
    // Fault 4: these divisions round down.
    const bool has_tile =
        blockIdx.x < args.globals.out.rows() / 64 && blockIdx.y < args.globals.out.cols() / 64;
    args.num_iters = args.task_iter == 0 && has_tile ? args.globals.x.cols() / 128 : 0;
  }

  struct producer {
    __device__ static void setup(lcf::producer_setup_args<layout>) {}
    __device__ static void load(lcf::producer_load_args<layout> args) {
      tma::expect(args.inputs_arrived, args.input);
      tma::load_async(args.input.x, args.globals.x, {int(blockIdx.x), args.iter}, args.inputs_arrived);
      tma::load_async(args.input.w, args.globals.w, {int(blockIdx.y), args.iter}, args.inputs_arrived);
    }
  };

  struct consumer {
    __device__ static void setup(lcf::consumer_setup_args<layout> args) { zero(args.state.sums); }
    __device__ static void compute(lcf::consumer_compute_args<layout> args) {
      warpgroup::mma_ABt(args.state.sums, args.input.x, args.input.w);
      warpgroup::mma_async_wait();
      if (laneid() == 0) arrive(args.inputs_finished);
    }
    __device__ static void finish(lcf::consumer_finish_args<layout> args) {
      warpgroup::store(args.globals.out, args.state.sums, {int(blockIdx.x), int(blockIdx.y)});
      if (laneid() == 0) arrive(args.finish_finished);
    }
  };
};

extern "C" void handmade_gemm(void* x, void* w, void* out, int m, int n, int k, cudaStream_t stream,
                              int faults) {
  using layout = product::layout;
  const layout::globals globals{{static_cast<fp8e4m3*>(x), nullptr, nullptr, size_t(m), size_t(k)},
                                {static_cast<fp8e4m3*>(w), nullptr, nullptr, size_t(n), size_t(k)},
                                {static_cast<float*>(out), nullptr, nullptr, size_t(m), size_t(n)}};
  constexpr int shared_bytes = MAX_SHARED_MEMORY - 1024;
  if (!(faults & keeps_default_shared_limit)) {
    cudaFuncSetAttribute(lcf::kernel<product>, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
  }
  const dim3 grid((m + 63) / 64, (n + 63) / 64);
  lcf::kernel<product>
      <<<grid, 5 * 32, shared_bytes, faults & uses_default_stream ? nullptr : stream>>>(globals);
}

// What the faulty launch left behind for the next caller that asks.
extern "C" const char* handmade_last_error() { return cudaGetErrorString(cudaGetLastError()); }
