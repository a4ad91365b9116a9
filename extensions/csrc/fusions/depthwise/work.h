// What a depthwise convolution's kernels are given, in one dimension or in two. Plain C++.
#pragma once

#include "kernels/arguments.h"

namespace fusedbn::depthwise {

// One channel's sums over some of the result, about a value of their own.
struct PivotedSums {
  double count, pivot, first, second;
};

// z = convolution(activation(scale * (x - mean) + shift)) + bias, and the moments of z.
template <class Tiling>
struct ForwardWorkOf {
  Tiling tiling;
  const void *x, *weight, *bias;  // the bias may be null
  const void* stats;              // null: x is convolved as it is
  Activation activation;
  void* z;
  PivotedSums* partials;  // [channels, teams]; null if no moments are wanted
  double* moments;
};

template <class Tiling>
struct BackwardWorkOf {
  Tiling tiling;
  const void* weight;
  // The norm before the convolution, or without `stats` only x and dx. Its first step is taken here, so dx is
  // the gradient before its activation.
  Backward before;
  // The norm after the convolution, whose second step is taken here. Without `x`, dy is the gradient of z.
  Backward after;
  const float* gates;  // null, or a row for each sample, `gate_pitch` apart: factors of dy
  int64_t gate_pitch;
  const void* dmean;  // null, or [samples, channels]: the gradient of each plane's mean
  float share;        // of it that each position has
  Plan channels;      // of the norm before
  float* partials;    // [weights + 2, channels, teams]
  void* dweight;
};

}  // namespace fusedbn::depthwise
