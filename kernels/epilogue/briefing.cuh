// What the producer works out for the consumers: a tile's factors, and which tile comes after it.
//
// The tensor cores stand still between tiles, and these are long chains of dependent steps. The producer
// runs some stages ahead, so it has the time.
#pragma once

#include "../hopper/sync.cuh"

namespace pytk {

template <class Factors>
struct Briefing {
  Factors factors;
  TileWork next;
  kittens::semaphore written, taken;

  // The producer calls this before it fills its first stage, whose arrival publishes it.
  PYTK_DEVICE void prepare(int consumer_threads) {
    kittens::init_semaphore(written, 32, 0);
    kittens::init_semaphore(taken, consumer_threads, 0);
    __syncwarp();
  }

  // Every lane of the producer's warp calls these in turn, once for each task.
  template <class Write>
  PYTK_DEVICE void write(int task, const TileWork& next_work, Write write_factors) {
    kittens::wait(taken, task % 2u ^ 1);
    if (elect_one()) next = next_work;
    write_factors(factors);
  }
  PYTK_DEVICE void publish() {
    kittens::arrive(written);
    __syncwarp();
  }

  // Every consumer thread calls these in turn.
  PYTK_DEVICE void await(int task) { kittens::wait(written, task % 2u); }
  PYTK_DEVICE void release() { kittens::arrive(taken); }
};

}  // namespace pytk
