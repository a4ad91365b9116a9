// What the operator that rearranges a network's input hands to its kernel. Plain C++.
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

template <class T>
void launch_patches(const Patches& work, void* stream);

}  // namespace fusedbn::stem
