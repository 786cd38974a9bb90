// Prepacked 4-bit weights times up to 16 rows of x.
//
// Decoding is then the whole cost, so every warp of every SM should do it. wgmma's 64 rows are too coarse for
// that without a cluster. So here a block takes a few pieces, and its warps take turns at their slabs of K.
// They meet only to add their sums.
#pragma once

#include "../abi/description.h"
#include "../sm90/factors.cuh"
#include "../sm90/tma.cuh"
#include "skinny_ring.cuh"

namespace pytk {

// The most warps in a block. There are at least four, which gives each of its rows a thread.
constexpr int skinny_warps(int pieces, int tokens) { return pieces * tokens > 16 ? 8 : 16; }

constexpr int skinny_stages(int pieces) { return pieces > 2 ? 3 : 4; }

// One thread calls it for each piece. Asking for more takes bandwidth from the kernel that is still running.
template <class Weights>
PYTK_DEVICE void prefetch_piece(const SkinnyOperands& g, int batch, int piece) {
  constexpr int early_slabs = 16;
  if (piece * piece_rows >= g.n) return;
  const auto ask = [&](const ByteMatrices& from, int bytes) {
    tma::prefetch_bytes(from.data + batch * from.batch_stride + piece * from.row_stride, bytes);
  };
  const int slabs = min(g.slabs, early_slabs);
  ask(g.codes, slabs * piece_code_bytes);
  ask(g.scales, ceil_div(slabs, Weights::record_codes / slab_codes) * Weights::record_bytes);
}

template <class Weights, DType Type, int Pieces, int Tokens>
__global__ __launch_bounds__(32 * skinny_warps(Pieces, Tokens),
                             1) void skinny(const __grid_constant__ SkinnyGlobals g) {
  using Ring = SkinnyRing<Weights, Type, Pieces, Tokens, skinny_stages(Pieces)>;
  constexpr int rows = Pieces * piece_rows;
  extern __shared__ __align__(1024) char dynamic_shared[];
  const int warp = uniform_warp_id(), warps = blockDim.x / 32;
  int tile = blockIdx.x;
  const int batch = g.blocks_per_batch.split(tile);
  for (int piece = warp; piece < Pieces; piece += warps) {
    if (elect_one()) prefetch_piece<Weights>(g, batch, tile * Pieces + piece);
  }
  Ring ring(
      g, dynamic_shared + warp * Ring::bytes, batch, g.m, warp, warps, [](int token) { return token; },
      [&](int piece) { return tile * Pieces + piece; });
  follow_previous_kernel();
  ring.start_loads();
  const int col = tile * rows + threadIdx.x % rows;
  const EarlyFactor scale(g.global_scale, batch, col, g.n), bias(g.bias, batch, col, g.n);
  ring.multiply();

  const auto sums_of = [&](int which) -> const auto& {
    return *reinterpret_cast<const Ring::Sums*>(dynamic_shared + which * Ring::bytes);
  };
  __syncthreads();
  const int teams = blockDim.x / rows;
  if (col >= g.n || threadIdx.x >= teams * rows) return;
#pragma unroll 1
  for (int token = threadIdx.x / rows; token < g.m; token += teams) {
    float total = 0;
#pragma unroll 4
    for (int which = 0; which < warps; ++which) total += sums_of(which)[token][threadIdx.x % rows];
    store_element(g.out, batch * g.out.batch_stride + token * g.out.row_stride + col * g.out.col_stride,
                  __fmaf_rn(total, __fmul_rn(scale.value(), g.decoding_factor), bias.value()));
  }
}

template <class Weights, DType Type, int Pieces, int Tokens>
struct SkinnyLaunch {
  static constexpr GemmTraits traits{.family = skinny_family,
                                     .x = {plain_format, variant_bits(PlainVariant::k_major), Type},
                                     .w = {Weights::format, Weights::variants, Type, true},
                                     .supports = Feature::scalar_scales | Feature::row_scales | Feature::bias,
                                     .tile_m = Tokens,
                                     .tile_n = Pieces * piece_rows,
                                     .tile_k = slab_codes,
                                     .stages = skinny_stages(Pieces),
                                     .stage_bytes = skinny_stage_bytes<Weights>(Pieces, Tokens)};

  static constexpr auto kernel() { return skinny<Weights, Type, Pieces, Tokens>; }
  static constexpr KernelDescription describe() {
    return {32 * skinny_warps(Pieces, Tokens), skinny_most_bytes, 1, traits};
  }
};

}  // namespace pytk
