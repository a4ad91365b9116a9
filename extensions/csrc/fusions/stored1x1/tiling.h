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

constexpr int kWarpGroup = 128;  // threads, which are a block in forward

// What stands before the convolution. Backward has a kernel for each.
enum Before { kNothing, kNorm, kGate };

// The warps that a kernel's register use lets an SM hold.
constexpr int forward_warps(int slices) { return slices == 1 ? 24 : slices == 2 ? 16 : 12; }
// Before Hopper, storing a band transposed takes a few registers more.
constexpr int backward_warps(int slices, Before before, bool from_hopper) {
  if (slices <= 2) return slices == 1 && before != kGate && from_hopper ? 20 : 16;
  return slices <= 4 && (from_hopper || before == kNothing) ? 12 : 8;
}

// With few outputs, a warp group's products would save nothing, and its warps might not all have a band.
constexpr bool warps_work_alone(int slices) { return slices <= 2; }

// A stage of forward has two slices of a tile. Their weights and coefficients are packed together.
constexpr int kForwardRows = 64, kForwardStages = 3, kStageChannels = 2 * kSliceChannels;
constexpr int kInputBytes = 2 * slice_bytes(kForwardRows);
enum Coefficient { kCenterRow, kScaleRow, kShiftRow, kCoefficientRows };
constexpr int weight_bytes(int slices) { return slice_bytes(slices * kSliceChannels); }  // for one slice
constexpr int packed_bytes(int slices) { return 2 * (weight_bytes(slices) + 512); }

constexpr int kMostBackwardRows = 64, kMostBackwardStages = 4;

// Without a gate, the whole batch counts as one sample.
struct Shape {
  int samples, positions, inputs, outputs;

  constexpr int rows() const { return samples * positions; }
  constexpr int bands() const { return (inputs + kBandChannels - 1) >> 4; }
};

// In backward, each tile lies within a sample, and a stripe takes `span` tiles in a row.
struct Tiling : conv1x1::Tiling {
  Divider by_tiles_in_sample;
  int span;
  int pitch;  // of the input's rows in backward's shared memory: odd in chunks, against bank conflicts
};

// `forced` may give the blocks `sharing` an SM. For forward, it may give the slices as `width`, and `slots`
// of 0 to stream the weights. For backward, it may give the threads, the rows as `width`, and the stages as
// `depth`.
Tiling forward_tiling(const Shape& shape, const DeviceLimits& limits, const Choice& forced = {});
Tiling backward_tiling(const Shape& shape, Before before, bool has_shortcut, const DeviceLimits& limits,
                       const Choice& forced = {});

}  // namespace fusedbn::stored1x1
