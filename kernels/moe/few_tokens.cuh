// Both products of a mixture of experts for a few tokens, in one launch each and with no sort.
//
// Hardly two tokens share an expert, so each pair is a matrix times a vector, and the time is that of reading
// the weights. A block takes a few strips. In the first product those are the gate's and the up projection's
// rows for 16 of a pair's activations. In the second they are the same 16 rows of each expert that a token
// chose, so the block has the whole weighted sum. The vectors of pairs with no expert hold anything,
// and are never multiplied.
#pragma once

#include "../small_m/vectors.cuh"
#include "choices.cuh"
#include "rows.cuh"

namespace pytk {

// The first 16 threads call it, with each warp's share of its strip's results.
PYTK_DEVICE void finish_strips(const FewTokensGlobals& g, const float (*shares)[strip_rows]) {
  const int row = threadIdx.x, per_strip = g.warps_per_strip.value;
  const auto total = [&](int first_warp, int warps, int row) {
    float sum = 0;
    for (int warp = first_warp; warp < first_warp + warps - PYTK_HOOKED(drop_a_strips_share); ++warp)
      sum += shares[warp][row];
    return sum;
  };
  float result;
  if (g.is_down) {
    result = total(0, g.strips * per_strip, row);
  } else {
    const auto value = [&](int at) { return total(at / strip_rows * per_strip, per_strip, at % strip_rows); };
    const bool interleaved = g.activation.interleaved;
    const float gate = value(interleaved ? 2 * row : row),
                up = g.strips > 1 ? value(interleaved ? 2 * row + 1 : strip_rows + row) : 0;
    with_activation(g.activation.kind, [&](auto function) { result = function(gate, up); });
  }
  store_element(g.to, blockIdx.y * g.to.row_stride + (blockIdx.x * strip_rows + row) * g.to.col_stride,
                result);
}

// blockIdx.y is the pair in the first product, and the token in the second. `T` is the tokens' type.
template <class Strip, class T>
__global__ __launch_bounds__(32 *
                             most_strip_warps) void few_tokens(const __grid_constant__ FewTokensGlobals g) {
  extern __shared__ __align__(1024) char dynamic_shared[];
  __shared__ float shares[most_strip_warps][strip_rows];
  const int lane = kittens::laneid(), warp = uniform_warp_id();
  int turn = warp, found[1], &expert = found[0];
  const int which = g.warps_per_strip.split(turn);
  int row = blockIdx.x * strip_rows;
  if (g.is_down) {
    // It starts only once the first product has waited. So it can already read the ids and its weights.
    find_experts<true>(found, g.choices, blockIdx.y * g.strips + which, 0);
  } else {
    row = g.activation.interleaved ? 2 * row + which * strip_rows : row + which * (g.n / 2);
    follow_previous_kernel();
    find_experts<false>(found, g.choices, blockIdx.y, 0);
  }
  const int turns = expert < 0 ? 0 : g.turns;
  if (!g.is_down && expert < 0) return;
  Strip strip;
  if (turn < turns) strip.load(g, expert, row, turn);
  if (g.is_down) follow_previous_kernel();
  const Vectors<T, Strip::vector_type> vectors(g, g.is_down ? g.strips : 1, dynamic_shared);
  int pair = blockIdx.y;
  vectors.start_loads(g.is_down ? blockIdx.y * g.strips : g.choices.top_k.split(pair));
  // A warp's share of a result is its sum times a factor, plus an offset.
  __shared__ float factors[most_strip_warps][strip_rows];
  if (lane < strip_rows) {
    const EarlyFactor scale(g.row_scales, expert, row + lane, g.n, expert >= 0),
        bias(g.bias, expert, row + lane, g.n, expert >= 0),
        given_weight(g.choices.weights, blockIdx.y, which, g.strips, g.is_down);
    const float weight = g.is_down ? given_weight.value() : 1;
    factors[warp][lane] = expert < 0 ? 0 : scale.value() * g.decoding_factor * weight;
    shares[warp][lane] = expert < 0 || turn > 0 ? 0 : bias.value() * weight;
  }
  vectors.finish();

  float sums[2] = {};
#pragma unroll 1
  while (turn < turns) {
    const int vector = g.is_down ? which : 0, k = turn * Strip::turn_k;
    strip.multiply(sums, vectors.values(vector, k), vectors.scales(vector, k));
    turn += g.warps_per_strip.value;
    // Otherwise the compiler keeps the strip's addresses from turn to turn, and runs out of registers.
    keep_in_register(expert), keep_in_register(row);
    if (turn < turns) strip.load(g, expert, row, turn);
  }
  const int own_row = lane / 4 + lane % 2 * 8;
  if (lane % 4 < 2) shares[warp][own_row] += (lane % 2 ? sums[1] : sums[0]) * factors[warp][own_row];
  __syncthreads();
  if (threadIdx.x < strip_rows) finish_strips(g, shares);
}

}  // namespace pytk
