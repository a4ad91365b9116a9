// The small kernels that add up the teams' sums after a depthwise convolution, in one dimension or in two.
// `Unit` gives each unit of the build its own copy.
#pragma once

#include "fusions/depthwise/work.h"
#include "kernels/channel.cuh"
#include "kernels/reduce.cuh"

namespace fusedbn::depthwise {

constexpr int kMergingThreads = 256;

FUSEDBN_INLINE Sums<double> about(double pivot, const PivotedSums& sums) {
  const double shift = sums.pivot - pivot, first = fma(sums.count, shift, sums.first);
  return {first, fma(shift, first + sums.first, sums.second)};
}

// The threads that add up one sum of all the teams: a power of two, up to a warp.
constexpr int merging_group(int teams) {
  int group = 1;
  while (group < 32 && group * 4 < teams) group *= 2;
  return group;
}

// From the teams' sums to each channel's moments, in the form that `Forward::own_moments` has.
template <class Unit, class Tiling>
__global__ void __launch_bounds__(kMergingThreads)
    moments_kernel(const __grid_constant__ ForwardWorkOf<Tiling> work) {
  const Tiling& tiling = work.tiling;
  const int group = merging_group(tiling.teams()), index = block_index() * kMergingThreads + thread_index();
  const int channel = clamp(index >> log2_of(group), 0, tiling.channels - 1), member = index & (group - 1);
  const PivotedSums* const teams = work.partials + int64_t(channel) * tiling.teams();
  wait_for_previous_kernel();
  let_next_kernel_start();
  const double pivot = teams[0].pivot;
  Sums<double> total = {0, 0};
  for (int team = member; team < tiling.teams(); team += group) total = total + about(pivot, teams[team]);
  total = sum_over_group(total, group);
  if (index != channel * group) return;
  const Moments moments = moments_about(pivot, total, count_of(double(tiling.rows) * tiling.columns));
  store_as_row(moments, work.moments, tiling.channels, channel);
}

// Adds up the teams' sums: a group of threads for each weight, and one for each channel of the norm before.
template <class Unit, class T, class Tiling>
__global__ void __launch_bounds__(kMergingThreads)
    gradients_kernel(const __grid_constant__ BackwardWorkOf<Tiling> work, const int taps) {
  const Tiling& tiling = work.tiling;
  const int group = merging_group(tiling.teams()), channels = tiling.channels;
  const int index = (block_index() * kMergingThreads + thread_index()) >> log2_of(group);
  const int member = thread_index() & (group - 1), tap = index / channels, channel = index % channels;
  const float* const teams = work.partials + int64_t(index) * tiling.teams();
  wait_for_previous_kernel();
  let_next_kernel_start();
  Sums<double> total = {0, 0};
  for (int team = member; team < tiling.teams() && tap <= taps; team += group) {
    total =
        total + Sums<double>{teams[team], tap == taps ? teams[int64_t(channels) * tiling.teams() + team] : 0};
  }
  total = sum_over_group(total, group);
  if (member != 0) return;
  if (tap < taps) {
    store_channel<T>({static_cast<char*>(work.dweight), sizeof(T), sizeof(T)}, channel * taps + tap,
                     total.first);
  } else if (tap == taps && work.before.stats[0].data) {
    const auto loading = Channel<T, Backward>::Loading::start(work.before, work.channels, channel);
    loading.get(work.before, work.channels).finish(work.before, work.channels, channel, true, total);
  }
}

template <class Tiling>
LaunchShape merging_shape(const Tiling& tiling, int sums) {
  const int64_t threads = int64_t(sums) * tiling.channels * merging_group(tiling.teams());
  return {int(ceil_div(threads, kMergingThreads)), kMergingThreads, 0, 1, false};
}

template <class Unit, class Tiling>
void merge_moments(const ForwardWorkOf<Tiling>& work, void* stream) {
  launch<moments_kernel<Unit, Tiling>>(merging_shape(work.tiling, 1), stream, work);
}

template <class Unit, class T, class Tiling>
void merge_gradients(const BackwardWorkOf<Tiling>& work, int taps, void* stream) {
  launch<gradients_kernel<Unit, T, Tiling>>(merging_shape(work.tiling, taps + 1), stream, work, taps);
}

}  // namespace fusedbn::depthwise
