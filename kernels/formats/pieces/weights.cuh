// How a lane decodes prepacked 4-bit weights. One `Weights` serves wgmma, the skinny GEMM and the experts'
// strips, since a piece is operand a of wgmma and of mma.sync alike. Lane l has rows l / 4 and l / 4 + 8.
#pragma once

#include <concepts>

#include "../../sm90/mma.cuh"
#include "abi.h"

namespace pytk {

// Of K, in one RegisterStep.
constexpr int step_codes(DType type) { return 32 / size_of(type); }

// `lane_scales` reads a lane's share of a record. `step` takes a piece's four words, and counts steps from
// the start of the record. Its values lack their rows' `factors`, which each hold for `factor_codes` of K.
// Where that is 0, they lack nothing. `narrow_factors` packs both in a 16-bit type, for a main loop that does
// not promote. For a gated tile, `paired` makes the scales of one row of a gate's piece and the same row of
// an up projection's into those of one piece.
template <class W, DType Type>
concept PieceWeights = requires(const char* records, uint4 codes, typename W::Scales scales, int index) {
  { W::format } -> std::convertible_to<Name>;
  { W::variants + W::record_codes + W::record_bytes } -> std::integral;
  { W::lane_scales(records, index) } -> std::same_as<typename W::Scales>;
  { W::paired(scales, scales, true) } -> std::same_as<typename W::Scales>;
  { W::template step<Type>(codes, scales, index) } -> std::same_as<RegisterStep>;
} && (W::factor_codes == 0 || requires(typename W::Scales scales, int index) {
                         { W::factors(scales, index) } -> std::same_as<float2>;
                       });

template <const PieceFacts& Facts>
struct WeightsOf {
  static constexpr Name format = Facts.name;
  static constexpr uint32_t variants = 1;
  static constexpr int record_codes = Facts.record_codes, record_bytes = Facts.record_bytes;
  static constexpr bool for_fp8 = Facts.for_fp8;

  // The word that holds register i of a step.
  PYTK_DEVICE static uint32_t word_of(const uint4& codes, int step, int i) {
    const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
    return words[(for_fp8 ? step % 2 * 2 : step & 2) + i % 2];
  }
};

// For mma.sync: adds the product of a record's first pieces to the sums. `multiply(to, weights, step)` adds
// one step's. With so few columns, scaling the sums takes fewer instructions than scaling the weights.
template <class Weights, DType Type, int Pieces, int Octets>
  requires PieceWeights<Weights, Type>
PYTK_DEVICE void multiply_pieces(float (&sums)[Octets][4], const uint4* codes,
                                 const typename Weights::Scales& scales, auto multiply) {
  constexpr int piece_steps = slab_codes / step_codes(Type), steps = Pieces * piece_steps;
  const auto add_steps = [&](float (&to)[Octets][4], int first, int count) {
#pragma unroll
    for (int step = first; step < first + count; ++step)
      multiply(to, Weights::template step<Type>(codes[step / piece_steps], scales, step), step);
  };
  if constexpr (Weights::factor_codes == 0) {
    add_steps(sums, 0, steps);
  } else {
    constexpr int span = std::min(steps, Weights::factor_codes / step_codes(Type));
#pragma unroll
    for (int first = 0; first < steps; first += span) {
      float partial[Octets][4] = {};
      add_steps(partial, first, span);
      const float2 factors = Weights::factors(scales, first / span);
#pragma unroll
      for (int i = 0; i < 4 * Octets; ++i)
        sums[i / 4][i % 4] += partial[i / 4][i % 4] * (i % 4 < 2 ? factors.x : factors.y);
    }
  }
}

}  // namespace pytk
