// An epilogue is a chain of steps that work on a warp's sums in its registers. The last one stores them.
#pragma once

#include <numeric>

#include "../pack.cuh"
#include "../part.cuh"

namespace pytk {

// The last step also says what it writes, and how many columns it takes at a time. Every warp calls `drain`
// before it exits.
template <class S, class Tile>
concept StoreStep = Step<S, Tile> && requires(const Context<S>& c) {
  { S::out_type } -> std::convertible_to<DType>;
  { S::cols_at_once } -> std::convertible_to<int>;
  { S::type_of(c) } -> std::same_as<DType>;
  S::drain();
};

// The form that step `index` takes. The sums become floats unless the first step takes them as they are.
template <class... Steps>
constexpr Form form_before(int index) {
  Form form = nth_type<0, Steps...>::after(Form::sums) == Form::refused ? Form::floats : Form::sums;
  int i = 0;
  ((form = i++ < index ? Steps::after(form) : form), ...);
  return form;
}

template <class Params, class... Steps>
inline constexpr bool has_one_owner =
    std::is_empty_v<Params> || (std::is_same_v<Params, typename Steps::params> + ...) == 1;

template <class Tile, Step<Tile>... Steps>
struct Epilogue {
  static constexpr int count = sizeof...(Steps), last = count - 1;
  template <int Index>
  using step = nth_type<Index, Steps...>;

  static_assert(StoreStep<step<last>, Tile>, "an epilogue must end with a step that stores");
  static_assert(form_before<Steps...>(count) == Form::stored,
                "each step must take the form that the one before it leaves; a gated tile needs one Gate");
  static_assert((has_one_owner<typename Steps::params, Steps...> && ...),
                "two steps have the same parameters, and would each apply them");

  using tile = Tile;
  using params = Pack<typename Steps::params...>;
  using maps = Pack<maps_of<Steps>...>;
  using scratch_block = Pack<typename Steps::scratch_block...>;
  using handoff = Pack<typename Steps::handoff...>;

  static constexpr bool takes_whole_tile = (Steps::takes_whole_tile || ...);
  // If the call's output is int32, the sums then bypass every step but the last.
  static constexpr bool passes_integers =
      std::is_same_v<typename Tile::sum_type, int> && (Steps::passes_integers && ...);
  static constexpr Features supports =
      (Steps::supports | ...) | (passes_integers ? Feature::exact_integers : 0);
  static constexpr Features demands = (Steps::demands | ...);
  static constexpr DType out_type = step<last>::out_type, addend_type = std::min({Steps::addend_type...});
  static constexpr int n_multiple = [] {
    int multiple = 1;
    return ((multiple = std::lcm(multiple, Steps::n_multiple)), ...);
  }();

  static constexpr void list_params(auto add, size_t offset, size_t maps_offset) {
    [&]<int... I>(std::integer_sequence<int, I...>) {
      (add((typename Steps::params*)nullptr, offset + params::template offset<I>,
           maps_offset + maps::template offset<I>),
       ...);
    }(std::make_integer_sequence<int, count>{});
  }

  // These take the arguments of the template's hooks.

  template <int I = 0>
  PYTK_DEVICE static void prefetch_maps(const auto& args) {
    step<I>::prefetch_maps(context<I>(args));
    if constexpr (I < last) prefetch_maps<I + 1>(args);
  }

  template <int I = 0>
  PYTK_DEVICE static void prefetch(const auto& args) {
    step<I>::prefetch(context<I>(args));
    if constexpr (I < last) prefetch<I + 1>(args);
  }

  template <int I = 0>
  PYTK_DEVICE static void gather(const auto& args, handoff& to) {
    step<I>::gather(context<I>(args), to.template get<I>());
    if constexpr (I < last) gather<I + 1>(args, to);
  }

  PYTK_DEVICE static void run(const auto& args, tma::Corner corner, const typename Tile::sums& sums) {
    Fragment<float, Tile::cols> values;
    run_from<0>(args, corner, sums, values);
  }

  PYTK_DEVICE static void drain() { step<last>::drain(); }

 private:
  template <int I>
  static constexpr Form taken = form_before<Steps...>(I);

  template <int I>
  PYTK_DEVICE static Context<step<I>> context(const auto& args) {
    return {args.globals.shape,
            args.globals.epilogue.template get<I>(),
            args.globals.epilogue_maps.template get<I>(),
            args.scratch.epilogue.template get<I>(),
            args.common.task,
            args.task_iter,
            args.common.warp};
  }

  // Applies steps `I` to `End`.
  template <int I, int End, int FirstCol, int EndCol>
  PYTK_DEVICE static void apply(const auto& args, tma::Corner corner, const typename Tile::sums& sums,
                                Fragment<float, Tile::cols>& values) {
    if constexpr (I < End) {
      const StepContext<step<I>> c{context<I>(args), args.scratch.handoff.epilogue.template get<I>(), corner};
      step<I>::apply(c, Values<Tile, taken<I>, FirstCol, EndCol>{sums, values});
      apply<I + 1, End, FirstCol, EndCol>(args, corner, sums, values);
    }
  }

  template <int FirstCol>
  PYTK_DEVICE static void run_from(const auto& args, tma::Corner corner, const typename Tile::sums& sums,
                                   Fragment<float, Tile::cols>& values) {
    constexpr int end_col =
        takes_whole_tile ? Tile::cols : std::min(FirstCol + step<last>::cols_at_once, Tile::cols);
    if (passes_integers && step<last>::type_of(context<last>(args)) == DType::int32) {
#pragma unroll
      for (int i = FirstCol / 2; i < end_col / 2; ++i) values.at[i] = __int_as_float(sums.at[i]);
    } else {
      if constexpr (taken<0> == Form::floats) {
#pragma unroll
        for (int i = FirstCol / 2; i < end_col / 2; ++i) values.at[i] = sums.at[i];
      }
      apply<0, last, FirstCol, end_col>(args, corner, sums, values);
    }
    apply<last, count, FirstCol, end_col>(args, corner, sums, values);
    if constexpr (end_col < Tile::cols) run_from<end_col>(args, corner, sums, values);
  }
};

template <class E, class Tile>
concept EpilogueOf = std::same_as<typename E::tile, Tile> && requires { E::count; };

}  // namespace pytk
