// How the kernels of a stored 1x1 convolution cut up their work, in the words of conv1x1/tiling.h.
//
// In forward, a block takes a few slices of the outputs, and each of its warps one group of a tile, a slice
// of the input at a time. In backward, a block takes all the outputs, and each warp one band of the input.
#pragma once

#include "fusions/conv1x1/tiling.h"

namespace fusedbn::stored1x1 {

using conv1x1::kBandChannels, conv1x1::kBandRows, conv1x1::kGroupRows, conv1x1::kSliceChannels,
    conv1x1::slice_bytes;

// The kernels are compiled for these numbers of the outputs' slices. Backward keeps its band of the weight,
// and of the weight's gradient, in registers, which leaves the widest none for a norm.
constexpr int kSlices[] = {1, 2, 3, 4, 6, 8};
constexpr int kMostForwardSlices = 4, kMostNormalizedSlices = 6;

// The warps that a kernel's register use lets an SM hold.
constexpr int forward_warps(int slices) { return slices == 1 ? 24 : 16; }
constexpr int backward_warps(int slices) { return slices <= 2 ? 16 : slices <= 4 ? 12 : 8; }
constexpr int kMostForwardThreads = 256;

// In forward's shared memory, the weights for one slice of the input, and then that slice's coefficients.
enum Coefficient { kCenterRow, kScaleRow, kShiftRow, kCoefficientRows };
constexpr int weight_bytes(int slices) { return slice_bytes(slices * kSliceChannels); }
constexpr int packed_bytes(int slices) { return weight_bytes(slices) + 512; }

// Without a gate, the whole batch counts as one sample.
struct Shape {
  int samples, positions, inputs, outputs;

  constexpr int rows() const { return samples * positions; }
  constexpr int input_slices() const { return (inputs + kSliceChannels - 1) >> 5; }
};

// In backward, each tile lies within a sample, and a stripe takes `span` tiles in a row.
struct Tiling : conv1x1::Tiling {
  Divider by_tiles_in_sample;
  int span;
};

// `forced` may give the threads, the blocks `sharing` an SM, the stages as `depth`, and as `width` forward's
// slices or the rows of backward's tiles. `slots` of 0 makes forward stream its weights.
Tiling forward_tiling(const Shape& shape, const DeviceLimits& limits, const Choice& forced = {});
Tiling backward_tiling(const Shape& shape, bool has_shortcut, const DeviceLimits& limits,
                       const Choice& forced = {});

}  // namespace fusedbn::stored1x1
