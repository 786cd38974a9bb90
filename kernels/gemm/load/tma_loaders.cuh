// Loaders of plain operands, which go straight from TMA to wgmma.
#pragma once

#include "../../sm90/sync.cuh"
#include "../part.cuh"
#include "tile_source.cuh"

namespace pytk {

template <class Tile>
struct TmaLoader : LoaderBase<Tile> {
  using producer_state = TileSource;

  PYTK_DEVICE static void prefetch_maps(const auto& c) {
    tma::prefetch_map(c.maps.whole);
    if (c.params.edge_box_rows) tma::prefetch_map(c.maps.edge);
  }

  PYTK_DEVICE static int stage_bytes(const auto&, const TileSource& from) { return from.stage_bytes; }

 protected:
  PYTK_DEVICE static int first_k(const Task& task, int iter, int slab) {
    return (task.k_begin + iter) * Tile::tile_k + slab * Tile::slab_k;
  }
};

template <class Tile, KOrder Order = KOrder::natural>
struct TmaXLoader : TmaLoader<Tile> {
  using params = TmaXParams;
  static constexpr KOrder k_order = Order;
  static constexpr Side side = Side::x;
  static constexpr OperandTraits traits{
      .format = plain_format,
      .variants = variant_bits(Order == KOrder::natural ? PlainVariant::k_major : PlainVariant::by_words),
      .type = Tile::x_type,
      .multicasts = true};
  struct stage {
    slab_tile<Tile::x_type, Tile::tile_m> slabs[Tile::slabs];
  };

  PYTK_DEVICE static void locate(const auto& c, TileSource& from) {
    const GridPosition at = c.shape.cluster.position(cluster_rank());
    from = TileSource::of<Tile::tile_m>(c.params, c.maps, c.task.row, at.across, at.down);
  }

  template <bool Multicast>
  PYTK_DEVICE static void load(const auto& c, const TileSource& from, stage& to, int iter, uint32_t arrived) {
    const int skip = Multicast * from.skip, batch = c.task.batch * c.params.batch_step;
#pragma unroll
    for (int slab = 0; slab < Tile::slabs; ++slab) {
      tma::load<Multicast>(shared_address(&to) + (slab * Tile::tile_m + skip) * slab_bytes, *from.map,
                           {TmaLoader<Tile>::first_k(c.task, iter, slab), from.row + skip, batch},
                           c.params.policy, arrived, from.ranks);
    }
  }

  PYTK_DEVICE static auto operand(const auto&, Nothing&, const stage& from, int) {
    return SharedOperand<false>::of(&from);
  }
};

// It follows the tile's WOrder.
template <class Tile>
struct TmaWLoader : TmaLoader<Tile> {
  using params = TmaWParams;
  static constexpr Side side = Side::w;
  static constexpr OperandTraits traits{
      .format = plain_format,
      .variants = variant_bits(Tile::w_transposed ? PlainVariant::transposed : PlainVariant::k_major),
      .type = Tile::w_type,
      .multicasts = true};
  struct stage {
    slab_tile<Tile::w_type, Tile::tile_n> slabs[Tile::slabs];
  };
  static constexpr int box_n = Tile::w_transposed ? 64 : Tile::tile_n;
  static_assert(box_n <= max_wgmma_cols, "a TMA box has at most 256 rows");

  PYTK_DEVICE static void locate(const auto& c, TileSource& from) {
    const GridPosition at = c.shape.cluster.position(cluster_rank());
    from = TileSource::of<box_n>(c.params, c.maps, c.task.col, at.down, at.across * c.shape.cluster.m);
  }

  template <bool Multicast>
  PYTK_DEVICE static void load(const auto& c, const TileSource& from, stage& to, int iter, uint32_t arrived) {
    const int skip = Multicast * from.skip, batch = c.task.batch * c.params.batch_step;
    const int row = unsigned(from.row + skip) / (Tile::gated ? 2 * gate_run : 1);
#pragma unroll
    for (int slab = 0; slab < Tile::slabs; ++slab) {
      const int k = TmaLoader<Tile>::first_k(c.task, iter, slab);
#pragma unroll 1  // the producer has few registers
      for (int box = 0; box < Tile::tile_n; box += box_n) {
        const tma::Corner at =
            Tile::w_transposed ? tma::Corner{from.row + box, k + skip, batch} : tma::Corner{k, row, batch};
        tma::load<Multicast, Tile::gated>(
            shared_address(&to) + (slab * Tile::tile_n + box + skip) * slab_bytes, *from.map, at,
            c.params.policy, arrived, from.ranks);
      }
    }
  }

  PYTK_DEVICE static auto operand(const auto&, Nothing&, const stage& from, int) {
    return SharedOperand<Tile::w_transposed>::of(&from);
  }
};

}  // namespace pytk
