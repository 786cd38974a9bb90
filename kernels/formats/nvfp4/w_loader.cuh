// The loader of an NVFP4 w. Stages hold its codes, and each consumer warp decodes its own 16 rows into
// wgmma's operand a. Lane l has rows l / 4 and l / 4 + 8.
//
// wgmma deals K out to a quad of lanes two values at a time, while a word of a plain row holds eight
// neighbours. So either the lanes gather their pairs, or x is laid out to suit the words.
#pragma once

#include "../../gemm/part.cuh"
#include "tile.cuh"

namespace pytk::nvfp4 {

// One of a slab's four steps. `slab` holds both rows for the first 32 of K, then for the second. A quad needs
// the same eight scales, so lane t widens both rows' of block t and they are passed round.
template <DType Type>
PYTK_DEVICE RegisterStep gathered_step(const uint4& slab, uint32_t two_scales, int step) {
  const uint32_t words[] = {slab.x, slab.y, slab.z, slab.w};
  const uint32_t scales = __shfl_sync(~0u, widen_scales<Type>(two_scales), step, 4);
  RegisterStep weights;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    weights.at[i] = Decoded<Type>(words[(step & 2) + i % 2]).scaled(step % 2 * 2 + i / 2, scales, i % 2);
  return weights;
}

// For KOrder::natural. Prepacking does the gathering ahead of time.
template <DType Type, int Rows, int Slabs>
class GatheredOperand {
 public:
  using tile_type = CodedTile<Rows, Slabs>;

  // It holds for a whole task.
  PYTK_DEVICE static uint32_t scale_offset(Origin at, int warp) {
    const int lane = kittens::laneid();
    return tile_type::scale_offset(at, 16 * warp + lane / 4, lane % 4);
  }

  PYTK_DEVICE GatheredOperand(const tile_type& tile, Origin at, int warp, uint32_t scale_offset) {
    const int lane = kittens::laneid();
    if (at.layout == Layout::prepacked) {
#pragma unroll
      for (int slab = 0; slab < Slabs; ++slab) {
        words_[slab] =
            reinterpret_cast<const uint4*>(tile.codes)[(slab * Rows / piece_rows + warp) * 32 + lane];
        scales_[slab] = reinterpret_cast<const uint16_t*>(tile.scales)[(warp * Slabs + slab) * 32 + lane];
      }
    } else {
#pragma unroll
      for (int slab = 0; slab < Slabs; ++slab) {
        const auto word = [&](int i) {
          return gather_pairs(tile.segment(16 * warp + lane / 4 + i % 2 * 8, 2 * slab + i / 2), lane % 4);
        };
        const uint8_t* scales = tile.slab_scales(at, slab) + scale_offset;
        const uint32_t both = __byte_perm(scales[0], scales[128], 0x40);
        words_[slab] = {word(0), word(1), word(2), word(3)};
        scales_[slab] = tile.blocks_left(at, 4 * slab + lane % 4) > 0 ? both : 0;
      }
    }
  }

  PYTK_DEVICE RegisterStep step(int index) const {
    return gathered_step<Type>(words_[index / 4], scales_[index / 4], index % 4);
  }

 private:
  uint4 words_[Slabs];
  uint32_t scales_[Slabs];
};

// For plain rows and KOrder::by_words, which permutes each 128 of K: lane t of a quad takes segment t, and
// step s takes half of its word s / 2. A lane then needs only its own scales.
template <DType Type, int Rows, int Slabs>
class SegmentOperand {
 public:
  static_assert(Slabs % 2 == 0, "KOrder::by_words permutes two slabs at a time");
  using tile_type = CodedTile<Rows, Slabs>;

  PYTK_DEVICE static uint32_t scale_offset(Origin at, int warp) {
    const int lane = kittens::laneid();
    return tile_type::scale_offset(at, 16 * warp + lane / 4, lane % 4 * 2);
  }

  PYTK_DEVICE SegmentOperand(const tile_type& tile, Origin at, int warp, uint32_t scale_offset) {
    const int lane = kittens::laneid();
#pragma unroll
    for (int run = 0; run < Slabs / 2; ++run) {
      const uint8_t* scales = tile.slab_scales(at, 2 * run) + scale_offset;
      const uint32_t mask = tile.scale_mask(at, 8 * run + lane % 4 * 2);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        words_[run][row] = tile.segment(16 * warp + lane / 4 + 8 * row, 4 * run + lane % 4);
        scales_[run][row] = *reinterpret_cast<const uint16_t*>(scales + 128 * row) & mask;
      }
    }
  }

