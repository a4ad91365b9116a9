// What the kernels share that work on each sample's planes: pooling, the plane's mean and a gate. Plain C++.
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

// The second step of a backward, which forms dx as the layer does.
struct InputGradient {
  Tiling tiling;
  Backward layer;
  Plan channels;  // what the layer's per-channel step reads: the number of channels and their count
  bool resumes;   // another call has taken the totals, which may count the values of several ranks
};

}  // namespace fusedbn::planes
