// What the operators of the plane's mean and of a gate hand to their kernels. Plain C++.
#pragma once

#include "planes/tiling.h"

namespace fusedbn::planes {

// For each sample and channel, what backward keeps of its first pass: the gate, BatchNorm's two sums of what
// came through the gate, and the same sums for a gradient of ones, which the mean's gradient then scales.
enum PlaneSum { kGate, kGatedSum, kGatedDot, kSlopeSum, kSlopeDot, kPlaneSums };

// From the plane's total, which in the gate's own row is the gate's gradient.
template <class R>
constexpr R as_kept(int sum, R total, R gate) {
  return sum == kGate ? gate : sum < kSlopeSum ? total * gate : total;
}

// y = activation(scale * (x - mean) + shift), and then its mean over each plane, or y * gate - offset +
// residual.
struct PlaneWork {
  Tiling tiling;
  const void *x, *stats;
  Activation activation;
  const void* gate;    // [samples, channels]; null counts as 1
  bool one_gate;       // for all the channels of a sample
  const void* offset;  // [samples, channels], or null
  const void* other;   // the residual, or in backward dy; either may be null
  void* result;        // the output; or [samples, channels] of the mean, or of the gate's gradient
  void* sums;          // [samples, kPlaneSums, channels]
  void* partials;      // where a plane has several parts
};

struct GateBackward : InputGradient {
  const void* sums;
  const void* dmean;  // [samples, channels], or null
};

template <class T>
struct GateKernels {
  static void plane_mean(const PlaneWork& work, void* stream);
  static void gate(const PlaneWork& work, void* stream);
  static void gate_sums(const PlaneWork& work, void* stream);
  static void backward(const GateBackward& work, void* stream);
};

}  // namespace fusedbn::planes
