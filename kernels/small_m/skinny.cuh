// Prepacked 4-bit weights times up to 16 rows of x.
//
// Decoding is then the whole cost, so every warp of every SM should do it. wgmma's 64 rows are too coarse for
// that without a cluster. A piece is already mma.sync's operand a, so here a block takes a few pieces, and
// its warps take turns at their slabs of K. Each warp fills and empties a ring of its own, and they meet only
// to add their sums.
#pragma once

#include "../abi/description.h"
#include "../abi/small_m.h"
#include "../formats/pieces/weights.cuh"
#include "../sm90/convert.cuh"
#include "../sm90/cp_async.cuh"
#include "../sm90/factors.cuh"
#include "../sm90/mma.cuh"
#include "../sm90/sync.cuh"
#include "../sm90/tma.cuh"
#include "../sm90/warp_mma.cuh"

namespace pytk {

// The most warps in a block. There are at least four, which gives each of its rows a thread.
constexpr int skinny_warps(int pieces, int tokens) { return pieces * tokens > 16 ? 8 : 16; }

constexpr int skinny_stages(int pieces) { return pieces > 2 ? 3 : 4; }

template <class Weights>
constexpr int skinny_stage_bytes(int pieces, int tokens) {
  return tokens * slab_bytes + pieces * (piece_code_bytes + Weights::record_bytes);
}

// A lane's part in filling its warp's ring. A stage holds a slab of x, then the pieces' codes and scales.
template <class Weights, int Pieces, int Tokens>
class SkinnyLoader {
 public:
  static constexpr int codes_at = Tokens * slab_bytes, scales_at = codes_at + Pieces * piece_code_bytes;
  // The lanes that copy one piece's record, and the copies that a lane makes of all of them.
  static constexpr int scale_lanes = Weights::record_bytes / 16,
                       scale_copies = ceil_div(Pieces * scale_lanes, 32);

  // Pieces past the edge repeat the last one. Rows of x past the edge are zeros: every block reads the same
  // x, and repeated requests for one line queue in its slice of L2.
  PYTK_DEVICE SkinnyLoader(const SkinnyGlobals& g, int batch, int first_piece, uint32_t slab) {
    const int lane = kittens::laneid(), last = ceil_div(g.n, piece_rows) - 1;
    const auto row = [&](const ByteMatrices& from, int index, int slab_stride) {
      return from.data + batch * from.batch_stride + index * from.row_stride + slab * slab_stride;
    };
#pragma unroll
    for (int i = 0; i < Tokens / 4; ++i)
      x_[i] = row(g.x, min(4 * i + lane / 8, g.m - 1), slab_bytes) + lane % 8 * 16;
#pragma unroll
    for (int i = 0; i < Pieces; ++i)
      codes_[i] = row(g.codes, min(first_piece + i, last), piece_code_bytes) + 16 * lane;
#pragma unroll
    for (int i = 0; i < scale_copies; ++i) {
      const int place = 32 * i + lane;
      scales_[i] = row(g.scales, min(first_piece + place / scale_lanes, last), 0) + place % scale_lanes * 16;
    }
    x_place_ = lane / 8 * slab_bytes + (lane % 8 ^ lane / 8) * 16;
    keep_in_register(x_place_);
  }

