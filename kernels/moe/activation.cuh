// An expert's activation, which each call chooses.
#pragma once

#include "../abi/moe.h"
#include "../gemm/epilogue/activations.cuh"

namespace pytk {

// Calls body(function), where function(gate, up) is a gated activation.
template <class Body>
PYTK_DEVICE void with_gate(ActivationKind kind, Body body) {
  using namespace activations;
  if (kind == ActivationKind::swiglu) {
    body([](float gate, float up) { return silu(gate) * up; });
  } else if (kind == ActivationKind::geglu) {
    body([](float gate, float up) { return gelu_tanh(gate) * up; });
  } else {
    body([](float gate, float up) {
      const float low = minimum(gate, 7);
      return low * sigmoid(1.702f * low) * (clamp(up, -7, 7) + 1);
    });
  }
}

// The same for any activation. One with no gate ignores its second value.
template <class Body>
PYTK_DEVICE void with_activation(ExpertActivation activation, Body body) {
  using namespace activations;
  if (activation.is_gated()) return with_gate(activation.kind, body);
  switch (activation.kind) {
    case ActivationKind::relu:
      return body([](float x, float) { return relu(x); });
    case ActivationKind::relu2:
      return body([](float x, float) { return square(relu(x)); });
    case ActivationKind::gelu:
      return body([](float x, float) { return gelu(x); });
    case ActivationKind::gelu_tanh:
      return body([](float x, float) { return gelu_tanh(x); });
    case ActivationKind::silu:
      return body([](float x, float) { return silu(x); });
    default:
      return body([](float x, float) { return x; });
  }
}

}  // namespace pytk
