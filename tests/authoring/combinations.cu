// Combinations of parts that no built-in kernel has.
#include <pytk/formats/nvfp4/w_loader.cuh>
#include <pytk/gemm/parts.cuh>

using namespace pytk;

// Its helper warp does all the loading, so it must run beside the main loop's helpers.
template <class Tile>
struct HelperXLoader : TmaXLoader<Tile> {
  using base = TmaXLoader<Tile>;
  static constexpr int helper_warps = 1;
  static constexpr OperandTraits traits{plain_format, variant_bits(PlainVariant::k_major), Tile::x_type};

  PYTK_DEVICE static int stage_bytes(const auto&, const TileSource&) { return 0; }
  template <bool>
  PYTK_DEVICE static void load(const auto&, const TileSource&, auto&, int, uint32_t) {}

  PYTK_DEVICE static void help_begin(const auto& c, TileSource& from, int) { base::locate(c, from); }

  PYTK_DEVICE static void help_load(const auto& c, TileSource& from, typename base::stage& to, int, int iter,
                                    kittens::semaphore& arrived) {
    if (elect_one()) {
      tma::expect(arrived, from.stage_bytes);
      base::template load<false>(c, from, to, iter, shared_address(&arrived));
    }
    __syncwarp();
  }
};

struct Relu {
  PYTK_DEVICE float operator()(float x) const { return activations::relu(x); }
};

using fp8 = Tile<TileShape{DType::e4m3, DType::e4m3, 128, 64, 5}>;
using helped = gemm_template<fp8, DenseOrGroupedScheduler<fp8>, HelperXLoader<fp8>, TmaWLoader<fp8>,
                             ScaledMainloop<fp8>, Epilogue<fp8, Store<fp8, 1>>>;

using coded = Tile<TileShape{DType::bf16, DType::bf16, 48, 128, 4, 2, true}>;
using fused = gemm_template<
    coded, SplitK<DenseOrGroupedScheduler<coded>>, TmaXLoader<coded>, nvfp4::WLoader<coded>,
    RegisterMainloop<coded>,
    Epilogue<coded, Scale<coded>, Addend<coded, DType::fp32>, Activation<coded, Relu>, Store<coded, 1>>>;

PYTK_GEMMS(helped, fused);
