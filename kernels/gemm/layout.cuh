// A GEMM's ThunderKittens layout: what its parts keep in the globals, in shared memory and in registers.
#pragma once

#include "handoff.cuh"
#include "part.cuh"

// Some parameters have a base class, which makes the globals no standard-layout type. None is virtual.
#pragma nv_diag_suppress 1427
#pragma GCC diagnostic ignored "-Winvalid-offsetof"

namespace pytk {

template <class Tile, class Scheduler, class X, class W, class Mainloop, class Epilogue>
struct gemm_layout {
  // Tensor maps come first, so that the values which threads read share few lines of the constant cache.
  struct globals {
    maps_of<X> x_maps;
    maps_of<W> w_maps;
    typename Epilogue::maps epilogue_maps;
    maps_of<Mainloop> mainloop_maps;
    maps_of<Scheduler> scheduler_maps;
    GemmShape shape;
    typename Scheduler::params scheduler;
    typename X::params x;
    typename W::params w;
    typename Epilogue::params epilogue;
    typename Mainloop::params mainloop;
  };
  struct input_block {
    typename X::stage x;
    typename W::stage w;
  };
  struct scratch_block {
    typename Epilogue::scratch_block epilogue;  // first, so that it starts on a multiple of 1024 bytes
    typename Scheduler::scratch_block scheduler;
    Handoff<typename Epilogue::handoff> handoff;
    typename Mainloop::scratch_block mainloop;
    typename W::scratch_block w;
    typename X::scratch_block x;
  };
  using finish_block = typename Scheduler::finish_block;

  struct common_state {
    Task task;
    typename Scheduler::cursor cursor;
    int warp;
  };
  struct producer_state {
    typename X::producer_state x;
    typename W::producer_state w;
    typename Mainloop::producer_state mainloop;
  };
  struct consumer_state {
    typename Tile::sums sums;
    typename X::consumer_state x;
    typename W::consumer_state w;
    typename Mainloop::consumer_state mainloop;
    int first_row;        // of this warpgroup, in operand a
    int frees_in_block;   // the rank of the block whose stages this lane frees, or -1
    uint32_t held_stage;  // the semaphore of the stage that wgmma may still be reading, or 0
  };

  static_assert(sizeof(typename X::stage) % 1024 == 0,
                "w's stage must start on a multiple of 1024 bytes, where the swizzle does");
  static_assert(sizeof(globals) <= GemmTraits::most_globals_bytes, "the parts' parameters are too large");

  // Each part's view of a hook's arguments.
#define PYTK_CONTEXT(Part, name)                                                  \
  PYTK_DEVICE static Context<Part> of_##name(const auto& args) {                  \
    const globals& g = args.globals;                                              \
    return {g.shape,          g.name,         g.name##_maps,   args.scratch.name, \
            args.common.task, args.task_iter, args.common.warp};                  \
  }
  PYTK_CONTEXT(Scheduler, scheduler)
  PYTK_CONTEXT(X, x)
  PYTK_CONTEXT(W, w)
  PYTK_CONTEXT(Mainloop, mainloop)
#undef PYTK_CONTEXT

  // Tells the binding where each part's parameters lie.
  static constexpr void list_params(GemmTraits& traits) {
    const auto add = [&]<class Params>(const Params*, size_t offset, size_t maps_offset) {
      if constexpr (!std::is_empty_v<Params>)
        traits.parts[traits.part_count++] = {Params::kind, uint16_t(offset), uint16_t(maps_offset)};
    };
    traits.globals_bytes = sizeof(globals);
    add((GemmShape*)nullptr, offsetof(globals, shape), 0);
    add((typename Scheduler::params*)nullptr, offsetof(globals, scheduler),
        offsetof(globals, scheduler_maps));
    add((typename X::params*)nullptr, offsetof(globals, x), offsetof(globals, x_maps));
    add((typename W::params*)nullptr, offsetof(globals, w), offsetof(globals, w_maps));
    add((typename Mainloop::params*)nullptr, offsetof(globals, mainloop), offsetof(globals, mainloop_maps));
    Epilogue::list_params(add, offsetof(globals, epilogue), offsetof(globals, epilogue_maps));
  }
};

}  // namespace pytk
