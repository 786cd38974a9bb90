// The paths that sort the pairs by expert, and run two grouped GEMMs on a row for each.
#include <algorithm>

#include "binding/errors.h"
#include "binding/families/wgmma_params.h"
#include "binding/moe/sorting.h"
#include "binding/runtime/builtin.h"

namespace pytk {
namespace {

class SortedLayer {
 public:
  SortedLayer(const MoeCall& moe, MoePath path, Launcher& launcher)
      : moe(moe), path(path), launcher(launcher) {}

  void run() {
    const Rows hidden = rows_for(moe.second);
    const int64_t first_half = launcher.mark();
    const Rows x = first_rows();
    if (path == MoePath::general) {
      StridedMatrices product = as_matrix(multiply(moe.first, x));
      product.aligned = moe.second.k % packet_cols == 0;
      prepare(moe.second, {.from = product, .activation = moe.activation}, sorted_rows, hidden);
    } else {
      auto [layout, work] = fused_layout(x);
      layout.out = output_of(hidden.values);
      layout.fused = {sorting.tables.token_of_row, moe.activation.kind,
                      reinterpret_cast<float*>(hidden.scales.data),
                      hidden.scales ? hidden.scales.strides[1] : 0};
      launcher.gemm(layout, work);
    }
    launcher.reuse(first_half);
    sorting.combine(multiply(moe.second, hidden));
  }

  // It sorts, and gives the first GEMM's x.
  Rows first_rows() {
    if (path != MoePath::gathered) {
      sorting.sort();
      const Rows x = rows_for(moe.first);
      prepare(moe.first,
              {.from = as_matrix(moe.x),
               .row_of_pair = sorting.tables.row_of_pair,
               .top_k = moe.top_k(),
               .early = early_weights()},
              moe.tokens(), x);
      return x;
    }
    Rows x{moe.x};
    if (moe.first.quantizing == Quantizing::group) {
      x = {launcher.matrix(moe.tokens(), moe.first.k, moe.first.x_type(moe.x.type)),
           launcher.matrix(moe.tokens(), ceil_div(moe.first.k, scale_group), DType::fp32)};
      launcher.quantize(moe.x, x, Quantizing::group);
    }
    sorting.sort(bool(x.scales));
    return x;
  }

  // A GEMM that gathers reads a row for each token, and is planned as if it had one for each pair.
  ProductLayout fused_layout(Rows x) const {
    x.values.sizes.at[0] = x.scales.sizes.at[0] = sorted_rows;
    ProductLayout fused(moe, moe.first, x.values, x.scales, ends);
    fused.work.features |= Feature::gate | (path == MoePath::gathered ? Feature::gathered_x : 0);
    if (moe.second.quantizing == Quantizing::group)
      fused.work.features |= Feature::quantized_out, fused.work.out_type = moe.second.x_type(moe.x.type);
    return fused;
  }

 private:
  Rows rows_for(const Product& product) {
    return launcher.rows(sorted_rows, product.padded_k(), product.x_type(moe.x.type), product.quantizing);
  }

  // `globals` says where the rows come from.
  void prepare(const Product& product, RowsGlobals globals, int rows, const Rows& to) {
    globals.ends = sorting.tables.ends, globals.experts = moe.experts();
    globals.cols = product.k, globals.quantizing = product.quantizing;
    globals.to = as_matrix(to.values), globals.scales = as_matrix(to.scales);
    // Only a scale for the whole row needs one block to see all of it.
    const bool is_whole = product.quantizing == Quantizing::row;
    const int warps = ceil_div(product.k, 32 * packet_cols),
              parts = ceil_div(32 * warps, most_row_threads / (is_whole ? 1 : 2));
    launcher.kernel(text("prepare_rows_", torch_name(moe.x.type)),
                    {globals.early.blocks + rows, 1, true, 32 * ceil_div(warps, parts), 0,
                     is_whole ? 1 : std::min(parts, 1024)},
                    &globals);
  }

  // It gains up to 3 us. More bytes, or the same before the second GEMM, measured no faster.
  EarlyWeights early_weights() const {
    constexpr int block_bytes = 48 * 1024;
    const Tensor& w = moe.first.call.w.data;
    const int size = size_of(w.type);
    if (w.fold(1, 3) != 1) return {};
    return {w.data, w.strides[0] * size, w.sizes.product(1, 3) * size, launcher.machine.sms, block_bytes};
  }

  Tensor multiply(const Product& product, const Rows& x) {
    const Tensor result = launcher.matrix(sorted_rows, product.n, moe.x.type);
    auto [layout, work] = ProductLayout(moe, product, x.values, x.scales, ends);
    layout.out = output_of(result);
    launcher.gemm(layout, work);
    return result;
  }

  const MoeCall& moe;
  const MoePath path;
  Launcher& launcher;
  // A GEMM's warp stores 16 rows, and takes 1.6 us longer where a group ends among them. Padding rows hold
  // anything, and their results are never read.
  const Sorting sorting{moe, launcher, moe.expected_pairs() >= 48 * moe.expected_experts() ? 16 : 1,
                        path == MoePath::gathered};
  const int sorted_rows = sorting.rows;
  const Tensor ends = view_of(sorting.tables.ends, DType::int32, {moe.experts()}, {1});
};

GatheredXParams gathered_x_params(const Launch& launch) {
  const Matrices& x = launch.layout.x.data;
  return {static_cast<const char*>(x.data), launch.layout.fused.source_rows,
          uint32_t(x.row_stride * size_of(x.type)), int(x.cols * size_of(x.type))};
}

GatheredScalesParams gathered_scales_params(const Launch& launch) {
  const GemmLayout& layout = launch.layout;
  return {{layout.x.k_scales, layout.w.k_scales, ceil_div(launch.work.k, scale_group)},
          layout.fused.source_rows};
}

const bool added = add_params<gathered_x_params, gathered_scales_params>();

}  // namespace

bool sorted_serves(const MoeCall& moe, MoePath path) {
  if (path == MoePath::general) return true;
  const Quantizing quantizing = moe.first.quantizing;
  if (!moe.activation.is_gated() || moe.activation.interleaved || quantizing != moe.second.quantizing ||
      quantizing == Quantizing::row || moe.first.call.w.prepacked || moe.x.strides[0] > INT32_MAX)
    return false;
  Launcher dry(Machine::modelled(Machine::h100_sms, Machine::h100_bytes_per_us));
  SortedLayer layer(moe, path, dry);
  const auto [layout, work] = layer.fused_layout(layer.first_rows());
  return layout.copies.empty() && std::ranges::any_of(builtin_kernels(), [&](const Kernel& kernel) {
           return kernel.info.gemm && work.is_served_by(*kernel.info.gemm);
         });
}

void run_sorted(const MoeCall& moe, MoePath path, Launcher& launcher) {
  SortedLayer(moe, path, launcher).run();
}

}  // namespace pytk
