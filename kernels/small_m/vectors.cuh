// The rows of x that a block multiplies by its strips. Every block quantises its own.
#pragma once

#include "../rowwise/quantize.cuh"
#include "../sm90/cp_async.cuh"
#include "strips.cuh"

namespace pytk {

// They lie in shared memory, padded with zeros to whole turns. For 8-bit weights, floats of type `T` give way
// to their codes in fp16, with a scale for each group.
template <class T, DType Type>
class Vectors {
 public:
  PYTK_DEVICE Vectors(const StripGlobals& g, int count, char* memory)
      : g_(g), packets_(count * g.vector_packets.value), wide_(reinterpret_cast<Packet<T>*>(memory)) {}

  // The weights have taken the registers, so these go straight to shared memory.
  PYTK_DEVICE void start_loads(int first_row) const {
    for (int at = threadIdx.x; at < packets_; at += blockDim.x) {
      int packet = at;
      const int row = first_row + g_.vector_packets.split(packet);
      const bool exists = packet * packet_cols < g_.k;
      copy_async(shared_address(wide_ + at), address_of<T>(g_.from, {0, row, exists * packet * packet_cols}),
                 exists * sizeof(Packet<T>));
    }
  }

  // A thread quantises the packets that it loaded. There are as many as whole warps take.
  PYTK_DEVICE void finish() const {
    asm volatile("cp.async.wait_all;" ::: "memory");
    if constexpr (size_of(Type) == 1) {
      __shared__ uint32_t of_row[most_strip_warps];
      const bool by_rows = g_.quantizing == Quantizing::row;
      const auto largest_of_row = [&](int at) -> uint32_t& { return of_row[g_.vector_packets.split(at)]; };
      if (by_rows) {
        if (threadIdx.x < most_strip_warps) of_row[threadIdx.x] = 0;
        __syncthreads();
        for (int at = threadIdx.x; at < packets_; at += blockDim.x) {
          const uint32_t largest = __reduce_max_sync(~0u, wide_[at].largest());
          if (kittens::laneid() == 0) atomicMax(&largest_of_row(at), largest);
        }
        __syncthreads();
      }
#pragma unroll 1
      for (int at = threadIdx.x; at < packets_; at += blockDim.x) {
        const Packet<T> packet = wide_[at];
        const Quantizer<Type> quantizer(by_rows ? largest_of_row(at) : team_max<team>(packet.largest()));
        put(at, quantizer.round(packet), quantizer.scale());
      }
    }
    __syncthreads();
  }

  // In place of both, for rows that are quantised already. `scale_of` takes a row and a group.
  PYTK_DEVICE void take_codes(int first_row, auto scale_of) const {
#pragma unroll 1
    for (int at = threadIdx.x; at < packets_; at += blockDim.x) {
      int packet = at;
      const int row = first_row + g_.vector_packets.split(packet), col = packet * packet_cols;
      const auto* from = reinterpret_cast<const uint2*>(address_of<uint8_t>(g_.from, {0, row, col}));
      const auto codes = std::bit_cast<Packet<uint8_t>>(col < g_.k ? __ldcg(from) : uint2{});
      put(at, codes, col < g_.k ? scale_of(row, col / scale_group) : 1);
    }
    __syncthreads();
  }

  PYTK_DEVICE const char* values(int vector, int k) const {
    return reinterpret_cast<const char*>(wide_ + place(vector, k));
  }
  PYTK_DEVICE const float* scales(int vector, int k) const { return all_scales() + place(vector, k) / team; }

 private:
  static constexpr unsigned team = scale_group / packet_cols;

  PYTK_DEVICE void put(int at, Packet<uint8_t> codes, float scale) const {
    wide_[at] = {{widen_codes<Type>(codes.words[0], false), widen_codes<Type>(codes.words[0], true),
                  widen_codes<Type>(codes.words[1], false), widen_codes<Type>(codes.words[1], true)}};
    if (at % team == 0) all_scales()[at / team] = scale;
  }

  PYTK_DEVICE unsigned place(int vector, unsigned k) const {
    return vector * g_.vector_packets.value + k / packet_cols;
  }
  PYTK_DEVICE float* all_scales() const { return reinterpret_cast<float*>(wide_ + packets_); }

  const StripGlobals& g_;
  int packets_;
  Packet<T>* wide_;
};

}  // namespace pytk
