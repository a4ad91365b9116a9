// Which chunks a thread takes, step by step, in each of the two memory layouts.
//
// A block's threads form rows of `width` threads. The block's columns are numbered lane by lane: column
// `lane * width + position`.
#pragma once

#include "kernels/chunk.cuh"

namespace fusedbn {

FUSEDBN_INLINE int steps_from(int64_t start, int stride, int64_t items) {
  if (start >= items) return 0;
  const int64_t last = items - start - 1;
  return 1 + (last >> 32 ? int(last / stride) : int(uint32_t(last) / uint32_t(stride)));
}

// (N, C, plane): a stripe is one channel, and all lanes of a chunk belong to it. A plane may start and end
// inside a chunk.
template <class T>
struct PlanarWalker {
  static constexpr bool kPlanar = true;
  static constexpr int kChannels = 1;  // per thread
  const Plan& plan;
  int channel, position, row, rows, steps;
  uint32_t start, stride;

  FUSEDBN_INLINE PlanarWalker(const Plan& launch_plan, int stripe, int rank) : plan(launch_plan) {
    channel = stripe;
    position = 0;
    row = thread_index();
    rows = plan.threads;
    start = rank * rows + row;
    stride = plan.team * rows;
    steps = stripe < plan.stripes ? steps_from(start, stride, plan.items) : 0;
  }

  FUSEDBN_INLINE int width() const { return 1; }
  // The column of the whole matrix that a column of the block is, or -1.
  FUSEDBN_INLINE int matrix_column(int column) const { return column == 0 && channel < plan.stripes ? channel : -1; }

  FUSEDBN_INLINE Item item(int step) const {
    const uint32_t index = start + step * stride;
    const Divider& by = plan.chunks_per_plane;
    const uint32_t sample = (multiply_high(index, by.multiplier) + index) >> by.shift;
    const uint32_t chunk = index - sample * by.divisor;
    const int64_t plane_start = sample * (plan.plane * plan.channels) + channel * plan.plane;
    const int64_t mask_index = channel * plan.items + index;
    if ((plan.plane & (kLanes<T> - 1)) == 0) {
      return {plane_start + int64_t(chunk) * kLanes<T>, 0, kLanes<T>, mask_index};
    }
    const int lead = int(plane_start) & (kLanes<T> - 1);
    const int64_t within = int64_t(chunk) * kLanes<T> - lead;
    const int end = int(clamp<int64_t>(plan.plane - within, 0, kLanes<T>));
    return {plane_start + within, chunk == 0 ? lead : 0, end, mask_index};
  }
};

// (rows, C): a stripe is `width` chunks across, and each lane of a thread stays in one channel. Where C does
// not fill whole chunks, several rows are walked as one, and the last such row may end early.
template <class T>
struct InterleavedWalker {
  static constexpr bool kPlanar = false;
  static constexpr int kChannels = kLanes<T>;
  const Plan& plan;
  int first_column, position, row, rows, steps;
  int last_end;
  int64_t start, stride;  // in elements

  FUSEDBN_INLINE InterleavedWalker(const Plan& launch_plan, int stripe, int rank) : plan(launch_plan) {
    first_column = stripe * plan.width * kLanes<T>;
    row = thread_index() / plan.width;
    position = thread_index() - row * plan.width;
    rows = plan.threads / plan.width;
    const int column = first_column + position * kLanes<T>;
    const int64_t first_row = rank * rows + row;
    start = first_row * plan.columns + column;
    stride = int64_t(plan.team * rows) * plan.columns;
    steps = row < rows && column < plan.columns ? steps_from(first_row, plan.team * rows, plan.items) : 0;
    if (steps > 0 && start + (steps - 1) * stride >= plan.elements) --steps;
    last_end = int(clamp<int64_t>(plan.elements - (start + (steps - 1) * stride), 0, kLanes<T>));
  }

  FUSEDBN_INLINE int width() const { return plan.width; }
  FUSEDBN_INLINE int matrix_column(int column) const {
    const int lane = column / plan.width;
    const int in_matrix = first_column + (column - lane * plan.width) * kLanes<T> + lane;
    return lane < kLanes<T> && in_matrix < plan.columns ? in_matrix : -1;
  }

  FUSEDBN_INLINE Item item(int step) const {
    const int64_t offset = start + step * stride;
    return {offset, 0, step == steps - 1 ? last_end : kLanes<T>, int64_t(uint64_t(offset) / kLanes<T>)};
  }
};

}  // namespace fusedbn
