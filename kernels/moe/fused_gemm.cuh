// The first GEMM of a mixture of experts, whose epilogue applies the gate. In FP8 it takes block scales, and
// quantises its output for the second GEMM.
#pragma once

#include "../gemm/load/gathered_x.cuh"
#include "../gemm/mainloop/scale_gatherer.cuh"
#include "../gemm/parts.cuh"

namespace pytk {

// A row of its output is one group of scales.
template <DType Type>
using fused_tile = Tile<TileShape{Type, Type, 128, 2 * scale_group, 4, 1, false, WOrder::gate_up}>;

// With `Gathers`, it takes its rows straight from the tokens. Otherwise they have been copied into order.
template <class T, bool Gathers, class Mainloop, class... Steps>
using fused_gemm =
    gemm_template<T, GroupedScheduler<T>, std::conditional_t<Gathers, GatheredXLoader<T>, TmaXLoader<T>>,
                  TmaWLoader<T>, Mainloop, Epilogue<T, Steps..., Store<T, 2, T::x_type>>>;

template <DType Type, bool Gathers, class T = fused_tile<Type>>
using fused_16_bit_gemm = fused_gemm<T, Gathers, DirectMainloop<T>, Scale<T>, ChosenGate<T>>;

// The ring of scales leaves no shared memory for a bias.
template <DType Type, bool Gathers, class T = fused_tile<Type>>
using fused_fp8_gemm =
    fused_gemm<T, Gathers, std::conditional_t<Gathers, GatheredScaledMainloop<T>, TmaScaledMainloop<T>>,
               ChosenGate<T>, GroupQuantize<T>>;

}  // namespace pytk
