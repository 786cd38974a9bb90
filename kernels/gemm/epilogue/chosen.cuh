// Epilogue steps for an activation that each call chooses.
#pragma once

#include "choice.cuh"
#include "elementwise.cuh"

namespace pytk {

template <class Tile>
struct ChosenGate : Gate<Tile, Nothing> {
  using params = ChosenActivationParams;

  PYTK_DEVICE static void apply(const auto& c, auto values) {
    with_gate(c.params.activation, [&](auto function) { ChosenGate::join(values, function); });
  }
};

template <class Tile>
struct ChosenActivation : StepBase<Tile> {
  using params = ChosenActivationParams;
  static constexpr Features supports = Feature::finish, demands = Feature::finish;

  PYTK_DEVICE static void apply(const auto& c, auto values) {
    with_ungated(c.params.activation, [&](auto function) {
#pragma unroll
      for (int i = values.begin; i < values.end; ++i) values[i] = function(values[i], 0);
    });
  }
};

}  // namespace pytk
