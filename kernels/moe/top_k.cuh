// A router's work after its GEMM: scores, the choice of groups and of experts, and their weights.
#pragma once

#include "../abi/moe.h"
#include "../sm90/factors.cuh"
#include "../sm90/sync.cuh"

namespace pytk {

// Keys are in the order of the floats. NaN comes last, as in torch.topk, and 0 is left for what is ruled out.
PYTK_DEVICE uint32_t key_of(float value) {
  const uint32_t bits = __float_as_uint(value + 0.f);  // the sum makes both zeros one key
  return isnan(value) ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}

PYTK_DEVICE float value_of(uint32_t key) { return __uint_as_float(key >> 31 ? key & ~(1u << 31) : ~key); }

struct Best {
  uint32_t key;
  int index;

  // Of a range of keys, apart from one. Among equals the first wins.
  PYTK_DEVICE static Best of(const uint32_t* keys, int begin, int end, int but = -1) {
    Best own{0, end};
#pragma unroll 4
    for (int at = begin + kittens::laneid(); at < end; at += 32) {
      if (keys[at] > own.key && at != but) own = {keys[at], at};
    }
    const uint32_t key = __reduce_max_sync(~0u, own.key);
    return {key, __reduce_min_sync(~0u, own.key == key ? own.index : end)};
  }
};

// A group counts with the sum of its two best. The keys of groups that are not chosen become 0.
PYTK_DEVICE void keep_top_groups(const TopKGlobals& g, uint32_t* keys, uint32_t* group_keys) {
  const int size = g.experts / g.groups, lane = kittens::laneid();
#pragma unroll 4
  for (int group = 0; group < g.groups; ++group) {
    const Best first = Best::of(keys, group * size, (group + 1) * size),
               second = Best::of(keys, group * size, (group + 1) * size, first.index);
    if (lane == 0) group_keys[group] = key_of(value_of(first.key) + (size > 1 ? value_of(second.key) : 0));
  }
  __syncwarp();
  for (int chosen = 0; chosen < g.top_groups; ++chosen) {
    const int group = Best::of(group_keys, 0, g.groups).index;
    __syncwarp();
    if (lane == 0) group_keys[group] = 0;
    __syncwarp();
  }
  for (int at = lane; at < g.experts; at += 32) {
    if (group_keys[at / size]) keys[at] = 0;
  }
  __syncwarp();
}

template <class Combine>
PYTK_DEVICE float across_warp(float value, Combine combine) {
#pragma unroll
  for (int step = 16; step > 0; step /= 2) value = combine(value, __shfl_xor_sync(~0u, value, step));
  return value;
}

// A warp takes a token. It has a score and a key for each expert in shared memory, and a key for each group.
__global__ __launch_bounds__(32 * top_k_warps) void choose_top_k(const __grid_constant__ TopKGlobals g) {
  extern __shared__ float memory[];
  const int lane = kittens::laneid(), token = blockIdx.x * (blockDim.x / 32) + kittens::warpid();
  float* scores = memory + kittens::warpid() * (2 * g.experts + g.groups);
  uint32_t* keys = reinterpret_cast<uint32_t*>(scores + g.experts);
  const auto add = [](float a, float b) { return a + b; };
  follow_previous_kernel();
  if (token >= g.tokens) return;

  constexpr int at_once = 8;
  float largest = -INFINITY;
  for (int first = lane; first < g.experts; first += 32 * at_once) {
    float logits[at_once], biases[at_once];
#pragma unroll
    for (int i = 0; i < at_once; ++i)
      logits[i] = __ldcg(g.logits + int64_t{token} * g.experts + min(first + 32 * i, g.experts - 1));
    read_factors(biases, g.choice_bias, 0, first, 32, g.experts);
#pragma unroll
    for (int i = 0; i < at_once; ++i) {
      largest = fmaxf(largest, logits[i]);
      if (first + 32 * i < g.experts)
        scores[first + 32 * i] = logits[i], keys[first + 32 * i] = __float_as_uint(biases[i]);
    }
  }
  float total = 0;
  if (!g.is_sigmoid) {
    largest = across_warp(largest, [](float a, float b) { return fmaxf(a, b); });
    for (int at = lane; at < g.experts; at += 32) total += expf(scores[at] - largest);
    total = across_warp(total, add);
  }
  // Scores round to equal values where logits still differ, so logits decide wherever they can.
  const bool by_logits = !g.choice_bias.data && !g.groups;
#pragma unroll 4
  for (int at = lane; at < g.experts; at += 32) {
    const float logit = scores[at], power = expf(g.is_sigmoid ? -logit : logit - largest);
    scores[at] = g.is_sigmoid ? 1 / (1 + power) : power / total;
    keys[at] = key_of(by_logits ? logit : scores[at] + __uint_as_float(keys[at]));
  }
  __syncwarp();
  if (g.groups) keep_top_groups(g, keys, keys + g.experts);

  int32_t* ids = g.ids + int64_t{token} * g.top_k;
  float sum = 0;
  int first_id = 0;  // of this lane's slots
  for (int slot = 0; slot < g.top_k; ++slot) {
    const int id = Best::of(keys, 0, g.experts).index;
    if (lane == id % 32 + 32 * PYTK_HOOKED(choose_an_expert_again)) keys[id] = 0;
    if (lane == slot % 32) ids[slot] = id;
    if (lane == slot) first_id = id;
    sum += scores[id];
  }
  for (int slot = lane; slot < g.top_k; slot += 32) {
    const float score = scores[slot < 32 ? first_id : ids[slot]];
    g.weights[int64_t{token} * g.top_k + slot] = (g.normalizes ? score / (sum + 1e-20f) : score) * g.scale;
  }
}

}  // namespace pytk
