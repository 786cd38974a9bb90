// Passes that work on whole rows and may quantise what they make: RMSNorm before a GEMM, and the activation
// and residual after one whose epilogue lacks them.
//
// A block takes a span of a row at a time, and holds it in registers. So only a row of over 16,384 values is
// read more than once.
#pragma once

#include "../gemm/epilogue/choice.cuh"
#include "../sm90/tma.cuh"
#include "block.cuh"
#include "quantize.cuh"

namespace pytk {

PYTK_DEVICE int64_t span_cols() { return blockDim.x * packets_per_thread * packet_cols; }

// As in a region, four threads take each group of 128.
PYTK_DEVICE Place first_in_span(int64_t col) {
  return {0, int(blockIdx.x), col + threadIdx.x / 4 * scale_group + threadIdx.x % 4 * packet_cols};
}

// A pass has a kernel for each of these two kinds of row, and both give the same bits. Blocks along y share
// a row's spans, which they cannot where something needs the whole row.

// Rows of any strides and length.
struct AnySpans : RegionSpots {
  static constexpr bool reads_ahead = false;  // it has no registers to spare

  PYTK_DEVICE static bool are_several(const RowPassGlobals& g) { return g.cols > span_cols(); }

  PYTK_DEVICE static void for_each(const RowPassGlobals& g, auto visit) {
#pragma unroll 1
    for (int64_t col = blockIdx.y * span_cols(); col < g.cols; col += gridDim.y * span_cols()) visit(col);
  }
};

// Aligned rows, with one span for each block. A norm is limited by its instructions, and these need a quarter
// fewer.
struct OneAlignedSpan {
  static constexpr bool reads_ahead = true;
  Place first;

  PYTK_DEVICE static bool are_several(const RowPassGlobals&) { return false; }
  PYTK_DEVICE static void for_each(const RowPassGlobals&, auto visit) {
    visit(blockIdx.y * unsigned(span_cols()));
  }

  template <class T>
  PYTK_DEVICE void load(Packet<T> (&packets)[packets_per_thread], const QuantizeGlobals& g,
                        const StridedMatrices& from) const {
    const Packet<T>* start = start_in<T>(from);
#pragma unroll
    for (int i = 0; i < packets_per_thread; ++i) packets[i] = is_inside(g, i) ? start[4 * i] : Packet<T>{};
  }

  template <class T>
  PYTK_DEVICE void store(const Packet<T> (&packets)[packets_per_thread], const QuantizeGlobals& g,
                         const StridedMatrices& to) const {
    Packet<T>* start = start_in<T>(to);
#pragma unroll
    for (int i = 0; i < packets_per_thread; ++i) {
      if (!is_inside(g, i)) continue;
      // As a plain assignment, the compiler splits some of these into words.
      if constexpr (sizeof(T) == 2) {
        __stwb(reinterpret_cast<uint4*>(start + 4 * i), reinterpret_cast<const uint4&>(packets[i]));
      } else {
        start[4 * i] = packets[i];
      }
    }
  }

 private:
  PYTK_DEVICE bool is_inside(const QuantizeGlobals& g, int i) const {
    return 4 * i * packet_cols < g.cols - int(first.col);
  }

