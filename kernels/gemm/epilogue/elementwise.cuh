// Epilogue steps that apply a function object to each value, or to each pair of a gate and an up value.
#pragma once

#include "../part.cuh"

namespace pytk {

template <class Tile, class Function>
struct Activation : StepBase<Tile> {
  static constexpr Form after(Form taken) {
    return taken == Form::floats || taken == Form::joined ? taken : Form::refused;
  }

  PYTK_DEVICE static void apply(const auto&, auto values) {
#pragma unroll
    for (int i = values.begin; i < values.end; ++i) values[i] = Function{}(values[i]);
  }
};

template <class Tile, class Function>
struct Gate : StepBase<Tile> {
  static_assert(Tile::gated, "a Gate needs a tile whose w_order is gate_up");
  static constexpr Features supports = Feature::gate, demands = Feature::gate;
  static constexpr int n_multiple = 2 * gate_run;
  // Half of a few columns would not fill a chunk.
  static constexpr bool takes_whole_tile = true;

  static constexpr Form after(Form taken) { return taken == Form::floats ? Form::joined : Form::refused; }

  PYTK_DEVICE static void apply(const auto&, auto values) { join(values, Function{}); }

 protected:
  // An up value lies eight columns after its gate, or eight rows below it in a swapped tile.
  PYTK_DEVICE static void join(auto values, auto function) {
    constexpr int to_up = Tile::swapped ? 2 : 4;
#pragma unroll
    for (int i = 0; i < values.end / 2; ++i) {
      const int gate = i / to_up * 2 * to_up + i % to_up;
      values[i] = function(values[gate], values[gate + to_up]);
    }
  }
};

}  // namespace pytk
