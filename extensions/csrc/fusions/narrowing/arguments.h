// What the operators of a narrowing 1x1 convolution hand to its kernels. Plain C++.
//
// The kernels take 32 channels at a time: a *slab*. Four neighbouring threads hold a slab of one position, a
// chunk each. A block or a warp keeps to one *part* of one sample's plane, so that it has one row of gates.
#pragma once

#include "fusions/gate/arguments.h"

namespace fusedbn::narrowing {

constexpr int kSlab = 32, kMaxOutputs = 64,
              kMaxInputs = 448;  // A weight of both fits in any GPU's shared memory.
constexpr int kWarps = 4, kThreads = 32 * kWarps;
constexpr int kForwardRows = 32, kBackwardRows = 16;  // positions that a warp takes at once
constexpr int kForwardStages = 4, kBackwardStages = 4;
constexpr int kTableRows = 4;  // in forward's shared memory: the centre, scale, shift and gate

// z = (activation(scale * (x - mean) + shift) * gate) times the weight's transpose.
struct Product {
  int samples, positions, inputs, outputs;
  int parts, span;  // of a plane, and the positions in each
  const void *x, *stats;
  Activation activation;
  const void* gate;  // [samples, inputs]; null counts as 1
  const void* weight;

  constexpr int slabs() const { return ceil_div(inputs, kSlab); }
  constexpr int output_slabs() const { return ceil_div(outputs, kSlab); }
};

struct ForwardWork : Product {
  void* z;

  constexpr int blocks() const { return samples * parts; }
  constexpr int resident_blocks() const { return 3; }
  constexpr int shared_bytes() const {
    const int ring = kForwardStages * kForwardRows / 8 * kThreads * kChunkBytes;
    return ring + slabs() * kSlab * (kTableRows * 4 + output_slabs() * kSlab * 2);
  }
};

// That the registers let an SM hold.
constexpr int backward_blocks(int output_slabs, bool gated) { return output_slabs == 1 && !gated ? 3 : 2; }

// It gives what a gate's first pass does, for the gradient dy that it computes from dz.
struct BackwardWork : Product {
  const void* dz;
  void *dy, *dgate, *dweight;
  float* sums;             // [samples, kPlaneSums, inputs]
  float* partial_sums;     // [samples, parts, kPlaneSums, inputs]
  float* partial_weights;  // [teams, outputs, inputs]

  constexpr int teams() const { return ceil_div(samples * parts, kWarps); }  // blocks that share a slab
  constexpr int blocks() const { return teams() * slabs(); }
  constexpr int resident_blocks() const { return backward_blocks(output_slabs(), gate != nullptr); }
  constexpr int shared_bytes() const {
    return kBackwardStages * 2 * (1 + output_slabs()) * kThreads * kChunkBytes;
  }
};

template <class T>
struct Kernels {
  static void launch(const ForwardWork& work, void* stream);
  static void launch(const BackwardWork& work, void* stream);
};

}  // namespace fusedbn::narrowing
