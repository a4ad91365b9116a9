// Division by a constant as a multiplication, for values below 2^31.
#pragma once

#include <bit>

#include "math/common.h"

namespace fusedbn {

struct Divider {
  uint32_t divisor, multiplier, shift;
};

inline Divider make_divider(uint32_t divisor) {
  const uint32_t shift = std::bit_width(divisor - 1);
  return {divisor, uint32_t((((uint64_t(1) << shift) - divisor) << 32) / divisor + 1), shift};
}

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }

}  // namespace fusedbn
