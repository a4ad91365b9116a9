// What a thread accumulates for one channel. Each direction needs two sums about a centre c that all
// threads share: forward, of (x - c) and its square; backward, of g and g (x - c). They leave the thread with
// at least twice the data's digits, so that threads, blocks and launches merge by plain addition.
#pragma once

#include "math/two_float.h"

namespace fusedbn {

template <class T>
using Wide = std::conditional_t<sizeof(T) == 8, TwoFloat<double>, double>;

template <class W>
struct alignas(16) Sums {
  W first, second;
  friend FUSEDBN_INLINE Sums operator+(Sums a, Sums b) { return {a.first + b.first, a.second + b.second}; }
};

// Only data-centre GPUs add float64 fast enough to do it for every element.
#if defined(__CUDA_ARCH__) && (__CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000) && \
    !defined(FUSEDBN_SLOW_FLOAT64)
using WideFloat = double;
#else
using WideFloat = TwoFloat<float>;
#endif

// For float32 and float64: every difference, product and sum is taken at double width.
template <class T>
struct ExactSums {
  using Term = std::conditional_t<sizeof(T) == 8, TwoFloat<double>, WideFloat>;
  Term first = 0, second = 0;

  FUSEDBN_INLINE void start_at(T) {}
  static FUSEDBN_INLINE bool settles_at(int) { return false; }
  FUSEDBN_INLINE void settle(float, float) {}
  FUSEDBN_INLINE T neutral(T center) const { return center; }
  FUSEDBN_INLINE void add(T x, T center) {
    const Term offset = Term(x) - Term(center);
    first = first + offset;
    second = second + offset * offset;
  }
  FUSEDBN_INLINE void add(T g, T x, T center) {
    first = first + Term(g);
    second = second + Term(g) * (Term(x) - Term(center));
  }
  FUSEDBN_INLINE Sums<Wide<T>> total(T, int) const { return {Wide<T>(first), Wide<T>(second)}; }
};

// Forward, for 16-bit data: float32 sums about a pivot that follows the thread's own mean, so that
// little cancels even if the first value is an outlier.
struct PivotedMoments {
  float pivot = 0, first = 0, second = 0;

  FUSEDBN_INLINE void start_at(float x) { pivot = x; }
  FUSEDBN_INLINE float neutral(float) const { return pivot; }
  FUSEDBN_INLINE void add(float x, float) {
    const float offset = x - pivot;
    first += offset;
    second = fma(offset, offset, second);
  }
  // Moving at steps 4, 16, 64, ... costs next to nothing and bounds the cancellation by that factor.
  static FUSEDBN_INLINE bool settles_at(int step) {
    return (step & (step - 1)) == 0 && (step & 0x55555554) != 0;
  }
  FUSEDBN_INLINE void settle(float count, float inverse_count) {
    const float moved = fma(first, inverse_count, pivot), shift = moved - pivot;
    const float rest = fma(-count, shift, first);
    second = fma(-shift, first + rest, second);
    first = rest;
    pivot = moved;
  }
  FUSEDBN_INLINE Sums<double> total(float center, int count) const {
    const double shift = double(pivot) - double(center),
                 about_center = fma(double(count), shift, double(first));
    return {about_center, fma(shift, about_center + double(first), double(second))};
  }
};

// A plain float32 sum over a short run of terms, which then moves to `settled` and keeps what did not fit.
struct TiledSum {
  float tile = 0, settled = 0;

  FUSEDBN_INLINE void settle() {
    const auto sum = TwoFloat<float>(settled) + TwoFloat<float>(tile);
    settled = sum.high;
    tile = sum.low;
  }
  FUSEDBN_INLINE double total() const { return double(settled) + double(tile); }
};

// Backward, for 16-bit data: float32 has digits to spare for a run of 32 steps.
struct TiledGradientSums {
  TiledSum first, second;

  FUSEDBN_INLINE void add(float g, float x, float center) {
    first.tile += g;
    second.tile = fma(g, x - center, second.tile);
  }
  static FUSEDBN_INLINE bool settles_at(int step) { return (step & 31) == 31; }
  FUSEDBN_INLINE void settle(float, float) {
    first.settle();
    second.settle();
  }
  FUSEDBN_INLINE Sums<double> total(float, int) const { return {first.total(), second.total()}; }
};

template <class T>
using MomentSums = std::conditional_t<sizeof(T) == 2, PivotedMoments, ExactSums<T>>;
template <class T>
using GradientSums = std::conditional_t<sizeof(T) == 2, TiledGradientSums, ExactSums<T>>;

}  // namespace fusedbn
