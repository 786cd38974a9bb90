// Quantisers. The threads that share a scale hold its values in registers between finding their maximum and
// rounding them, so the input is read once. Only a whole tensor, or a row of over 64 KB, is read twice.
#pragma once

#include "../sm90/factors.cuh"
#include "../sm90/sync.cuh"
#include "packet.cuh"

namespace pytk {

// The maximum over `Threads` neighbouring threads: part of a warp, a warp, or the whole block once.
template <int Threads>
PYTK_DEVICE uint32_t team_max(uint32_t value) {
  if constexpr (Threads < 32) {
#pragma unroll
    for (int step = Threads / 2; step > 0; step /= 2) value = max(value, __shfl_xor_sync(~0u, value, step));
    return value;
  }
  value = __reduce_max_sync(~0u, value);
  if constexpr (Threads > 32) {
    __shared__ uint32_t of_warp[Threads / 32];
    if (kittens::laneid() == 0) of_warp[kittens::warpid()] = value;
    __syncthreads();
    value = __reduce_max_sync(~0u, of_warp[kittens::laneid() % (Threads / 32)]);
  }
  return value;
}

template <class T, class Where>
struct Packets {
  Where spots;
  Packet<T> at[packets_per_thread];

  PYTK_DEVICE explicit Packets(Place first) : spots{first} {}
  PYTK_DEVICE Packets(const QuantizeGlobals& g, const StridedMatrices& from, Place first) : spots{first} {
    spots.load(at, g, from);
  }

  PYTK_DEVICE uint32_t largest() const {
    if constexpr (sizeof(T) == 2) {
      uint32_t pair = at[0].words[0];
#pragma unroll
      for (int i = 1; i < packets_per_thread * packet_cols / 2; ++i)
        pair = larger_magnitudes(pair, at[i / 4].words[i % 4]);
      return Packet<T>{{pair}}.largest();
    }
    uint32_t most = 0;
#pragma unroll
    for (const Packet<T>& packet : at) most = max(most, packet.largest());
    return most;
  }

  PYTK_DEVICE void store(const QuantizeGlobals& g, const auto& quantizer) const {
    Packet<uint8_t> rounded[packets_per_thread];
#pragma unroll
    for (int i = 0; i < packets_per_thread; ++i) rounded[i] = quantizer.round(at[i]);
    spots.store(rounded, g, g.narrow);
  }

