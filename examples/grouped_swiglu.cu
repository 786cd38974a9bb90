// The first half of a mixture-of-experts layer in one kernel: grouped, block-scaled FP8 with SwiGLU. Each
// matrix of w holds its gate rows and then its up rows. Every part here is one that pytk has.
#include <pytk/gemm/parts.cuh>

using namespace pytk;

struct SwiGlu {
  PYTK_DEVICE float operator()(float gate, float up) const { return activations::silu(gate) * up; }
};

template <int M, int N, int Stages, bool Swapped = false>
using tile = Tile<TileShape{DType::e4m3, DType::e4m3, M, N, Stages, 1, Swapped, WOrder::gate_up}>;

template <class T, template <class> class Mainloop>
using gemm = gemm_template<T, SplitK<GroupedScheduler<T>>, TmaXLoader<T>, TmaWLoader<T>, Mainloop<T>,
                           Epilogue<T, Gate<T, SwiGlu>, Store<T, 1>>>;

PYTK_GEMMS(gemm<tile<128, 128, 6>, ScaledMainloop>, gemm<tile<128, 192, 4>, TmaScaledMainloop>,
           gemm<tile<32, 64, 8, true>, ScaledMainloop>);
