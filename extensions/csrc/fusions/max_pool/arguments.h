// What the operators of max-pooling hand to their kernels. Plain C++.
#pragma once

#include "planes/tiling.h"

namespace fusedbn::planes {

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

// The layer's dy is of the pooled size, and has passed back through the activation.
struct PoolBackward : InputGradient {
  Window window;
  const uint8_t* places;
};

template <class T>
struct MaxPoolKernels {
  static void choose(const Choosing& work, void* stream);
  static void backward(const PoolBackward& work, void* stream);
};

}  // namespace fusedbn::planes
