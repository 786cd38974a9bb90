// An activation that each call chooses, so that one built-in kernel serves them all.
#pragma once

#include "../../abi/fused.h"
#include "activations.cuh"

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

// The same for one with no gate, which ignores its second value.
template <class Body>
PYTK_DEVICE void with_ungated(ActivationKind kind, Body body) {
  using namespace activations;
  switch (kind) {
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

template <class Body>
PYTK_DEVICE void with_activation(ActivationKind kind, Body body) {
  if (has_gate(kind)) return with_gate(kind, body);
  with_ungated(kind, body);
}

}  // namespace pytk
