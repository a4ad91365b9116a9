// What the operator that finishes the gradient of a part of several `cat`s hands to its kernel. Plain C++.
#pragma once

#include "kernels/arguments.h"
#include "plan.h"

namespace fusedbn::cat {

constexpr int kThreads = 256, kBlocksOnAnSm = 4, kMaxReaders = 64;
constexpr int kBlockChunks = 8, kBlockChannels = 8 * kBlockChunks;  // at most, of each row

// A norm's second step is dx = scale * g + offset + slope * (x - center).
struct Reader {
  const void* g;
  const float* stats;  // the norm's coefficients
  const double* sums;  // of g and of g (x - mean). Without them, the statistics are fixed.
  int stats_pitch, sums_pitch;
};

struct Line {
  double offset, slope;
};

struct SecondSteps {
  const void* x;
  const void* plain;     // null, or a gradient that is added as it is
  uint32_t plain_pitch;  // from row to row, in bytes
  void* dx;              // the sum of that and the readers' steps
  int rows, chunks, readers;
  int width, stripes, blocks;  // a block's chunks of each row, the blocks across a row, and those along one
  double share;                // of a row in a mean
  const float* center;         // the mean of any reader that has sums
  Reader of[kMaxReaders];

  constexpr int shared_bytes() const {
    return kThreads * sizeof(Line) + (readers + 3) * kBlockChannels * sizeof(float);
  }
};

template <class T>
void launch_second_steps(const SecondSteps& work, void* stream);

}  // namespace fusedbn::cat
