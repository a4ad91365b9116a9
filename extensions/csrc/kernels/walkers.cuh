// Which chunks a thread takes, step by step, in each of the two memory layouts.
//
// A block's threads form rows of `width` threads. The block's columns are numbered lane by lane: column
// `lane * width + position`. `item<false>` is the cheaper form for a plan whose chunks are all whole.
#pragma once

#include "kernels/chunk.cuh"

namespace fusedbn {

FUSEDBN_INLINE int steps_between(uint32_t start, uint32_t end, const Plan& plan) {
  return start < end ? int(divide(end - start - 1, plan.by_team_rows)) + 1 : 0;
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
    row = recomputed(thread_index());
    rows = plan.threads;
    start = rank * rows + row;
    stride = plan.team * rows;
    steps = stripe < plan.stripes ? steps_between(start, uint32_t(plan.items), plan) : 0;
  }

  FUSEDBN_INLINE int width() const { return 1; }
  // The column of the whole matrix that a column of the block is, or -1.
  FUSEDBN_INLINE int matrix_column(int column) const {
    return column == 0 && channel < plan.stripes ? channel : -1;
  }

  template <bool Ragged>
  FUSEDBN_INLINE Item item(int step) const {
    const Divider& by = plan.by_chunks_per_plane;
    const uint32_t index = start + step * stride;
    const uint32_t sample = divide(index, by);
    const uint32_t within = index - sample * by.divisor, plane = sample * plan.channels + channel;
    const uint32_t mask_index = channel * uint32_t(plan.items) + index;
    if constexpr (!Ragged) return {plane * by.divisor + within, 0, kLanes<T>, mask_index};
    const uint64_t plane_start = uint64_t(plane) * uint64_t(plan.plane);
    const int lead = int(plane_start % kLanes<T>);
    // Only a plane's last two chunks can end early.
    const int last_end = int(uint32_t(plan.plane) - (by.divisor - 1) * kLanes<T>) + lead;
    const int to_last = int(by.divisor - 1 - within);
    const int end = to_last > 1 ? kLanes<T> : clamp(last_end + to_last * kLanes<T>, 0, kLanes<T>);
    const uint32_t chunk = uint32_t(plane_start / kLanes<T>) + within;
    return {chunk, within == 0 ? lead : 0, end, mask_index, chunk >= plan.whole_chunks};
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
  uint32_t start, stride;  // in chunks

  FUSEDBN_INLINE InterleavedWalker(const Plan& launch_plan, int stripe, int rank) : plan(launch_plan) {
    first_column = stripe * plan.width * kLanes<T>;
    const unsigned thread = recomputed(thread_index());
    row = divide(thread, plan.by_width);
    position = thread - row * plan.width;
    rows = plan.rows;
    const int column = first_column + position * kLanes<T>;
    const uint32_t first_row = rank * rows + row, across = uint32_t(plan.columns) / kLanes<T>;
    const uint32_t position_across = uint32_t(column) / kLanes<T>;
    start = first_row * across + position_across;
    stride = plan.team * rows * across;
    const uint32_t end_row = uint32_t(plan.items) - (position_across >= plan.chunks_in_last_row);
    steps = row < rows && column < plan.columns ? steps_between(first_row, end_row, plan) : 0;
  }

  FUSEDBN_INLINE int width() const { return plan.width; }
  FUSEDBN_INLINE int matrix_column(int column) const {
    const int lane = divide(column, plan.by_width);
    const int in_matrix = first_column + (column - lane * plan.width) * kLanes<T> + lane;
    return lane < kLanes<T> && in_matrix < plan.columns ? in_matrix : -1;
  }

  template <bool Ragged>
  FUSEDBN_INLINE Item item(int step) const {
    const uint32_t chunk = start + step * stride;
    const bool cut = Ragged && chunk == plan.whole_chunks;
    return {chunk, 0, cut ? int(uint64_t(plan.elements) % kLanes<T>) : kLanes<T>, chunk, cut};
  }
};

}  // namespace fusedbn
