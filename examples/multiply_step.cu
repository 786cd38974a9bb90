// A new epilogue step: out = silu(x @ w.T) * c, for bf16 matrices. docs/extending.md walks through it.
#include <pytk/gemm/parts.cuh>

using namespace pytk;

template <class Tile>
struct MultiplyByC : AddendStep<Tile, DType::bf16> {
  static constexpr Features supports = Feature::addend, demands = Feature::addend;

  PYTK_DEVICE static void apply(const auto& c, auto values) {
    MultiplyByC::for_each_addend(c, [&](int i, float factor) { values[i] *= factor; });
  }
};

struct Silu {
  PYTK_DEVICE float operator()(float x) const { return activations::silu(x); }
};

template <class T>
using gemm = gemm_template<T, SplitK<DenseOrGroupedScheduler<T>>, TmaXLoader<T>, TmaWLoader<T>,
                           DirectMainloop<T>, Epilogue<T, Activation<T, Silu>, MultiplyByC<T>, Store<T, 2>>>;

using large = Tile<TileShape{.x = DType::bf16, .w = DType::bf16, .m = 128, .n = 128, .stages = 5}>;
using small =
    Tile<TileShape{.x = DType::bf16, .w = DType::bf16, .m = 16, .n = 64, .stages = 8, .swapped = true}>;

PYTK_GEMMS(gemm<large>, gemm<small>);
