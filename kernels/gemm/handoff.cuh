// What the producer hands to the consumers for each task: the epilogue's factors, and the next task.
//
// Working these out takes long chains of dependent instructions, during which a consumer would leave the
// tensor cores idle. The producer runs some stages ahead, so it has the time.
#pragma once

#include "../sm90/sync.cuh"

namespace pytk {

template <class ForEpilogue>
struct Handoff {
  ForEpilogue epilogue;
  Task next;
  kittens::semaphore written, taken;

  // The producer calls this before it fills its first stage, whose arrival publishes it.
  PYTK_DEVICE void prepare(int consumer_threads) {
    kittens::init_semaphore(written, 32, 0);
    kittens::init_semaphore(taken, consumer_threads, 0);
    __syncwarp();
  }

  // Every lane of the loading warp calls these in turn, once for each task.
  template <class Gather>
  PYTK_DEVICE void write(int round, const Task& next_task, Gather gather) {
    kittens::wait(taken, round % 2u ^ 1);
    if (elect_one()) next = next_task;
    gather(epilogue);
  }
  PYTK_DEVICE void publish() {
    kittens::arrive(written);
    __syncwarp();
  }

  // Every consumer thread calls these in turn.
  PYTK_DEVICE void await(int round) { kittens::wait(written, round % 2u); }
  PYTK_DEVICE void release() { kittens::arrive(taken); }
};

}  // namespace pytk