  PYTK_DEVICE RegisterStep step(int index) const {
    RegisterStep weights;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4& segment = words_[index / 8][i % 2];
      const uint32_t words[] = {segment.x, segment.y, segment.z, segment.w};
      weights.at[i] =
          Decoded<Type>(words[index % 8 / 2])
              .scaled(index % 2 * 2 + i / 2, widen_scales<Type>(scales_[index / 8][i % 2]), index % 8 / 4);
    }
    return weights;
  }

 private:
  uint4 words_[Slabs / 2][2];
  uint32_t scales_[Slabs / 2][2];
};

template <class Tile, KOrder Order = KOrder::natural>
struct WLoader : LoaderBase<Tile> {
  static_assert(!Tile::w_transposed && !Tile::gated,
                "this loads only WOrder::k_major; PieceLoader takes a gated w that is prepacked");
  using params = WParams;
  using stage = CodedTile<Tile::tile_n, Tile::slabs>;
  static constexpr Side side = Side::w;
  static constexpr KOrder k_order = Order;
  static constexpr bool in_registers = true;
  static constexpr OperandTraits traits{
      .format = format_name,
      .variants = variant_bits(Layout::linear) |
                  (atom_rows % Tile::tile_n ? 0 : variant_bits(Layout::blocked)) |
                  (Order == KOrder::natural ? variant_bits(Layout::prepacked) : 0),
      .type = Tile::w_type,
      .decoded = true};
  using decoder =
      std::conditional_t<Order == KOrder::by_words, SegmentOperand<Tile::w_type, Tile::tile_n, Tile::slabs>,
                         GatheredOperand<Tile::w_type, Tile::tile_n, Tile::slabs>>;

  struct consumer_state {
    uint32_t scale_offset;
  };

  PYTK_DEVICE static void prefetch_maps(const auto& c) {
    tma::prefetch_map(c.maps.codes);
    tma::prefetch_map(c.maps.scales);
  }

  PYTK_DEVICE static int stage_bytes(const auto& c, Nothing) { return c.params.bytes; }

  template <bool>
  PYTK_DEVICE static void load(const auto& c, Nothing, stage& to, int iter, uint32_t arrived) {
    to.load(c.params, c.maps, origin(c, iter), c.task.batch, arrived);
  }

  PYTK_DEVICE static void begin(const auto& c, consumer_state& state) {
    state.scale_offset = decoder::scale_offset({c.params.layout, c.task.col}, c.warp);
    keep_in_register(state.scale_offset);
  }

  PYTK_DEVICE static decoder operand(const auto& c, consumer_state& state, const stage& from, int iter) {
    return decoder(from, origin(c, iter), c.warp, state.scale_offset);
  }

 private:
  PYTK_DEVICE static Origin origin(const auto& c, int iter) {
    const Layout layout = c.params.layout;
    __builtin_assume(Order == KOrder::natural || layout != Layout::prepacked);
    return {layout, c.task.col, (c.task.k_begin + iter) * Tile::slabs, c.params.k_blocks};
  }
};

// Prepacked weights, as PieceWeights.
struct Pieces {
  static constexpr Name format = format_name;
  static constexpr uint32_t variants = variant_bits(Layout::prepacked);
  static constexpr int record_codes = slab_codes, record_bytes = piece_scale_bytes, factor_codes = 0;
  static constexpr bool for_fp8 = false;
  using Scales = uint32_t;  // a byte for each row

  PYTK_DEVICE static uint32_t lane_scales(const char* scales, int piece) {
    return reinterpret_cast<const uint16_t*>(scales)[32 * piece + kittens::laneid()];
  }

  PYTK_DEVICE static uint32_t paired(uint32_t gate, uint32_t up, bool lower) {
    return __byte_perm(gate, up, lower ? 0x2251 : 0x2240);
  }

  template <DType Type>
  PYTK_DEVICE static RegisterStep step(const uint4& codes, uint32_t scales, int index) {
    return gathered_step<Type>(codes, scales, index);
  }
};

}  // namespace pytk::nvfp4
