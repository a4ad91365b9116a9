// What the operators hand to the kernels that work on each sample's planes: pooling, the plane's mean,
// and a gate. The layer's kernel has taken the statistics, and the normalised tensor is never stored. Plain
// C++.
#pragma once

#include "kernels/arguments.h"

namespace fusedbn::planes {

constexpr int kThreads = 256;

// The tensors are channels-last, and the channels of a position are whole chunks. A block takes one *stripe*
// of the channels, in one *part* of one sample's positions.
struct Tiling {
  int samples, positions, channels;
  int across;       // chunks in a position
  int width, rows;  // of a block's threads
  int span;         // positions in a part
  Divider by_width, by_rows, by_stripes, by_parts;

  constexpr int parts() const { return by_parts.divisor; }
  constexpr int blocks() const { return samples * parts() * by_stripes.divisor; }
};

// For each sample and channel, what backward keeps of its first pass: the gate, BatchNorm's two sums of what
// came through the gate, and the same sums for a gradient of ones, which the mean's gradient then scales.
enum PlaneSum { kGate, kGatedSum, kGatedDot, kSlopeSum, kSlopeDot, kPlaneSums };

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

// The last pass of either backward, which forms dx as the layer does.
struct InputGradient {
  Tiling tiling;
  Backward layer;
  Plan channels;  // what the layer's per-channel step reads: the number of channels and their count
};

struct GateBackward : InputGradient {
  const void* sums;
  const void* dmean;  // [samples, channels], or null
};

// Each pair is the height, then the width.
struct Window {
  int size[2], stride[2], padding[2], input[2], output[2];
  Divider by_input_width, by_output_width, by_stride[2];
};

struct Choosing {
  Tiling tiling;  // of the output
  Window window;
  const void *x, *stats;
  void* chosen;     // of each window, the x that gives the largest output
  uint8_t* places;  // where in the window that is; null without backward
};

// The layer's dy is of the pooled size, and has passed the activation's gate.
struct PoolBackward : InputGradient {
  Window window;
  const uint8_t* places;
};

struct Averaging {
  static constexpr int kDimensions = 3;

  Tiling tiling;  // of the output
  const void *x, *stats;
  Activation activation;
  void* result;
  Divider by_size[kDimensions], by_output[kDimensions],
      by_count;              // of a window, the output, and a window's values
  int strides[kDimensions];  // of the input, in chunks
  int input_positions;
  double share;  // of each value
};

template <class T>
struct Launcher {
  static void plane_mean(const PlaneWork& work, void* stream);
  static void gate(const PlaneWork& work, void* stream);
  static void gate_sums(const PlaneWork& work, void* stream);
  static void gate_backward(const GateBackward& work, void* stream);
  static void average(const Averaging& work, void* stream);
  static void choose(const Choosing& work, void* stream);
  static void pool_backward(const PoolBackward& work, void* stream);
};

}  // namespace fusedbn::planes
