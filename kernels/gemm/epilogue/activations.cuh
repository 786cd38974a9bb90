// The functions that an epilogue may call, beside CUDA's own. Each keeps a NaN.
#pragma once

#include "../../abi/common.h"

namespace pytk::activations {

PYTK_DEVICE float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

PYTK_DEVICE float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

PYTK_DEVICE float square(float x) { return x * x; }

PYTK_DEVICE float clamp(float x, float low, float high) { return minimum(maximum(x, low), high); }

PYTK_DEVICE float relu(float x) { return maximum(x, 0); }
PYTK_DEVICE double relu(double x) { return x < 0 ? 0 : x; }
PYTK_DEVICE int relu(int x) { return max(x, 0); }

// One instruction, good to two units in the last place.
PYTK_DEVICE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

PYTK_DEVICE float sigmoid(float x) {
  float sum = 1 + quick_exp2(x * -1.44269504f);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(sum));
  return sum;
}

PYTK_DEVICE float silu(float x) { return x * sigmoid(x); }

// x * Phi(x) = relu(x) - |x| * Phi(-|x|), in under half of erff's instructions. The polynomial is a minimax
// fit to log2 Phi(-t) on [0, 7]. It leaves Phi within 3e-7, and falls to zero by t = 16.
PYTK_DEVICE float gelu(float x) {
  constexpr float terms[] = {
      3.68914698e-5f, -7.61559466e-4f, 7.97967426e-3f, -5.31753786e-2f, -0.458983868f, -1.15112865f, -1};
  const float t = fminf(fabsf(x), 16);
  float exponent = -5.0832324e-7f;
#pragma unroll
  for (float term : terms) exponent = fmaf(exponent, t, term);
  return fmaf(-t, quick_exp2(exponent), relu(x));
}

// (1 + tanh u) / 2 is sigmoid(2u).
PYTK_DEVICE float gelu_tanh(float x) { return x * sigmoid(x * fmaf(x * x, 0.0713548163f, 1.59576912f)); }

}  // namespace pytk::activations
