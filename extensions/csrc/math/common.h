// The element types, and what lets the math compile both as CUDA and as plain C++.
#pragma once

#include <math.h>

#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define FUSEDBN_INLINE __device__ __forceinline__
#define FUSEDBN_EVERYWHERE __host__ __device__ inline
#define FUSEDBN_UNROLL _Pragma("unroll")
#define FUSEDBN_NO_UNROLL _Pragma("unroll 1")
#else
#define FUSEDBN_INLINE inline
#define FUSEDBN_EVERYWHERE inline
#define FUSEDBN_UNROLL
#define FUSEDBN_NO_UNROLL
#endif

namespace fusedbn {

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// The type that elements of T are computed in.
template <class T>
using Real = std::conditional_t<sizeof(T) == 8, double, float>;

// Unlike fmin and fmax, this keeps a NaN.
template <class R>
FUSEDBN_INLINE R clamp(R value, R low, R high) {
  return value < low ? low : value > high ? high : value;
}

}  // namespace fusedbn
