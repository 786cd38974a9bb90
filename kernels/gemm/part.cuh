// The four kinds of part that make a GEMM kernel. Each has a base, which holds its defaults, and a concept,
// which states its contract. docs/extending.md shows how to write one.
#pragma once

#include <concepts>

#include "../abi/gemm_params.h"
#include "../sm90/sync.cuh"
#include "../sm90/tma.cuh"
#include "tile.cuh"

namespace pytk {

struct Nothing {};

template <class Params>
struct maps_in {
  using type = Nothing;
};
template <class Params>
  requires requires { typename Params::Maps; }
struct maps_in<Params> {
  using type = typename Params::Maps;
};
template <class Part>
using maps_of = typename maps_in<typename Part::params>::type;

// The first argument of every hook, always named `c`. A part sees only its own parameters and memory.
template <class Part>
struct Context {
  const GemmShape& shape;
  const typename Part::params& params;
  const maps_of<Part>& maps;
  typename Part::scratch_block& scratch;
  const Task& task;
  int round;  // how many tasks the block took before this one
  int warp;   // in the block; the consumers come first
};

template <class Tile>
struct PartBase {
  using tile = Tile;
  using params = Nothing;         // in the kernel's globals; see abi/gemm_params.h
  using scratch_block = Nothing;  // in shared memory, for the block's whole life
  // What a call may have, and what it must have, for this part to serve it.
  static constexpr Features supports = 0, demands = 0;
  static constexpr int n_multiple = 1;

  // One thread calls it as the kernel starts.
  PYTK_DEVICE static void prefetch_maps(const auto&) {}
};

template <class P, class Tile>
concept Part = std::derived_from<P, PartBase<Tile>>;

// Tile schedulers

template <class Tile>
struct SchedulerBase : PartBase<Tile> {
  using cursor = Nothing;        // in registers, from one task to the next
  using finish_block = Nothing;  // in shared memory over the stages, so only for a block's last task
  static constexpr bool splits_k = false, streams_k = false, keeps_lockstep = false;

  // Whether `next` reads global memory. It is then slow, and must wait for the previous kernel.
  PYTK_DEVICE static bool reads_memory(const auto&) { return false; }
  // The loading warp calls it before each task's first load.
  PYTK_DEVICE static void before_loads(const auto&) {}
  // Each consumer warp of a cluster calls it before the cluster first meets.
  PYTK_DEVICE static void prepare(const auto&) {}
  // Whether `reduce` waits on the cluster's barrier, at which the producer's warps must then arrive too.
  PYTK_DEVICE static bool meets_to_reduce(const auto&) { return false; }
  // Each consumer warp calls it after the main loop. It returns whether the warp holds whole sums, and so
  // runs the epilogue. A warp is `wanted` if its rows begin inside the output.
  template <bool Promoted>
  PYTK_DEVICE static bool reduce(const auto&, bool wanted, typename Tile::sums&, Nothing&) {
    return wanted;
  }
};

// A whole warp calls `next`, for rounds 0, 1, 2 and so on. All blocks of a cluster get equally many tasks.
template <class S, class Tile>
concept Scheduler = Part<S, Tile> && std::derived_from<S, SchedulerBase<Tile>> &&
                    requires(const Context<S>& c, typename S::cursor& cursor, int round) {
                      { S::next(c, cursor, round) } -> std::same_as<Task>;
                    };

// Loaders and main loops

// A part with work in each stage of the pipeline. It may ask for helper warps: producer warps of its own,
// beside the one that issues the loads.
template <class Tile>
struct PipelinePart : PartBase<Tile> {
  using producer_state = Nothing;  // in the registers of each producer warp
  using consumer_state = Nothing;
  static constexpr int helper_warps = 0, helper_registers = 0, arrivals_per_helper = arrivals_per_warp;

  // Each consumer warp calls it at the start of a task.
  PYTK_DEVICE static void begin(const auto&, auto&) {}
};

// Each helper calls `help_begin` at the start of a task, and `help_load` for each stage once that is free.
// The stage is full only when every helper has called arrive_as_warp on it, or has arrived
// `arrivals_per_helper` times in another way.
template <class P, class Stage>
concept HasItsHelpers =
    P::helper_warps == 0 || requires(const Context<P>& c, typename P::producer_state& state, Stage& stage,
                                     int helper, int iter, kittens::semaphore& arrived) {
      P::help_begin(c, state, helper);
      P::help_load(c, state, stage, helper, iter, arrived);
    };

enum class Side { x, w };

// Any order of K gives the same product, provided that both operands have it.
enum class KOrder { natural, by_words };

template <class Tile>
struct LoaderBase : PipelinePart<Tile> {
  static constexpr KOrder k_order = KOrder::natural;
  // Whether `operand` gives wgmma's operand a in registers, or else a place in shared memory.
  static constexpr bool in_registers = false;

