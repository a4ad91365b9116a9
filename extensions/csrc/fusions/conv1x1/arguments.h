// What the operator hands to the kernels of a 1x1 convolution with BatchNorm. Plain C++.
#pragma once

#include "fusions/conv1x1/tiling.h"
#include "kernels/arguments.h"

namespace fusedbn::conv1x1 {

// The input as a matrix. Its rows may lie anywhere, as in the view that a strided convolution reads.
struct Input {
  static constexpr int kDimensions = 4;  // that number the rows, the fastest first

  const char* data;
  uint32_t pitch;  // from row to row if they are evenly spaced, else 0
  Divider by_size[kDimensions - 1];
  int64_t strides[kDimensions];  // in bytes
};

// z = input * weight^T, which is never stored.
struct Product {
  Shape shape;
  Input input;
  const void* weight;   // contiguous
  bool float32_weight;  // then it is rounded as it is read, as autocast would round it
  Plan channels;        // what the layer's per-channel step reads: the number of channels and their count
  // If the shape normalises: the coefficients and the activation of the norm before the input.
  const float* input_stats;
  Activation input_activation;
};

// Without partials it takes no moments, and without y it stops after them.
struct ForwardWork {
  Product product;
  Forward layer;
  Tiling moments, output;
  Sums<double>* partials;  // for each channel, those of every stripe
};

struct BackwardWork {
  Product product;
  Backward layer;  // dx is the input's gradient, and dresidual the gradient before the activation
  Tiling sums, input_gradient;
  // The sums of each stripe and of all. Both are null if no gradient needs them, and the first if an earlier
  // call has taken them.
  float *partials, *totals;
  char* packed;  // null without dx
  void* dweight;
  // What the second pass reads: dy, or with a mask, a residual or a second dy the filtered gradient that the
  // first wrote.
  const void* gradient;
  bool filters_again;
  // For a synchronised norm, whose first call stops after the sums: this rank's moments, and room for the
  // input's pivots.
  const double* own_moments;
  void* pivots;

  // The rows of the sums: the outputs, then for the covariance the inputs.
  constexpr int sums_rows() const {
    return product.shape.outputs + (product.shape.covariance ? product.shape.inputs : 0);
  }
};

template <class T, int Depth>
void launch_kernels(const ForwardWork& work, void* stream);
template <class T, int Depth>
void launch_kernels(const BackwardWork& work, void* stream);

}  // namespace fusedbn::conv1x1
