// One warp's product of a few pieces of w and a few rows of x, over its share of K.
//
// A piece is already mma.sync's operand a. The warp fills and empties a ring of stages of its own, and so
// waits for no other.
#pragma once

#include "../abi/small_m.h"
#include "../formats/pieces/weights.cuh"
#include "../sm90/convert.cuh"
#include "../sm90/cp_async.cuh"
#include "../sm90/mma.cuh"
#include "../sm90/sync.cuh"
#include "../sm90/warp_mma.cuh"

namespace pytk {

// A stage holds a slab of x, then the pieces' codes and scales.
template <class Weights>
constexpr int skinny_stage_bytes(int pieces, int tokens) {
  return tokens * slab_bytes + pieces * (piece_code_bytes + Weights::record_bytes);
}

template <class Weights, DType Type, int Pieces, int Tokens, int Stages>
class SkinnyRing {
 public:
  static constexpr int stage_bytes = skinny_stage_bytes<Weights>(Pieces, Tokens);
  static constexpr int bytes = Stages * stage_bytes;
  // What `multiply` leaves at the ring's start. The padding keeps a warp's writes in different banks.
  using Sums = float[Tokens][Pieces * piece_rows + 4];
  static_assert(sizeof(Sums) <= bytes);

  // The warp takes slab `first` and every `step`th after it. `row_of` gives x's row for each of `tokens`, and
  // `piece_of` w's piece for each of `Pieces`.
  //
  // Pieces past the edge repeat the last one. Tokens past the edge are zeros: many blocks read the same x,
  // and repeated requests for one line queue in its slice of L2.
  PYTK_DEVICE SkinnyRing(const SkinnyOperands& g, char* memory, int batch, int tokens, uint32_t first,
                         uint32_t step, auto row_of, auto piece_of)
      : g_(g), memory_(memory), tokens_(tokens), first_(first), step_(step) {
    const int lane = kittens::laneid(), last = ceil_div(g.n, piece_rows) - 1;
    const auto row = [&](const ByteMatrices& from, int index, int slab_stride) {
      return from.data + batch * from.batch_stride + index * from.row_stride + first * slab_stride;
    };
    x_ = row(g.x, 0, slab_bytes) + lane % 8 * 16;
#pragma unroll
    for (int i = 0; i < Tokens / 4; ++i) x_rows_[i] = row_of(min(4 * i + lane / 8, tokens - 1));
#pragma unroll
    for (int i = 0; i < Pieces; ++i)
      codes_[i] = row(g.codes, min(piece_of(i), last), piece_code_bytes) + 16 * lane;
#pragma unroll
    for (int i = 0; i < scale_copies; ++i) {
      const int place = 32 * i + lane;
      scales_[i] = row(g.scales, min(piece_of(place / scale_lanes), last), 0) + place % scale_lanes * 16;
    }
    x_place_ = lane / 8 * slab_bytes + (lane % 8 ^ lane / 8) * 16;
    keep_in_register(x_place_);
  }

  PYTK_DEVICE void start_loads() {
#pragma unroll
    for (int i = 0; i < Stages; ++i) load(shared_address(memory_) + i * stage_bytes, first_ + i * step_);
  }

  PYTK_DEVICE void multiply() {
    float sums[Pieces][Tokens / 8][4] = {};
    const uint32_t ring = shared_address(memory_);
    uint32_t stage = ring;
#pragma unroll 1
    for (uint32_t slab = first_; slab < g_.slabs; slab += step_) {
      asm volatile("cp.async.wait_group %0;" ::"n"(Stages - 1) : "memory");
      __syncwarp();
      multiply_stage(sums, stage);
      __syncwarp();
      load(stage, slab + Stages * step_);
      stage = stage + stage_bytes == ring + bytes ? ring : stage + stage_bytes;
    }
    const int lane = kittens::laneid();
    Sums& to = *reinterpret_cast<Sums*>(memory_);
#pragma unroll
    for (int i = 0; i < Pieces * Tokens / 2; ++i) {
      const int piece = i / (Tokens / 2), octet = i / 4 % (Tokens / 8);
      to[8 * octet + lane % 4 * 2 + i % 2][piece * piece_rows + i / 2 % 2 * 8 + lane / 4] =
          sums[piece][octet][i % 4];
    }
  }

 private:
  static constexpr int codes_at = Tokens * slab_bytes, scales_at = codes_at + Pieces * piece_code_bytes;
  // The lanes that copy one piece's record, and the copies that a lane makes of all of them.
  static constexpr int scale_lanes = Weights::record_bytes / 16,
                       scale_copies = ceil_div(Pieces * scale_lanes, 32);

  // Each call takes the warp's next slab.
  PYTK_DEVICE void load(uint32_t stage, uint32_t slab) {
    const uint32_t lane = kittens::laneid();
    if (slab < g_.slabs) {
      const bool inside = slab * slab_codes + lane % 8 * 8 < g_.k;
#pragma unroll
      for (int i = 0; i < Tokens / 4; ++i) {
        // An address for each row would take twice the registers.
        keep_in_register(x_rows_[i]);
        copy_async(stage + 4 * i * slab_bytes + (x_place_ ^ i % 2 * 64), x_ + x_rows_[i] * g_.x.row_stride,
                   inside && 4 * i + lane / 8 < tokens_ ? 16 : 0);
      }
      x_ += step_ * slab_bytes;
#pragma unroll
      for (int i = 0; i < Pieces; ++i) {
        copy_async(stage + codes_at + i * piece_code_bytes + 16 * lane, codes_[i], 16);
        codes_[i] += step_ * piece_code_bytes;
      }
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

  PYTK_DEVICE static void multiply_stage(float (&sums)[Pieces][Tokens / 8][4], uint32_t stage) {
    const int lane = kittens::laneid();
    uint32_t x[Tokens / 8][8];
#pragma unroll
    for (int i = 0; i < Tokens / 4; ++i) {
      uint32_t* four = x[i / 2] + i % 2 * 4;
      asm volatile(
          "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
          : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3])
          : "r"(stage + (i / 2 * 8 + lane % 8) * slab_bytes + ((i % 2 * 4 + lane / 8) ^ lane % 8) * 16)
          : "memory");
    }
    const char* from = static_cast<const char*>(__cvta_shared_to_generic(stage));
#pragma unroll
    for (int piece = 0; piece < Pieces; ++piece) {
      const uint4 words = reinterpret_cast<const uint4*>(from + codes_at)[32 * piece + lane];
      const auto multiply = [&](auto& to, const RegisterStep& weights, int step) {
#pragma unroll
        for (int octet = 0; octet < Tokens / 8; ++octet)
          warp_multiply_add<Type>(to[octet], weights.at, x[octet] + 2 * step);
      };
      multiply_pieces<Weights, Type, 1>(sums[piece], &words, Weights::lane_scales(from + scales_at, piece),
                                        multiply);
    }
  }

  const SkinnyOperands& g_;
  char* memory_;
  int tokens_;
  uint32_t first_, step_;
  const uint8_t *x_, *codes_[Pieces], *scales_[scale_copies];
  uint32_t x_rows_[Tokens / 4];
  uint32_t x_place_;  // swizzled
};

}  // namespace pytk