  // The loading warp calls it at the start of a task.
  PYTK_DEVICE static void locate(const auto&, auto&) {}
  // One thread calls these for each stage. `load` starts TMA copies that add up to `stage_bytes`.
  PYTK_DEVICE static int stage_bytes(const auto&, const auto&) { return 0; }
  template <bool Multicast>
  PYTK_DEVICE static void load(const auto&, const auto&, auto&, int, uint32_t) {}
};

// `stage` is its operand's share of a stage. Each consumer warp calls `operand` once that is full.
template <class L, class Tile, Side Which>
concept Loader =
    Part<L, Tile> && std::derived_from<L, LoaderBase<Tile>> && L::side == Which &&
    HasItsHelpers<L, typename L::stage> &&
    requires(const Context<L>& c, typename L::consumer_state& state, typename L::stage& stage, int iter) {
      { L::traits } -> std::convertible_to<OperandTraits>;
      L::operand(c, state, stage, iter);
    };

template <class Tile>
struct MainloopBase : PipelinePart<Tile> {
  // Whether it takes operand a in registers.
  static constexpr bool takes_registers = false;
  // Whether `step` leaves wgmma running, so that its release frees the stage before its own.
  static constexpr bool frees_late = false;
  // Whether a task's first step ignores the sums, so that they need no zeroing.
  static constexpr bool overwrites_sums = false;

  // In place of `step`, for a warpgroup whose rows all lie outside the output.
  PYTK_DEVICE static void skip(auto&) {}
};

// `step` adds one stage's product to the sums and calls `release` once. `registers` is what a consumer
// thread needs for that.
template <class M, class Tile>
concept Mainloop = Part<M, Tile> && std::derived_from<M, MainloopBase<Tile>> && HasItsHelpers<M, Nothing> &&
                   requires(const Context<M>& c, typename M::consumer_state& state, typename Tile::sums& sums,
                            typename Tile::operand_a a, typename Tile::operand_b b, Nothing release) {
                     { M::accumulation } -> std::convertible_to<Accumulation>;
                     { M::registers } -> std::convertible_to<int>;
                     M::step(c, state, sums, a, b, release);
                   };

// Epilogue steps

// What a warp's values are at one point of the chain.
enum class Form {
  sums,      // as the main loop left them
  floats,    // one for each element of the product
  joined,    // one for each gate and up pair, so half as many
  integers,  // int32 bits
  stored,
  refused,
};

// The values that a step works on, in place: elements `begin` to `end` of a Fragment.
template <class Tile, Form Taken, int FirstCol, int EndCol>
struct Values {
  static constexpr Form form = Taken;
  static constexpr int shrink = Taken == Form::joined ? 2 : 1;
  static constexpr int first_col = FirstCol / shrink, end_col = EndCol / shrink;
  static constexpr int begin = first_col / 2, end = end_col / 2;

  const typename Tile::sums& sums;
  Fragment<float, Tile::cols>& fragment;
  PYTK_DEVICE float& operator[](int i) const { return fragment.at[i]; }
};

template <class Step>
struct StepContext : Context<Step> {
  const typename Step::handoff& handoff;
  tma::Corner corner;  // of the warp's values in the product, and inside it
};

template <class Tile>
struct StepBase : PartBase<Tile> {
  // What the producer leaves for it in shared memory, for each task.
  using handoff = Nothing;
  // Whether it must get all columns at once. Otherwise early columns are stored while later ones are worked
  // on.
  static constexpr bool takes_whole_tile = false;
  // Whether it does nothing in a call with an int32 output, so that exact sums may bypass it.
  static constexpr bool passes_integers = false;
  static constexpr DType addend_type = DType::other;

  // The form that it leaves, given the one that it takes.
  static constexpr Form after(Form taken) { return taken == Form::floats ? taken : Form::refused; }

  // The loading warp calls these once for each task: the first early, and the second after its last load.
  PYTK_DEVICE static void prefetch(const auto&) {}
  PYTK_DEVICE static void gather(const auto&, Nothing&) {}
};

// Each consumer warp that holds whole sums calls `apply`. Warps never wait for each other in it.
template <class S, class Tile>
concept Step = Part<S, Tile> && std::derived_from<S, StepBase<Tile>> &&
               requires(const StepContext<S>& c, Values<Tile, Form::floats, 0, Tile::cols> values) {
                 S::apply(c, values);
               };

}  // namespace pytk
