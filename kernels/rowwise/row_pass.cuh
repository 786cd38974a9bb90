// Passes that work on whole rows and may quantise what they make: RMSNorm before a GEMM, and the activation
// and residual after one whose epilogue lacks them.
//
// A block takes a span of a row at a time, and holds it in registers. So only a row of over 16,384 values is
// read more than once.
#pragma once

#include "../gemm/epilogue/choice.cuh"
#include "block.cuh"
#include "quantize.cuh"

namespace pytk {

template <class T>
using SpanPackets = Packets<T, RegionSpots>;

PYTK_DEVICE int64_t span_cols() { return blockDim.x * packets_per_thread * packet_cols; }

// As in a region, four threads take each group of 128.
PYTK_DEVICE Place first_in_span(int64_t col) {
  return {0, int(blockIdx.x), col + threadIdx.x / 4 * scale_group + threadIdx.x % 4 * packet_cols};
}

// `make(first)` gives a thread's packets of one span, with zeros past the row's end. Blocks along y share
// the spans, which they cannot where the row has one scale.
template <class T, class Make>
PYTK_DEVICE void write_row(const RowPassGlobals& g, Make make) {
  const bool by_row = g.quantizing == Quantizing::row, is_long = g.cols > span_cols();
  uint32_t largest = 0;
  // A long row is made once to find its scale, and again to be stored.
#pragma unroll 1
  for (int stores = !(by_row && is_long); stores < 2; ++stores) {
#pragma unroll 1
    for (int64_t col = blockIdx.y * span_cols(); col < g.cols; col += gridDim.y * span_cols()) {
      const SpanPackets<T> packets = make(first_in_span(col));
      if (g.quantizing == Quantizing::none) {
        packets.spots.store(packets.at, g, g.result);
        continue;
      }
      largest = by_row ? max(largest, packets.largest()) : team_max<4>(packets.largest());
      if (!stores) continue;
      if (by_row && col == 0) largest = block_max(largest);
      quantize_with(g, largest, packets.spots.first, by_row ? threadIdx.x + col == 0 : threadIdx.x % 4 == 0,
                    [&](auto& quantizer) { packets.store(g, quantizer); });
    }
  }
}

// Sets `to` to function(one of a, one of b), rounded.
template <class T, class A, class B, class Function>
PYTK_DEVICE void combine(SpanPackets<T>& to, const A& a, const B& b, Function function) {
#pragma unroll
  for (int i = 0; i < packets_per_thread; ++i)
    to.at[i] = rounded_packet<T>([&](int j) { return function(a.at[i].value(j), b.at[i].value(j)); });
}

// to = to + other, or to * other. Two 16-bit values at a time round just as one does in fp32.
template <bool Adds, class T, class Other>
PYTK_DEVICE void update(SpanPackets<T>& to, const SpanPackets<Other>& other) {
  if constexpr (sizeof(Other) == 4) {
    combine(to, to, other, [](float a, float b) { return Adds ? a + b : a * b; });
  } else {
    constexpr DType type = std::is_same_v<T, half> ? DType::fp16 : DType::bf16;
#pragma unroll
    for (int i = 0; i < packets_per_thread * packet_cols / 2; ++i) {
      uint32_t& word = to.at[i / 4].words[i % 4];
      const auto a = as_pair<type>(word), b = as_pair<type>(other.at[i / 4].words[i % 4]);
      word = as_word(Adds ? __hadd2_rn(a, b) : __hmul2_rn(a, b));
    }
  }
}

// It rounds to T where transformers' norms do: after the sum, after normalising, and after the weight.
template <class Weight, class T>
__global__ __launch_bounds__(most_row_threads,
                             4 / sizeof(Weight)) void rms_norm(const __grid_constant__ NormGlobals g) {
  // The weight comes from device memory, and nothing else would ask for it until the row has been summed.
  if (const int64_t col = threadIdx.x * packets_per_thread * packet_cols; blockIdx.x == 0 && col < g.cols)
    prefetch_line(address_of<Weight>(g.weight, {0, 0, col}));
  follow_previous_kernel();
  SpanPackets<T> held(first_in_span(0));
  const auto load = [&](Place first) {
    held = {g, g.wide, first};
    if (g.residual.data) update<true>(held, SpanPackets<T>(g, g.residual, first));
  };
  float squares = 0;
#pragma unroll 1
  for (int64_t col = 0; col < g.cols; col += span_cols()) {
    load(first_in_span(col));
    if (g.residual.data) held.spots.store(held.at, g, g.sum);
#pragma unroll
    for (int i = 0; i < packets_per_thread * packet_cols; ++i) {
      const float value = held.at[i / packet_cols].value(i % packet_cols);
      squares = __fmaf_rn(value, value, squares);
    }
  }
  const float factor = rsqrtf(block_sum(squares) / g.cols + g.eps);
  write_row<T>(g, [&](Place first) {
    if (g.cols > span_cols()) load(first);
    combine(held, held, held, [&](float value, float) { return value * factor; });
    update<false>(held, SpanPackets<Weight>(g, g.weight, first));
    return held;
  });
}

// activation(product) + residual, in fp32 and rounded to T once.
template <class Product, class T>
__global__ __launch_bounds__(most_row_threads) void finish_rows(const __grid_constant__ FinishGlobals g) {
  follow_previous_kernel();
  write_row<T>(g, [&](Place first) {
    const SpanPackets<Product> gates(g, g.wide, first);
    SpanPackets<float> values(first);
    if (has_gate(g.activation)) {
      const SpanPackets<Product> ups(g, g.up, first);
      with_gate(g.activation, [&](auto function) { combine(values, gates, ups, function); });
    } else {
      with_ungated(g.activation, [&](auto function) { combine(values, gates, gates, function); });
    }
    SpanPackets<T> result(first);
    if (g.residual.data) {
      combine(result, values, SpanPackets<T>(g, g.residual, first), [](float a, float b) { return a + b; });
    } else {
      combine(result, values, values, [](float value, float) { return value; });
    }
    return result;
  });
}

static __global__ __launch_bounds__(spread_threads) void spread_factors(
    const __grid_constant__ SpreadGlobals g) {
  const int row = blockIdx.x * spread_threads + threadIdx.x;
  const float* factor = nullptr;
#pragma unroll
  for (int i = most_joined - 1; i >= 0; --i) factor = row < g.ends[i] ? g.factors[i] : factor;
  if (factor && kittens::laneid() == 0) prefetch_line(factor);
  follow_previous_kernel();
  if (factor) g.by_row[row] = __ldcg(factor);
}

}  // namespace pytk
