// Copies from global to shared memory by single threads, for rows that no tensor map can describe.
#pragma once

#include "kittens.cuh"

namespace pytk {

// Copies 16 bytes, of which those past `bytes` become zeros.
PYTK_DEVICE void copy_async(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

PYTK_DEVICE void copy_word_async(float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

// The thread arrives when its copies so far have landed.
PYTK_DEVICE void arrive_after_copies(kittens::semaphore& semaphore) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&semaphore))
               : "memory");
}

}  // namespace pytk