  template <class T>
  PYTK_DEVICE Packet<T>* start_in(const StridedMatrices& matrix) const {
    return reinterpret_cast<Packet<T>*>(static_cast<T*>(matrix.data) + first.row * matrix.row_stride +
                                        first.col);
  }
};

// `make(first)` gives a thread's packets of one span, with zeros past the row's end.
template <class Spans, class Make>
PYTK_DEVICE void write_row(const RowPassGlobals& g, Make make) {
  const bool by_row = g.quantizing == Quantizing::row;
  uint32_t largest = 0;
  // A long row is made once to find its scale, and again to be stored.
#pragma unroll 1
  for (int stores = !(by_row && Spans::are_several(g)); stores < 2; ++stores) {
    Spans::for_each(g, [&](int64_t col) {
      const auto packets = make(first_in_span(col));
      if (g.quantizing == Quantizing::none) return packets.spots.store(packets.at, g, g.result);
      largest = by_row ? max(largest, packets.largest()) : team_max<4>(packets.largest());
      if (!stores) return;
      if (by_row && col == 0) largest = block_max(largest);
      quantize_with(g, largest, packets.spots.first, by_row ? threadIdx.x + col == 0 : threadIdx.x % 4 == 0,
                    [&](auto& quantizer) { packets.store(g, quantizer); });
    });
  }
}

// Sets `to` to function(one of a, one of b), rounded.
template <class T, class Spans, class A, class B, class Function>
PYTK_DEVICE void combine(Packets<T, Spans>& to, const A& a, const B& b, Function function) {
#pragma unroll
  for (int i = 0; i < packets_per_thread; ++i)
    to.at[i] = rounded_packet<T>([&](int j) { return function(a.at[i].value(j), b.at[i].value(j)); });
}

// to = to + other, or to * other. Two 16-bit values at a time round just as one does in fp32.
template <bool Adds, class T, class Other, class Spans>
PYTK_DEVICE void update(Packets<T, Spans>& to, const Packets<Other, Spans>& other) {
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

// An SM has registers for too few rows to keep device memory busy. Any distance from 130 to 800 rows measured
// alike.
template <class T>
PYTK_DEVICE void prefetch_later_row(const RowPassGlobals& g) {
  const unsigned row = blockIdx.x + 256;
  if (threadIdx.x < 32 && row < g.rows && elect_one())
    tma::prefetch_bytes(address_of<T>(g.wide, {0, int(row), 0}), g.cols * sizeof(T));
}

// It rounds to T where transformers' norms do: after the sum, after normalising, and after the weight.
template <class Weight, class T, class Spans>
__global__ __launch_bounds__(most_row_threads,
                             4 / sizeof(Weight)) void rms_norm(const __grid_constant__ NormGlobals g) {
  // The weight comes from device memory, and can be on its way while the previous kernel ends.
  if (const int64_t col = threadIdx.x * packets_per_thread * packet_cols; blockIdx.x == 0 && col < g.cols)
    prefetch_line(address_of<Weight>(g.weight, {0, 0, col}));
  follow_previous_kernel();
  Packets<T, Spans> held(first_in_span(0));
  Packets<Weight, Spans> weight(first_in_span(0));
  const auto load = [&](Place first) {
    held = {g, g.wide, first};
    if constexpr (Spans::reads_ahead) weight = {g, g.weight, first}, prefetch_later_row<T>(g);
    if (g.residual.data) update<true>(held, Packets<T, Spans>(g, g.residual, first));
  };
  float squares = 0;
  Spans::for_each(g, [&](int64_t col) {
    load(first_in_span(col));
    if (g.residual.data) held.spots.store(held.at, g, g.sum);
#pragma unroll
    for (int i = 0; i < packets_per_thread * packet_cols; ++i) {
      const float value = held.at[i / packet_cols].value(i % packet_cols);
      squares = __fmaf_rn(value, value, squares);
    }
  });
  const float factor = rsqrtf(__fmaf_rn(block_sum(squares), g.one_over_cols, g.eps));
  write_row<Spans>(g, [&](Place first) {
    if (Spans::are_several(g)) load(first);
    combine(held, held, held, [&](float value, float) { return value * factor; });
    if constexpr (!Spans::reads_ahead) weight = {g, g.weight, first};
    update<false>(held, weight);
    return held;
  });
}

// activation(product) + residual, in fp32 and rounded to T once.
template <class Product, class T, class Spans>
__global__ __launch_bounds__(most_row_threads) void finish_rows(const __grid_constant__ FinishGlobals g) {
  follow_previous_kernel();
  write_row<Spans>(g, [&](Place first) {
    const Packets<Product, Spans> gates(g, g.wide, first);
    Packets<float, Spans> values(first);
    if (has_gate(g.activation)) {
      const Packets<Product, Spans> ups(g, g.up, first);
      with_gate(g.activation, [&](auto function) { combine(values, gates, ups, function); });
    } else {
      with_ungated(g.activation, [&](auto function) { combine(values, gates, gates, function); });
    }
    Packets<T, Spans> result(first);
    if (g.residual.data) {
      combine(result, values, Packets<T, Spans>(g, g.residual, first),
              [](float a, float b) { return a + b; });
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
