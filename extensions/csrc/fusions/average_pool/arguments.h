// What the operator of average pooling hands to its kernel. Plain C++.
#pragma once

#include "planes/tiling.h"

namespace fusedbn::planes {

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
struct AveragePoolKernels {
  static void average(const Averaging& work, void* stream);
};

}  // namespace fusedbn::planes
