#pragma once

#include "common.h"

namespace pytk {

// Division by a value that the host knows, as a multiply and a shift. Exact for 0 <= n < 2^31.
struct Divisor {
  int value;
  uint32_t multiplier, shift;

  static Divisor of(int value) {
    uint32_t shift = 31;
    while ((uint64_t{1} << (shift - 31)) < uint64_t(value)) ++shift;
    return {value, uint32_t(ceil_div(uint64_t{1} << shift, uint64_t(value))), shift};
  }

  // Returns the quotient and leaves the remainder in n.
  PYTK_SHARED int split(int& n) const {
    const int quotient = int(uint64_t(uint32_t(n)) * multiplier >> shift);
    n -= quotient * value;
    return quotient;
  }
};

}  // namespace pytk
