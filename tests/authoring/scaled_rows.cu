// out = (in * factor + shift) * weights, or its negative, over four dimensions. It uses every kind of member:
// tile maps along two axes, a vector map, a plain gl and scalars.
#include <kittens.cuh>
#include <lcf/lcf.cuh>

using namespace kittens;
using namespace kittens::prototype::lcf;

template <int Axis, int ClusterBlocks = 1>
struct scaled_rows {
  struct layout {
    using tile = st_fl<16, 64>;
    struct globals {
      bool negate;
      gl<float, -1, -1, -1, -1, tma::descriptor<tile, 1>, tma::descriptor<tile, 0>, tile> in;
      short shift;
      gl<float, 1, 1, 1, 64, sv_fl<64>> weights;
      double factor;
      gl<float, -1, -1, -1, -1> out;
      gl<int, 1, 1, 1, 1> blocks;
    };
    struct input_block {
      tile in;
      sv_fl<64> weights;
    };
    struct common_state {
      int at[3];
    };
  };
  static constexpr int NUM_CONSUMER_WARPS = 1, NUM_PRODUCER_WARPS = 1, INPUT_PIPE_STAGES = 2, NUM_BLOCKS = 2;
  static constexpr int CLUSTER_BLOCKS = ClusterBlocks;

  __device__ static void common_setup(common_setup_args<layout> args) {
    const auto& in = args.globals.in;
    int counts[] = {in.batch(), in.depth(), in.rows()};
    counts[Axis] /= 16;
    const int blocks = gridDim.x * gridDim.y * gridDim.z;
    int task = args.task_iter * blocks + (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    for (int dim = 0; dim < 3; task /= counts[dim++]) args.common.at[dim] = task % counts[dim];
    args.num_iters = task == 0;
    args.globals.blocks[{0}] = blocks;
  }

  struct producer {
    __device__ static void setup(producer_setup_args<layout>) {}
    __device__ static void load(producer_load_args<layout> args) {
      const int* at = args.common.at;
      tma::expect(args.inputs_arrived, args.input.in, args.input.weights);
      tma::load_async<Axis, cache_policy::NORMAL>(args.input.in, args.globals.in, {at[0], at[1], at[2], 0},
                                                  args.inputs_arrived);
      tma::load_async(args.input.weights, args.globals.weights, {0}, args.inputs_arrived);
    }
  };

  struct consumer {
    __device__ static void setup(consumer_setup_args<layout>) {}
    __device__ static void compute(consumer_compute_args<layout> args) {
      const auto& g = args.globals;
      for (int i = laneid(); i < 16 * 64; i += 32) {
        int at[] = {args.common.at[0], args.common.at[1], args.common.at[2]};
        at[Axis] = 16 * at[Axis] + i / 64;
        const float value =
            (args.input.in[{i / 64, i % 64}] * g.factor + g.shift) * args.input.weights[i % 64];
        g.out[{at[0], at[1], at[2], i % 64}] = g.negate ? -value : value;
      }
      __syncwarp();
      if (laneid() == 0) arrive(args.inputs_finished);
    }
    __device__ static void finish(consumer_finish_args<layout> args) {
      if (laneid() == 0) arrive(args.finish_finished);
    }
  };
};
