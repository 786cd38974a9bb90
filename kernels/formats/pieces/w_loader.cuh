// The loader of a w in pieces. Stages hold its codes and records, and each consumer warp decodes its own 16
// rows into wgmma's operand a.
#pragma once

#include "../../gemm/part.cuh"
#include "../../sm90/convert.cuh"
#include "weights.cuh"

namespace pytk {

template <class Tile, PieceWeights<Tile::w_type> Weights>
struct PieceLoader : LoaderBase<Tile> {
  static_assert(!Tile::w_transposed && !Tile::gated, "a w in pieces is loaded only in WOrder::k_major");
  static_assert(Weights::for_fp8 == is_fp8(Tile::w_type), "the codes are in the order of another type");
  using params = PieceParams;
  static constexpr Side side = Side::w;
  static constexpr bool in_registers = true;
  static constexpr OperandTraits traits{
      .format = Weights::format, .variants = Weights::variants, .type = Tile::w_type, .decoded = true};

  static constexpr int pieces = Tile::tile_k / slab_codes, in_box = pieces_in_box(Tile::tile_k),
                       records = ceil_div(Tile::tile_k, Weights::record_codes);
  static constexpr int warp_scale_bytes = records * Weights::record_bytes,
                       scale_bytes = Tile::warps * warp_scale_bytes;
  static_assert(warp_scale_bytes <= 1024, "a stage's records must fit one TMA box");

  struct stage {
    uint4 codes[pieces / in_box][Tile::warps][in_box][32];
    char scales[ceil_div(scale_bytes, 1024) * 1024];
  };

  // A lane's share of a stage.
  class Operand {
   public:
    static constexpr int step_k = step_codes(Tile::w_type), record_steps = Weights::record_codes / step_k;
    static constexpr int factor_steps = std::min(Weights::factor_codes / step_k, slab_steps);

    PYTK_DEVICE Operand(const stage& from, int warp) {
#pragma unroll
      for (int i = 0; i < pieces; ++i)
        codes_[i] = from.codes[i / in_box][warp][i % in_box][kittens::laneid()];
#pragma unroll
      for (int i = 0; i < records; ++i)
        scales_[i] = Weights::lane_scales(from.scales + warp * warp_scale_bytes, i);
    }

    PYTK_DEVICE RegisterStep unscaled_step(int index) const {
      return Weights::template step<Tile::w_type>(codes_[index * step_k / slab_codes],
                                                  scales_[index / record_steps], index % record_steps);
    }

    PYTK_DEVICE float2 factors(int index) const {
      return Weights::factors(scales_[index / record_steps],
                              index % record_steps * step_k / Weights::factor_codes);
    }

    PYTK_DEVICE RegisterStep step(int index) const {
      const uint32_t narrow = Weights::template narrow_factors<Tile::w_type>(
          scales_[index / record_steps], index % record_steps * step_k / Weights::factor_codes);
      RegisterStep weights = unscaled_step(index);
#pragma unroll
      for (int i = 0; i < 4; ++i) weights.at[i] = scale_pair<Tile::w_type>(weights.at[i], narrow, i % 2);
      return weights;
    }

   private:
    uint4 codes_[pieces];
    typename Weights::Scales scales_[records];
  };

  PYTK_DEVICE static void prefetch_maps(const auto& c) {
    tma::prefetch_map(c.maps.codes);
    tma::prefetch_map(c.maps.scales);
  }

  PYTK_DEVICE static int stage_bytes(const auto&, Nothing) { return sizeof(stage::codes) + scale_bytes; }

  // Past the end of K or N, TMA gives zeros, which every format decodes to zeros.
  template <bool>
  PYTK_DEVICE static void load(const auto& c, Nothing, stage& to, int iter, uint32_t arrived) {
    const unsigned first = (c.task.k_begin + iter) * pieces, row = unsigned(c.task.col) / piece_rows;
#pragma unroll
    for (int box = 0; box < pieces / in_box; ++box) {
      tma::load<false>(shared_address(to.codes[box]), c.maps.codes,
                       {int(first + box * in_box) * (piece_code_bytes / 4), int(row),
                        c.task.batch * c.params.code_batch_step},
                       c.params.policy, arrived);
    }
    // The next stage reads the rest of these lines, so L2 should keep them.
    const int record = first / (Weights::record_codes / slab_codes);
    tma::load<false>(
        shared_address(to.scales), c.maps.scales,
        {record * (Weights::record_bytes / 4), int(row), c.task.batch * c.params.scale_batch_step},
        L2Policy::normal, arrived);
  }

  PYTK_DEVICE static Operand operand(const auto& c, Nothing&, const stage& from, int) {
    return {from, c.warp};
  }
};

}  // namespace pytk
