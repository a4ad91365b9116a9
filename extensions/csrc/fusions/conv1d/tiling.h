// How the 1-D kernels divide their work, and what they are given. Plain C++.
//
// Both directions compute a *result* from windows of a *source*: z from x in forward, and dx from dz in
// backward. Each plane is cut into *slots*, which follow the aligned chunks of the result. Its last few slots
// hold only the source that the others' windows reach. Slots are counted through the whole batch. A block
// takes one *part* of one channel's slots, in steps of one slot for each thread.
//
// A 1x1 convolution is one matrix product of *packed* tensors. These have a row for each channel, in which
// each sample's plane is filled up with zeros to whole strips. The kernels around it have a window of 1.
#pragma once

#include "fusions/depthwise/work.h"

namespace fusedbn::conv1d {

constexpr int kThreads = 128, kWarps = kThreads / 32;
constexpr int kStrip = 8;  // the positions of the input in a slot, and the taps that are taken together
// Each weight's gradient takes a register, so there is a kernel for windows of up to each of these sizes.
constexpr int kWindows[] = {31, 63, 95}, kMaxWindow = 95;

constexpr int kResidentPackingBlocks = 8;

constexpr int resident_blocks(bool backward, int window, int element_bytes) {
  return !backward ? 6 : window <= kWindows[0] && element_bytes == 2 ? 4 : window <= kWindows[1] ? 3 : 2;
}

constexpr int packed_length(int length) { return (length + kStrip - 1) / kStrip * kStrip; }

struct Shape {
  int samples, channels;
  int input, output, padding, window, stride;
};

struct Tiling {
  int channels, rows, columns;  // of the result: a row is a sample's plane
  int source_columns, window, stride;
  int lead;     // from the start of a position's window to that position, at a stride of 1
  int width;    // the positions of the result in a slot
  int advance;  // the slots whose result a step computes
  int slots, slots_in_part, parts;
  int64_t elements, source_elements;
  Divider by_slots_in_row, by_channels;

  constexpr int teams() const { return parts * kWarps; }  // Each warp gives its own sums.
};

// An SM holds `resident` blocks. `forced` may give the `slots` that a thread takes.
Tiling make_tiling(const Shape& shape, bool backward, int resident, const DeviceLimits& limits,
                   const Choice& forced);

using ForwardWork = depthwise::ForwardWorkOf<Tiling>;
using BackwardWork = depthwise::BackwardWorkOf<Tiling>;

struct PackingWork {
  Tiling tiling;
  const void* tensor;
  const void* stats;  // null, or those of a norm that is applied to it
  Activation activation;
  Backward layer;  // With its `x`, the tensor is this norm's dy, and its dx is packed.
};

template <class T>
struct Kernels {
  static void launch(const ForwardWork& work, void* stream);
  static void launch(const BackwardWork& work, void* stream);

  static void pack(const PackingWork& work, void* packed, void* stream)
    requires(sizeof(T) == 2);
  static void unpack(const ForwardWork& work, void* packed, void* stream)
    requires(sizeof(T) == 2);
  static void unpack(const BackwardWork& work, void* packed, void* stream)
    requires(sizeof(T) == 2);
};

}  // namespace fusedbn::conv1d
