// The passes over rows around an expert's GEMMs: gathering, activating and quantising before one, and the
// weighted sum after the last.
#pragma once

#include "../abi/moe.h"
#include "../gemm/epilogue/choice.cuh"
#include "../rowwise/block.cuh"
#include "../rowwise/quantize.cuh"
#include "../sm90/tma.cuh"

namespace pytk {

// Elements from `end` on read as zero.
template <class T>
PYTK_DEVICE Packet<T> load_packet(const StridedMatrices& from, int row, int col, int end) {
  const auto* start = address_of<typename Packet<T>::bits>(from, {0, row, col});
  if (!from.aligned) return Packet<T>::gather(start, from.col_stride, end - col);
  return std::bit_cast<Packet<T>>(col < end ? __ldcg(reinterpret_cast<const uint4*>(start)) : uint4{});
}

template <class T>
PYTK_DEVICE Packet<T> activated_packet(const RowsGlobals& g, int row, int col) {
  const ActivationChoice activation = g.activation;
  if (activation.kind == ActivationKind::none) return load_packet<T>(g.from, row, col, g.cols);
  const bool interleaved = activation.interleaved;
  const int first = interleaved ? 2 * col : col, second = interleaved ? first + packet_cols : g.cols + col;
  const Packet<T> a = load_packet<T>(g.from, row, first, interleaved ? 2 * g.cols : g.cols),
                  b = activation.is_gated() ? load_packet<T>(g.from, row, second, 2 * g.cols) : a;
  float gates[packet_cols], ups[packet_cols];
#pragma unroll
  for (int i = 0; i < packet_cols; ++i) {
    const Packet<T>& both = 2 * i < packet_cols ? a : b;
    gates[i] = interleaved ? both.value(2 * i % packet_cols) : a.value(i);
    ups[i] = interleaved ? both.value(2 * i % packet_cols + 1) : b.value(i);
  }
  Packet<T> result;
  // Every activation takes zeros to zero, so the padding leaves a row's maximum alone.
  with_activation(activation.kind, [&](auto function) {
    result = rounded_packet<T>([&](int i) { return function(gates[i], ups[i]); });
  });
  return result;
}

template <class Body>
PYTK_DEVICE void with_activation_type(DType type, Body body) {
  if (type == DType::int8) {
    body(type_constant<DType::int8>{});
  } else {
    body(type_constant<DType::e4m3>{});
  }
}

// One warp calls it. A grouped GEMM starts on the first experts that have rows.
PYTK_DEVICE void prefetch_weights(const RowsGlobals& g, int share) {
  const EarlyWeights& early = g.early;
  const int lane = kittens::laneid();
  const int end = __ldca(g.ends + min(lane, g.experts - 1)), before = __shfl_up_sync(~0u, end, 1);
  const uint32_t busy = __ballot_sync(~0u, end > (lane ? before : 0));
  const int64_t first = int64_t{share} * early.block_bytes, at = first % early.expert_bytes;
  const uint32_t expert = __fns(busy, 0, first / early.expert_bytes + 1);
  if (expert < 32 && elect_one()) {
    tma::prefetch_bytes(early.data + expert * early.expert_stride + at,
                        min(int64_t{early.block_bytes}, early.expert_bytes - at));
  }
}

// A block takes a row, or a part of one. The tokens were there before the sort, which is the previous kernel,
// so a block that takes one waits only to learn where it goes, provided that it can read past L1.
template <class T>
__global__ __launch_bounds__(most_row_threads) void prepare_rows(const __grid_constant__ RowsGlobals g) {
  const int row = blockIdx.x - g.early.blocks, own = threadIdx.x * packet_cols,
            span = blockDim.x * packet_cols;
  if (row < 0 || !g.row_of_pair || !g.from.aligned) follow_previous_kernel();
  if (row < 0) return threadIdx.x < 32 && blockIdx.y == 0 ? prefetch_weights(g, blockIdx.x) : void();
  uint32_t largest = 0;
  // Only a row that is longer than the block is worked out twice.
  Packet<T> packet;
  if (g.quantizing == Quantizing::row) {
    for (int first = (g.cols - 1) / span * span; first >= 0; first -= span)
      largest = max(largest, (packet = activated_packet<T>(g, row, first + own)).largest());
    largest = block_max(largest);
  }
  const int rows_in_use = g.row_of_pair ? 0 : __ldca(g.ends + g.experts - 1);
  for (int first = blockIdx.y * span; first < g.cols; first += gridDim.y * span) {
    const int col = first + own;
    if (first > 0 || g.quantizing != Quantizing::row) packet = activated_packet<T>(g, row, col);
    if (g.quantizing == Quantizing::group) largest = team_max<scale_group / packet_cols>(packet.largest());
    const auto for_each_target = [&](auto store) {
      const bool exists = col < ceil_div(g.cols, row_padding) * row_padding;
      if (!g.row_of_pair) return exists && row < rows_in_use ? store(row) : void();
      follow_previous_kernel();
      for (int slots = 0; slots < g.top_k; slots += 32) {
        const int own_target =
            __ldca(g.row_of_pair + row * g.top_k + min(slots + kittens::laneid(), g.top_k - 1));
        for (int slot = 0; slot < min(32, g.top_k - slots); ++slot) {
          if (const int target = __shfl_sync(~0u, own_target, slot); exists && target >= 0) store(target);
        }
      }
    };
    if (g.quantizing == Quantizing::none) {
      for_each_target(
          [&](int to) { *reinterpret_cast<Packet<T>*>(address_of<T>(g.to, {0, to, col})) = packet; });
      continue;
    }
    Packet<uint8_t> codes;
    float scale;
    with_activation_type(g.to.type, [&](auto type) {
      const Quantizer<type.value> quantizer(largest);
      codes = quantizer.round(packet), scale = quantizer.scale();
    });
    const bool stores_scale = g.quantizing == Quantizing::group ? col % scale_group == 0 : col == 0;
    for_each_target([&](int to) {
      *reinterpret_cast<Packet<uint8_t>*>(address_of<uint8_t>(g.to, {0, to, col})) = codes;
      if (stores_scale) *address_of<float>(g.scales, {0, to, col / scale_group}) = scale;
    });
  }
}

// Each token's rows, weighted and added in the order of its slots.
template <class T>
__global__ __launch_bounds__(combine_threads) void combine_rows(const __grid_constant__ CombineGlobals g) {
  constexpr int at_once = 8;
  const int token = blockIdx.x, top_k = g.choices.top_k.value, lane = kittens::laneid();
  const int col = (blockIdx.y * combine_threads + threadIdx.x) * packet_cols;
  // The sort ended before the previous kernel began its own work, so its table need not wait for that.
  const auto row_of = [&](int slot) {
    return slot < top_k ? __ldcg(g.row_of_pair + token * top_k + slot) : -1;
  };
  int own_row = row_of(lane % at_once);
  follow_previous_kernel();
  float sums[packet_cols] = {};
  for (int first = 0; first < top_k; first += at_once) {
    if (first > 0) own_row = row_of(first + lane % at_once);
    const EarlyFactor own_weight(g.choices.weights, token, first + lane % at_once, top_k);
    Packet<T> packets[at_once];
#pragma unroll
    for (int i = 0; i < at_once; ++i) {
      const int row = __shfl_sync(~0u, own_row, i);
      const auto* from = reinterpret_cast<const uint4*>(address_of<T>(g.rows, {0, row, col}));
      packets[i] = std::bit_cast<Packet<T>>(row >= 0 && col < g.cols ? __ldcs(from) : uint4{});
    }
#pragma unroll
    for (int i = 0; i < at_once; ++i) {
      const float weight = __shfl_sync(~0u, own_row < 0 ? 0 : own_weight.value(), i);
#pragma unroll
      for (int j = 0; j < packet_cols; ++j) sums[j] = __fmaf_rn(packets[i].value(j), weight, sums[j]);
    }
  }
  if (col >= g.cols) return;
  const auto store = [&]<class Out>(Out*) {
    const Packet<Out> packet = rounded_packet<Out>([&](int j) { return sums[j]; });
    auto* to = address_of<typename Packet<Out>::bits>(g.out, {0, token, col});
    if (g.out.aligned) {
      *reinterpret_cast<Packet<Out>*>(to) = packet;
    } else {
      Packet<Out>::scatter(packet, to, g.out.col_stride, g.cols - col);
    }
  };
  if (g.out.type == DType::fp32) {
    store(static_cast<float*>(nullptr));
  } else {
    store(static_cast<T*>(nullptr));
  }
}

}  // namespace pytk
