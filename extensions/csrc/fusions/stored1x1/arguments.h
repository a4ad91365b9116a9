// What the operators of a 1x1 convolution whose result is stored hand to its kernels. Plain C++.
#pragma once

#include "fusions/gate/arguments.h"
#include "fusions/stored1x1/tiling.h"

namespace fusedbn::stored1x1 {

constexpr int kMaxParts = 64;

// Some channels of the input, which may be the parts of a `cat`. The pointers are to where the input's first
// channel would lie.
struct Part {
  const char* x;
  char* dy;  // before any activation, unless there is a gate
  uint32_t x_pitch, dy_pitch;
  int end;  // the channel after its last. The last part has no end.
};

// z = (activation(scale * (x - mean) + shift) * gate) times the weight's transpose.
struct Product {
  Shape shape;
  Tiling tiling;
  const void* weight;
  const void* stats;  // null: x is convolved as it is
  Activation activation;
  const void* gate;  // [samples, inputs]; null counts as 1
  Part parts[kMaxParts];

  constexpr Before before() const { return gate ? kGate : stats ? kNorm : kNothing; }
};

struct ForwardWork : Product {
  Divider by_positions;
  void* z;
  Sums<double>* partials;  // [outputs, stripes]; null if no moments are wanted
  double* moments;
};

struct BackwardWork : Product {
  const void* dz;
  // Without `stats`, x may be a ReLU's result, in one part. Then this is the gradient of its other use, and
  // dy is the whole gradient before that ReLU.
  const void* shortcut;
  bool is_strided;  // The shortcut has only every other row and column of these planes.
  Divider by_width, by_height;

  ChannelVector dweight;
  float* partial_weights;  // [stripes, weight_sums()], as the threads hold them
  float* partial_sums;     // [stripes + samples, kPlaneSums, inputs]: a stripe's for a sample are in the row
                           // of their sum
  // With a gate, backward gives what a gate's first pass does. Without, it takes the norm's first step.
  void* dgate;
  float* plane_sums;
  Backward layer;
  Plan channels;

  constexpr int weight_sums() const { return shape.bands() * kBandChannels * tiling.slices * kSliceChannels; }
};

// For this many slices of the outputs at a time.
template <class T, int Slices>
struct Kernels {
  static void launch(const ForwardWork& work, void* stream);
  static void launch(const BackwardWork& work, void* stream);
};

}  // namespace fusedbn::stored1x1
