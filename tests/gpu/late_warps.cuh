// Wraps a template so that its warps fall asleep around their hooks, now and then and the same way each run.
#pragma once

#include "sm90/kittens.cuh"

namespace pytk {

template <class T>
struct WithLateWarps : T {
  using layout = typename T::layout;

  // Long enough for the other warps to get through a whole task.
  template <class Hook>
  PYTK_DEVICE static void around(int task, int step, Hook hook) {
    const auto maybe_sleep = [&](unsigned side) {
      unsigned hash = side;
      for (unsigned field : {blockIdx.x, unsigned(uniform_warp_id()), unsigned(task), unsigned(step)})
        hash = (hash ^ hash >> 15 ^ field) * 0x9e3779b9 + 1;
      if (hash >> 28 == 0) __nanosleep(30'000);
      __syncwarp();
    };
    maybe_sleep(0);
    hook();
    maybe_sleep(1);
  }

  PYTK_DEVICE static void common_setup(lcf::common_setup_args<layout> args) {
    around(args.task_iter, -1, [&] { T::common_setup(args); });
  }

  struct producer : T::producer {
    PYTK_DEVICE static void load(lcf::producer_load_args<layout> args) {
      around(args.task_iter, args.iter, [&] { T::producer::load(args); });
    }
  };

  struct consumer : T::consumer {
    PYTK_DEVICE static void compute(lcf::consumer_compute_args<layout> args) {
      around(args.task_iter, args.iter, [&] { T::consumer::compute(args); });
    }
    PYTK_DEVICE static void skip(lcf::consumer_compute_args<layout> args) {
      around(args.task_iter, args.iter, [&] { T::consumer::skip(args); });
    }
    PYTK_DEVICE static void finish(lcf::consumer_finish_args<layout> args) {
      around(args.task_iter, -2, [&] { T::consumer::finish(args); });
    }
  };
};

}  // namespace pytk
