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

// Unlike fmin and fmax, this keeps a NaN. Do not ask whether an integer result equals a limit: ptxas gets
// that wrong on Hopper, and .ci/check_cuda_build.py looks for it.
template <class R>
FUSEDBN_INLINE R clamp(R value, R low, R high) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<R, float>) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(low));
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(high));
    return value;
  }
#endif
  return value < low ? low : value > high ? high : value;
}

}  // namespace fusedbn
