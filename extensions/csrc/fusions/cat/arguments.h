// What the operator that finishes the gradient of a part of several `cat`s hands to its kernel. Plain C++.
#pragma once

#include "plan.h"

namespace fusedbn::cat {

constexpr int kThreads = 256, kBlocksOnAnSm = 4, kMaxReaders = 64;
constexpr int kBlockChunks = 8, kBlockChannels = 8 * kBlockChunks;  // at most, of each row

// A norm's second step is dx = scale * g + offset + slope * (x - center).
enum StepRow { kScale, kOffset, kSlope, kCenter, kStepRows };

struct Reader {
  const void* g;
  const float* step;
  int64_t pitch;  // of the step's rows
};

struct SecondSteps {
  const void* x;
  const void* plain;     // null, or a gradient that is added as it is
  uint32_t plain_pitch;  // from row to row, in bytes
  void* dx;              // the sum of that and the readers' steps
  int rows, chunks, readers;
  int width, stripes, blocks;  // a block's chunks of each row, the blocks across a row, and those along one
  Reader of[kMaxReaders];

  constexpr int shared_bytes() const { return (readers + 3) * kBlockChannels * sizeof(float); }
};

template <class T>
void launch_second_steps(const SecondSteps& work, void* stream);

}  // namespace fusedbn::cat
