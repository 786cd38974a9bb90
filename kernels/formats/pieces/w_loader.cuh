// The loader of a w in pieces. Stages hold its codes and records, and each consumer warp decodes its own 16
// rows into wgmma's operand a.
//
// In a gated tile, the gate's pieces and the up projection's take turns. Two warps then share two pieces: one
// takes the upper eight rows of both, and the other the lower.
#pragma once

#include "../../gemm/part.cuh"
#include "../../sm90/convert.cuh"
#include "weights.cuh"

namespace pytk {

template <class Tile, PieceWeights<Tile::w_type> Weights>
struct PieceLoader : LoaderBase<Tile> {
  static_assert(!Tile::w_transposed, "a w in pieces cannot be transposed");
  static_assert(Weights::for_fp8 == is_fp8(Tile::w_type), "the codes are in the order of another type");
  using params = PieceParams;
  static constexpr Side side = Side::w;
  static constexpr bool in_registers = true;
  static constexpr int n_multiple = Tile::gated ? 2 * piece_rows : 1;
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
      const auto codes = [&](int of, int i) {
        return from.codes[i / in_box][of][i % in_box][kittens::laneid()];
      };
      const auto scales = [&](int of, int i) {
        return Weights::lane_scales(from.scales + of * warp_scale_bytes, i);
      };
#pragma unroll
      for (int i = 0; i < pieces; ++i)
        codes_[i] = Tile::gated ? paired(codes(warp & ~1, i), codes(warp | 1, i), warp & 1) : codes(warp, i);
#pragma unroll
      for (int i = 0; i < records; ++i) {
        scales_[i] = Tile::gated ? Weights::paired(scales(warp & ~1, i), scales(warp | 1, i), warp & 1)
                                 : scales(warp, i);
      }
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
      RegisterStep weights = unscaled_step(index);
      if constexpr (Weights::factor_codes > 0) {
        const uint32_t narrow = Weights::template narrow_factors<Tile::w_type>(
            scales_[index / record_steps], index % record_steps * step_k / Weights::factor_codes);
#pragma unroll
        for (int i = 0; i < 4; ++i) weights.at[i] = scale_pair<Tile::w_type>(weights.at[i], narrow, i % 2);
      }
      return weights;
    }

   private:
    PYTK_DEVICE static uint4 paired(uint4 gate, uint4 up, bool lower) {
      return {lower ? gate.y : gate.x, lower ? up.y : up.x, lower ? gate.w : gate.z, lower ? up.w : up.z};
    }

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
    const unsigned first = (c.task.k_begin + iter) * pieces,
                   row = unsigned(c.task.col) / (Tile::halves * piece_rows);
#pragma unroll
    for (int box = 0; box < pieces / in_box; ++box) {
      tma::load<false, Tile::gated>(shared_address(to.codes[box]), c.maps.codes,
                                    {int(first + box * in_box) * (piece_code_bytes / 4), int(row),
                                     c.task.batch * c.params.code_batch_step},
                                    c.params.policy, arrived);
    }
    // The next stage reads the rest of these lines, so L2 should keep them.
    const int record = first / (Weights::record_codes / slab_codes);
    tma::load<false, Tile::gated>(
        shared_address(to.scales), c.maps.scales,
        {record * (Weights::record_bytes / 4), int(row), c.task.batch * c.params.scale_batch_step},
        L2Policy::normal, arrived);
  }

  PYTK_DEVICE static Operand operand(const auto& c, Nothing&, const stage& from, int) {
    return {from, c.warp};
  }
};

}  // namespace pytk