  // Each call takes the warp's next slab, `warps` after the last.
  PYTK_DEVICE void load(const SkinnyGlobals& g, uint32_t stage, uint32_t slab, uint32_t warps) {
    const uint32_t lane = kittens::laneid();
    const auto copy = [&](uint32_t to, const uint8_t*& from, uint32_t slab_stride, bool inside = true) {
      copy_async(stage + to, from, inside ? 16 : 0);
      from += warps * slab_stride;
    };
    if (slab < g.slabs) {
      const bool inside = slab * slab_codes + lane % 8 * 8 < g.k;
#pragma unroll
      for (int i = 0; i < Tokens / 4; ++i)
        copy(4 * i * slab_bytes + (x_place_ ^ i % 2 * 64), x_[i], slab_bytes,
             inside && 4 * i + lane / 8 < g.m);
#pragma unroll
      for (int i = 0; i < Pieces; ++i)
        copy(codes_at + i * piece_code_bytes + 16 * lane, codes_[i], piece_code_bytes);
      const uint32_t record = slab / (Weights::record_codes / slab_codes);
#pragma unroll
      for (int i = 0; i < scale_copies; ++i) {
        if (const uint32_t place = 32 * i + lane; place < scale_lanes * Pieces)
          copy_async(stage + scales_at + 16 * place, scales_[i] + uint64_t{record} * Weights::record_bytes,
                     16);
      }
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

 private:
  const uint8_t *x_[Tokens / 4], *codes_[Pieces], *scales_[scale_copies];
  uint32_t x_place_;  // swizzled
};

// One thread calls it for each piece. Asking for more takes bandwidth from the kernel that is still running.
template <class Weights>
PYTK_DEVICE void prefetch_piece(const SkinnyGlobals& g, int batch, int piece) {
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
PYTK_DEVICE void multiply_stage(float (&sums)[Pieces][Tokens / 8][4], uint32_t stage) {
  using loader = SkinnyLoader<Weights, Pieces, Tokens>;
  const int lane = kittens::laneid();
  uint32_t x[Tokens / 8][8];
#pragma unroll
  for (int i = 0; i < Tokens / 4; ++i) {
    uint32_t* four = x[i / 2] + i % 2 * 4;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3])
                 : "r"(stage + (i / 2 * 8 + lane % 8) * slab_bytes + ((i % 2 * 4 + lane / 8) ^ lane % 8) * 16)
                 : "memory");
  }
  const char* bytes = static_cast<const char*>(__cvta_shared_to_generic(stage));
#pragma unroll
  for (int piece = 0; piece < Pieces; ++piece) {
    const uint4 words = reinterpret_cast<const uint4*>(bytes + loader::codes_at)[32 * piece + lane];
    const auto multiply = [&](auto& to, const RegisterStep& weights, int step) {
#pragma unroll
      for (int octet = 0; octet < Tokens / 8; ++octet)
        warp_multiply_add<Type>(to[octet], weights.at, x[octet] + 2 * step);
    };
    multiply_pieces<Weights, Type, 1>(sums[piece], &words,
                                      Weights::lane_scales(bytes + loader::scales_at, piece), multiply);
  }
}

template <class Weights, DType Type, int Pieces, int Tokens>
__global__ __launch_bounds__(32 * skinny_warps(Pieces, Tokens),
                             1) void skinny(const __grid_constant__ SkinnyGlobals g) {
  constexpr int stages = skinny_stages(Pieces), stage_bytes = skinny_stage_bytes<Weights>(Pieces, Tokens);
  constexpr int rows = Pieces * piece_rows, ring_bytes = stages * stage_bytes;
  extern __shared__ __align__(1024) char dynamic_shared[];
  const int warp = uniform_warp_id(), warps = blockDim.x / 32, lane = kittens::laneid();
  const uint32_t ring = shared_address(dynamic_shared) + warp * ring_bytes;
  int tile = blockIdx.x;
  const int batch = g.blocks_per_batch.split(tile);
  for (int piece = warp; piece < Pieces; piece += warps) {
    if (elect_one()) prefetch_piece<Weights>(g, batch, tile * Pieces + piece);
  }
  SkinnyLoader<Weights, Pieces, Tokens> loader(g, batch, tile * Pieces, warp);
  follow_previous_kernel();
#pragma unroll
  for (int i = 0; i < stages; ++i) loader.load(g, ring + i * stage_bytes, warp + i * warps, warps);
  const int col = tile * rows + threadIdx.x % rows;
  const EarlyFactor scale(g.global_scale, batch, col, g.n), bias(g.bias, batch, col, g.n);

  float sums[Pieces][Tokens / 8][4] = {};
  uint32_t stage = ring;
#pragma unroll 1
  for (uint32_t slab = warp; slab < g.slabs; slab += warps) {
    asm volatile("cp.async.wait_group %0;" ::"n"(stages - 1) : "memory");
    __syncwarp();
    multiply_stage<Weights, Type, Pieces, Tokens>(sums, stage);
    __syncwarp();
    loader.load(g, stage, slab + stages * warps, warps);
    stage = stage + stage_bytes == ring + ring_bytes ? ring : stage + stage_bytes;
  }

  // The padding keeps a warp's writes in different banks.
  using Parts = float[Tokens][rows + 4];
  static_assert(sizeof(Parts) <= ring_bytes);
  const auto parts_of = [&](int which) -> Parts& {
    return *reinterpret_cast<Parts*>(dynamic_shared + which * ring_bytes);
  };
#pragma unroll
  for (int i = 0; i < Pieces * Tokens / 2; ++i) {
    const int piece = i / (Tokens / 2), octet = i / 4 % (Tokens / 8);
    parts_of(warp)[8 * octet + lane % 4 * 2 + i % 2][piece * piece_rows + i / 2 % 2 * 8 + lane / 4] =
        sums[piece][octet][i % 4];
  }
  __syncthreads();
  const int teams = blockDim.x / rows;
  if (col >= g.n || threadIdx.x >= teams * rows) return;
#pragma unroll 1
  for (int token = threadIdx.x / rows; token < g.m; token += teams) {
    float total = 0;
#pragma unroll 4
    for (int which = 0; which < warps; ++which) total += parts_of(which)[token][threadIdx.x % rows];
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
