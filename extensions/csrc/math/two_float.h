// A number held as the unevaluated sum of two floating-point values, which doubles its digits.
#pragma once

#include "math/common.h"

namespace fusedbn {

// The compiler must not fuse this product with a later sum: its rounding error is accounted for.
template <class R>
FUSEDBN_INLINE R rounded_product(R a, R b) {
#ifdef __CUDACC__
  if constexpr (sizeof(R) == 4) {
    return __fmul_rn(a, b);
  } else {
    return __dmul_rn(a, b);
  }
#else
  return a * b;
#endif
}

template <class R>
struct TwoFloat {
  R high, low;

  TwoFloat() = default;
  FUSEDBN_INLINE TwoFloat(R high_part, R low_part = 0) : high(high_part), low(low_part) {}
  FUSEDBN_INLINE explicit operator double() const { return double(high) + double(low); }

  // The error term of an infinite result is NaN, and must not replace it.
  static FUSEDBN_INLINE TwoFloat normalized(R value, R error) {
    if (!isfinite(value)) return {value, 0};
    const R sum = value + error;
    return {sum, error - (sum - value)};
  }

  friend FUSEDBN_INLINE TwoFloat operator+(TwoFloat a, TwoFloat b) {
    const R sum = a.high + b.high;
    const R taken_from_b = sum - a.high;
    const R error = (a.high - (sum - taken_from_b)) + (b.high - taken_from_b);
    return normalized(sum, error + (a.low + b.low));
  }

  friend FUSEDBN_INLINE TwoFloat operator-(TwoFloat a, TwoFloat b) { return a + TwoFloat(-b.high, -b.low); }

  friend FUSEDBN_INLINE TwoFloat operator*(TwoFloat a, TwoFloat b) {
    const R product = rounded_product(a.high, b.high);
    return normalized(product, fma(a.high, b.high, -product) + (a.high * b.low + a.low * b.high));
  }

  friend FUSEDBN_INLINE TwoFloat operator/(TwoFloat a, R divisor) {
    const R quotient = a.high / divisor;
    return normalized(quotient, (fma(-quotient, divisor, a.high) + a.low) / divisor);
  }
};

}  // namespace fusedbn