 private:
  // Of two 16-bit pairs, in one instruction. A NaN wins, and the signs mean nothing.
  PYTK_DEVICE static uint32_t larger_magnitudes(uint32_t a, uint32_t b) {
    if constexpr (std::is_same_v<T, half>) {
      asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    } else {
      asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    }
    return a;
  }
};

template <class Body>
PYTK_DEVICE void with_narrow_type(const QuantizeGlobals& g, Body body) {
  if (g.narrow.type == DType::e4m3) {
    body(type_constant<DType::e4m3>{});
  } else if (g.narrow.type == DType::e5m2) {
    body(type_constant<DType::e5m2>{});
  } else {
    body(type_constant<DType::int8>{});
  }
}

PYTK_DEVICE Place scale_place(const QuantizeGlobals& g, Place at) {
  return {at.batch, at.row >> g.scale_row_shift, at.col / scale_group};
}

PYTK_DEVICE void store_scale(const QuantizeGlobals& g, Place at, float scale) {
  if (at.row < g.rows && at.col < g.cols) *address_of<float>(g.scale, scale_place(g, at)) = scale;
}

PYTK_DEVICE float load_scale(const QuantizeGlobals& g, Place value_at) {
  const Place at = scale_place(g, value_at);
  const uint32_t bits =
      g.scale.type == DType::fp32 ? *address_of<uint32_t>(g.scale, at) : *address_of<uint16_t>(g.scale, at);
  return factor_value(bits, g.scale.type);
}

// Where a thread's first packet lies, when `Across` threads share each row of a region of `Rows` x `Cols`.
template <int Rows, int Cols, int Across>
PYTK_DEVICE Place place_in_region(const QuantizeGlobals& g, int region) {
  const int batch = g.regions_per_batch.split(region), down = g.regions_across.split(region);
  return {batch, int(down * Rows + threadIdx.x / Across),
          int64_t{region} * Cols + threadIdx.x % Across * packet_cols};
}

// 256 threads take a region. Four threads take each group of 128, and a warp takes two rows.
using RegionSpots = Spots<0, 4 * packet_cols>;

PYTK_DEVICE Place first_in_region(const QuantizeGlobals& g, int region) {
  Place first = place_in_region<region_rows, region_cols, 16>(g, region);
  first.col += threadIdx.x % 16 / 4 * (scale_group - 4 * packet_cols);
  return first;
}

template <class T>
PYTK_DEVICE auto load_region(const QuantizeGlobals& g, const StridedMatrices& from, int region) {
  return Packets<T, RegionSpots>(g, from, first_in_region(g, region));
}

PYTK_DEVICE unsigned region_count(const QuantizeGlobals& g) { return g.batches * g.regions_per_batch.value; }

// Rounds the thread's packets, and the rest of its work, by the scale for `largest`.
template <class Store>
PYTK_DEVICE void quantize_with(const QuantizeGlobals& g, uint32_t largest, Place place, bool writes_scale,
                               Store store) {
  with_narrow_type(g, [&](auto type) {
    const Quantizer<type.value> quantizer(largest);
    store(quantizer);
    if (writes_scale) store_scale(g, place, quantizer.scale());
  });
}

template <class T>
__global__ __launch_bounds__(256) void quantize_groups(const __grid_constant__ QuantizeGlobals g) {
  follow_previous_kernel();
  const auto packets = load_region<T>(g, g.wide, blockIdx.x);
  quantize_with(g, team_max<4>(packets.largest()), packets.spots.first, threadIdx.x % 4 == 0,
                [&](auto& quantizer) { packets.store(g, quantizer); });
}

template <class T>
__global__ __launch_bounds__(512) void quantize_blocks(const __grid_constant__ QuantizeGlobals g) {
  follow_previous_kernel();
  const Packets<T, Spots<32, 0>> packets(g, g.wide,
                                         place_in_region<scale_group, scale_group, 16>(g, blockIdx.x));
  quantize_with(g, team_max<512>(packets.largest()), packets.spots.first, threadIdx.x == 0,
                [&](auto& quantizer) { packets.store(g, quantizer); });
}

// `Team` threads take a row, and a block of `Threads` takes as many rows as it has teams.
template <class T, int Team, int Threads>
__global__ __launch_bounds__(Threads,
                             largest_team_bytes / sizeof(T) /
                                 Threads) void quantize_rows(const __grid_constant__ QuantizeGlobals g) {
  follow_previous_kernel();
  constexpr int span = Team * packet_cols * packets_per_thread;
  using RowPackets = Packets<T, Spots<0, Team * packet_cols>>;
  const Place first = place_in_region<Threads / Team, 0, Team>(g, blockIdx.x);
  // The host gives longer rows to the largest team.
  const auto for_the_rest = [&](auto visit) {
    if constexpr (Team * sizeof(T) == largest_team_bytes) {
      for (int64_t col = span; col < g.cols; col += span)
        visit(RowPackets(g, g.wide, {first.batch, first.row, first.col + col}));
    }
  };
  uint32_t largest = 0;
  for_the_rest([&](const RowPackets& rest) { largest = max(largest, rest.largest()); });
  const RowPackets packets(g, g.wide, first);
  quantize_with(g, team_max<Team>(max(largest, packets.largest())), first, threadIdx.x % Team == 0,
                [&](auto& quantizer) {
                  packets.store(g, quantizer);
                  for_the_rest([&](const RowPackets& rest) { rest.store(g, quantizer); });
                });
}

template <class T>
__global__ __launch_bounds__(256) void find_maxima(const __grid_constant__ QuantizeGlobals g) {
  follow_previous_kernel();
  uint32_t largest = 0;
  for (unsigned region = blockIdx.x; region < region_count(g); region += gridDim.x) {
    largest = max(largest, load_region<T>(g, g.wide, region).largest());
  }
  largest = team_max<256>(largest);
  if (threadIdx.x == 0) g.block_maxima[blockIdx.x] = largest;
}

PYTK_DEVICE uint32_t largest_of_tensor(const QuantizeGlobals& g) {
  uint32_t largest = 0;
  for (unsigned block = threadIdx.x; block < gridDim.x; block += 256)
    largest = max(largest, g.block_maxima[block]);
  return team_max<256>(largest);
}

// It follows find_maxima on the same grid, and runs backwards to meet what that left in L2.
template <class T>
__global__ __launch_bounds__(256) void quantize_tensor(const __grid_constant__ QuantizeGlobals g) {
  follow_previous_kernel();
  quantize_with(g, largest_of_tensor(g), {}, blockIdx.x == 0 && threadIdx.x == 0, [&](auto& quantizer) {
    for (unsigned done = blockIdx.x; done < region_count(g); done += gridDim.x) {
      load_region<T>(g, g.wide, region_count(g) - 1 - done).store(g, quantizer);
    }
  });
}

// By scales that the call gives.
template <class T>
__global__ __launch_bounds__(256) void quantize_static(const __grid_constant__ QuantizeGlobals g) {
  follow_previous_kernel();
  const auto packets = load_region<T>(g, g.wide, blockIdx.x);
  if (packets.spots.first.row >= g.rows || packets.spots.first.col >= g.cols) return;
  const float scale = load_scale(g, packets.spots.first);
  with_narrow_type(g, [&](auto type) { packets.store(g, StaticQuantizer<type.value>(scale)); });
}

PYTK_DEVICE float decode(uint8_t code, DType type) {
  if (type == DType::int8) return int8_t(code);
  return __half2float(type == DType::e4m3 ? __nv_cvt_fp8_to_halfraw(code, __NV_E4M3)
                                          : __half_raw{uint16_t(code << 8)});
}

template <class T>
__global__ __launch_bounds__(256) void dequantize(const __grid_constant__ QuantizeGlobals g) {
  follow_previous_kernel();
  const auto packets = load_region<uint8_t>(g, g.narrow, blockIdx.x);
  if (packets.spots.first.row >= g.rows || packets.spots.first.col >= g.cols) return;
  const float scale = load_scale(g, packets.spots.first);
  Packet<T> wide[packets_per_thread];
#pragma unroll
  for (int i = 0; i < packets_per_thread; ++i) {
    wide[i] = rounded_packet<T>(
        [&](int j) { return __fmul_rn(decode(packets.at[i].element(j), g.narrow.type), scale); });
  }
  packets.spots.store(wide, g, g.wide);
}

}  // namespace pytk
