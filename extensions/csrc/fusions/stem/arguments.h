// What the operators of a network's first convolution hand to its kernels. Plain C++.
#pragma once

#include "plan.h"

namespace fusedbn::stem {

constexpr int kThreads = 256, kPositionsInBlock = 1024;

// Each position of the result holds one window of the image, with the channels last, and then zeros.
struct Patches {
  const void* image;
  bool is_float32;     // then it is rounded as it is read
  int64_t strides[4];  // of the image
  int channels, plane[2], window[2], step[2], padding[2];
  void* result;
  int samples, rows, columns, chunks;  // the last of each position
  int rows_in_block;
  Divider by_columns;
};

constexpr int kWindow = 4, kTaps = kWindow * kWindow, kBlockOutputs = 64;

// A tile is a few rows of the result, and some of its columns.
constexpr int kForwardRows = 4, kBackwardRows = 2, kMostColumns = 112;
constexpr int kHalfRowBytes = (kMostColumns + kWindow) * kChunkBytes;  // of the input in shared memory
constexpr int kForwardStageBytes = (kForwardRows + kWindow - 1) * 2 * kHalfRowBytes;
constexpr int kBackwardInputBytes = (kBackwardRows + kWindow - 1) * 2 * kHalfRowBytes;
constexpr int kBackwardStageBytes = kBackwardInputBytes + kBackwardRows * kMostColumns * 2 * kBlockOutputs;

// Of 16 input channels, with no padding. All its tensors are channels-last.
struct Convolution {
  const void *input, *weight;
  void* result;                              // or in backward its gradient
  int samples, rows, columns, outputs;       // of the result
  int tile_columns, tiles, stripes, stages;  // The blocks of a stripe take the same tiles.
  Divider by_tiles_across, by_tiles_down;
  Sums<double>* moment_parts;  // [outputs, stripes, kForwardRows], or null
  float* weight_parts;         // [stripes, kBackwardRows, the weight's elements]

  LaunchShape launch_shape(int stage_bytes) const {
    return {stripes * int(ceil_div(outputs, kBlockOutputs)), kThreads, stages * stage_bytes, 1, false};
  }
};

template <class T>
struct Kernels {
  static void patches(const Patches& work, void* stream);
  static void forward(const Convolution& work, double* moments, void* stream);
  static void weight_gradient(const Convolution& work, void* stream);
};

}  // namespace fusedbn::stem
