// Either product of a mixture of experts with 4-bit weights, where an expert has only a few rows.
//
// wgmma's tiles then spend their time on decoding, and with a short K on starting and ending. Here a team of
// warps takes a few pieces of w for one bundle of rows, and its warps take turns at the slabs of K. Blocks
// are small and short-lived, so the card evens out the experts' loads. The first product gathers its rows
// from the tokens, and activates its results.
#pragma once

#include "../abi/moe.h"
#include "../gemm/epilogue/choice.cuh"
#include "../sm90/factors.cuh"
#include "../small_m/skinny_ring.cuh"

namespace pytk {

// The pieces of w that a team takes. Each lane finishes two of their rows: a gate's and its up projection's,
// or else two neighbours.
struct TeamRows {
  static constexpr int half = team_pieces * piece_rows / 2;
  static_assert(half == 32, "each lane finishes two rows");
  int tile, n;
  bool in_halves;  // the first half are the gate's, and the second the up projection's

  PYTK_DEVICE int row_of_w(int own_row) const {
    return in_halves ? own_row / half * (n / 2) + tile * half + own_row % half : 2 * tile * half + own_row;
  }
  PYTK_DEVICE int piece(int index) const { return row_of_w(index * piece_rows) / piece_rows; }
  PYTK_DEVICE int lanes_row(int which) const {
    return in_halves ? which * half + kittens::laneid() : 2 * kittens::laneid() + which;
  }
  // Of the lane's two rows, among all such pairs.
  PYTK_DEVICE int pair() const { return tile * half + kittens::laneid(); }
};

// `member` is the warp's place in its team.
template <class Weights, DType Type, int Tokens>
PYTK_DEVICE void multiply_bundle(const SkinnyExpertsGlobals& g, Bundle bundle, TeamRows rows,
                                 char* team_memory, int member) {
  constexpr int stages = std::min(4, bundle_ring_bytes / skinny_stage_bytes<Weights>(team_pieces, Tokens));
  using Ring = SkinnyRing<Weights, Type, team_pieces, Tokens, stages>;
  const int team = g.team_warps.value;
  const auto row_of_x = [&](int row) {
    return g.token_of_row ? __ldcg(g.token_of_row + bundle.first_row + row) : bundle.first_row + row;
  };
  Ring ring(g, team_memory + member * bundle_ring_bytes, bundle.expert, bundle.rows, member, team, row_of_x,
            [&](int index) { return rows.piece(index); });
  // Asking L2 for the weights before this, as the dense kernel does, measured up to 4% slower.
  follow_previous_kernel();
  ring.start_loads();
  // The main loop has no registers to hold these, or their addresses.
  for (int which : {0, 1}) {
    prefetch_factor(g.global_scale, bundle.expert, rows.row_of_w(rows.lanes_row(which)), g.n);
    prefetch_factor(g.bias, bundle.expert, rows.row_of_w(rows.lanes_row(which)), g.n);
  }
  ring.multiply();
  keep_in_register(bundle.expert), keep_in_register(rows.tile);
  const int own[] = {rows.lanes_row(0), rows.lanes_row(1)};
  float scales[2], biases[2];
  const int first = rows.row_of_w(own[0]), step = rows.row_of_w(own[1]) - first;
  read_factors(scales, g.global_scale, bundle.expert, first, step, g.n);
  read_factors(biases, g.bias, bundle.expert, first, step, g.n);
  __syncthreads();

  if (rows.pair() >= g.n / 2) return;
  with_activation(g.activation.kind, [&](auto function) {
#pragma unroll 1
    for (int row = member; row < bundle.rows; row += team) {
      float values[2] = {};
#pragma unroll 1
      for (int warp = 0; warp < team - PYTK_HOOKED(drop_a_team_members_sums); ++warp) {
        const auto& sums = *reinterpret_cast<const Ring::Sums*>(team_memory + warp * bundle_ring_bytes);
        values[0] += sums[row][own[0]], values[1] += sums[row][own[1]];
      }
#pragma unroll
      for (int i = 0; i < 2; ++i)
        values[i] = __fmaf_rn(values[i], __fmul_rn(scales[i], g.decoding_factor), biases[i]);
      auto* to = static_cast<uint16_t*>(g.out.data) + (bundle.first_row + row) * g.out.row_stride;
      if (g.activation.is_gated()) {
        to[rows.pair()] = to_bits<Type>(function(values[0], values[1]));
      } else {
        reinterpret_cast<uint32_t*>(to)[rows.pair()] =
            pack_pair<Type>(function(values[0], 0), function(values[1], 0));
      }
    }
  });
}

// Four blocks' rings fill an SM's shared memory. Scaling the sums twice in a slab leaves registers for only
// three.
template <class Weights>
inline constexpr int bundles_per_sm = Weights::factor_codes == slab_codes / 2 ? 3 : 4;

// blockIdx.y is the bundle.
template <class Weights, DType Type>
__global__ __launch_bounds__(32 * bundle_warps, bundles_per_sm<Weights>) void skinny_experts(
    const __grid_constant__ SkinnyExpertsGlobals g) {
  extern __shared__ __align__(1024) char dynamic_shared[];
  // The first product follows the sort. The second starts only once the first has waited for that.
  if (g.token_of_row) follow_previous_kernel();
  const auto bundle = std::bit_cast<Bundle>(__ldcg(reinterpret_cast<const uint4*>(g.bundles + blockIdx.y)));
  if (bundle.rows == 0) return follow_previous_kernel();
  int member = uniform_warp_id();
  const int team = g.team_warps.split(member);
  const TeamRows rows{int(blockIdx.x) * g.teams + team, g.n,
                      g.activation.is_gated() && !g.activation.interleaved};
  char* team_memory = dynamic_shared + team * g.team_warps.value * bundle_ring_bytes;
  // A row gets the same bits in each of these, as it must, since the sort leaves rows in any order.
  if (bundle.rows <= 8) {
    multiply_bundle<Weights, Type, 8>(g, bundle, rows, team_memory, member);
  } else if (bundle.rows <= 16) {
    multiply_bundle<Weights, Type, 16>(g, bundle, rows, team_memory, member);
  } else {
    multiply_bundle<Weights, Type, bundle_rows>(g, bundle, rows, team_memory, member);
  }
}

}  // namespace pytk
