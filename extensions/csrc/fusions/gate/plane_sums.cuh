// Adds the threads' sums up for each sample and channel, always in the same order.
//
// `Sink` has the number of sums, and stores the finished ones.
#pragma once

#include <algorithm>

#include "fusions/gate/arguments.h"
#include "planes/place.cuh"

namespace fusedbn::planes {

template <class T, class Sink>
constexpr int kSumsBytes = std::max<int>(kRingBytes, Sink::kSums * kThreads * sizeof(Values<T>));

template <class T, class Sink>
FUSEDBN_INLINE void sum_over_part(const PlaneWork& work, const Place& place,
                                  const Values<T> (&sums)[Sink::kSums]) {
  const Tiling& tiling = work.tiling;
  block_barrier();  // the rings become scratch memory
  FUSEDBN_UNROLL
  for (int sum = 0; sum < Sink::kSums; ++sum) {
    reinterpret_cast<AlignedValues<T>*>(shared_memory())[sum * kThreads + thread_index()].values = sums[sum];
  }
  block_barrier();
  const int columns = tiling.width * kLanes<T>;
  FUSEDBN_NO_UNROLL
  for (int index = thread_index(); index < Sink::kSums * columns; index += kThreads) {
    const int sum = divide(index / kLanes<T>, tiling.by_width), column = index - sum * columns;
    const int channel = place.first_column * kLanes<T> + column;
    if (channel >= tiling.channels) continue;
    const Real<T>* const terms =
        reinterpret_cast<const Real<T>*>(shared_memory()) + sum * kThreads * kLanes<T> + column;
    Real<T> total = 0;
    for (int row = 0; row < tiling.rows; ++row) total += terms[row * columns];
    if (tiling.parts() == 1) {
      Sink::store(work, place.sample, sum, channel, total);
    } else {
      const int64_t row = (int64_t(place.sample) * Sink::kSums + sum) * tiling.parts() + place.part;
      static_cast<Real<T>*>(work.partials)[row * tiling.channels + channel] = total;
    }
  }
}

// A thread for each sample, sum and channel.
template <class T, class Sink>
__global__ void __launch_bounds__(kThreads) sum_over_parts_kernel(const __grid_constant__ PlaneWork work) {
  const Tiling& tiling = work.tiling;
  const int64_t index = int64_t(block_index()) * kThreads + thread_index(), row = index / tiling.channels;
  const int channel = int(index - row * tiling.channels);
  wait_for_previous_kernel();
  if (row >= int64_t(tiling.samples) * Sink::kSums) return;
  const Real<T>* const terms =
      static_cast<const Real<T>*>(work.partials) + row * tiling.parts() * tiling.channels + channel;
  double total = 0;
  for (int64_t part = 0; part < tiling.parts(); ++part) total += terms[part * tiling.channels];
  Sink::store(work, int(row / Sink::kSums), int(row % Sink::kSums), channel, Real<T>(total));
}

template <class T, auto Kernel, class Sink>
void launch_sums(const PlaneWork& work, void* stream) {
  const Tiling& tiling = work.tiling;
  launch_blocks<Kernel>(tiling.blocks(), kSumsBytes<T, Sink>, work, stream);
  if (tiling.parts() == 1) return;
  const int64_t totals = int64_t(tiling.samples) * Sink::kSums * tiling.channels;
  launch_blocks<sum_over_parts_kernel<T, Sink>>(ceil_div(totals, kThreads), 0, work, stream);
}

}  // namespace fusedbn::planes
