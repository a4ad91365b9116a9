// The small launch after backward, which adds up the stripes' sums, always in the same order.
#pragma once

#include "fusions/stored1x1/backward.cuh"

namespace fusedbn::stored1x1 {

// The threads that add up one fragment of the weight's gradient. At least two neighbours read together.
constexpr int merging_members(const Tiling& tiling) {
  int members = 1;
  while (members < kMergeThreads / 2 && 8 * members < tiling.stripes) members *= 2;
  return members;
}

constexpr int weight_blocks(const BackwardWork& work) {
  return work.weight_sums() / 4 * merging_members(work.tiling) / kMergeThreads;
}

constexpr int norm_blocks(const BackwardWork& work) {
  return work.stats ? int(ceil_div(int64_t(work.shape.inputs) * (work.gate ? work.shape.samples : 32),
                                   kMergeThreads))
                    : 0;
}

template <class T, int Slices>
FUSEDBN_INLINE void merge_weights(const BackwardWork& work, int block) {
  constexpr int kBatch = 8;  // loads in flight
  const int members = merging_members(work.tiling), across = kMergeThreads >> log2_of(members),
            stripes = work.tiling.stripes;
  const int member = thread_index() >> log2_of(across),
            index = block * across + (thread_index() & (across - 1));
  const Fragment* const fragments = reinterpret_cast<const Fragment*>(work.partial_weights) + index;
  const int64_t pitch = work.weight_sums() / 4;
  double sums[4] = {};
  FUSEDBN_NO_UNROLL
  for (int first = member; first < stripes; first += kBatch * members) {
    Fragment batch[kBatch];
    FUSEDBN_UNROLL
    for (int i = 0; i < kBatch; ++i)
      batch[i] = first + i * members < stripes ? fragments[(first + i * members) * pitch] : Fragment{};
    FUSEDBN_UNROLL
    for (int i = 0; i < 4 * kBatch; ++i) sums[i % 4] += batch[i / 4].sums[i % 4];
  }
  double* const warps = reinterpret_cast<double*>(shared_memory()) + thread_index();
  FUSEDBN_UNROLL
  for (int i = 0; i < 4; ++i) {
    for (int lanes = across; lanes < 32; lanes *= 2) sums[i] += shuffle_xor(sums[i], lanes);
    warps[i * kMergeThreads] = sums[i];
  }
  block_barrier();
  if (member > 0) return;
  const int step = across < 32 ? 32 : across;
  const Lane owner(index);
  const int band = index / (128 * Slices), first_output = index / 32 % (4 * Slices) * 8 + 2 * owner.chunk;
  FUSEDBN_UNROLL
  for (int i = 0; i < 4; ++i) {
    for (int other = step; other < kMergeThreads; other += step) sums[i] += warps[i * kMergeThreads + other];
    const int input = band * kBandChannels + owner.row + 8 * (i / 2), output = first_output + i % 2;
    if (input < work.shape.inputs && output < work.shape.outputs)
      store_channel<T>(work.dweight, output * work.shape.inputs + input, sums[i]);
  }
}

FUSEDBN_INLINE float partial_sum(const BackwardWork& work, int64_t row, int sum, int channel) {
  return work.partial_sums[(row * kPlaneSums + sum) * work.shape.inputs + channel];
}

// A warp finishes one channel, as the layer does.
template <class T>
FUSEDBN_INLINE void finish_norm(const BackwardWork& work, int channel) {
  if (channel >= work.shape.inputs) return;
  const auto loading = Channel<T, Backward>::Loading::start(work.layer, work.channels, channel);
  Sums<double> total = {0, 0};
  for (int stripe = Lane().index; stripe < work.tiling.stripes; stripe += 32) {
    total = total + Sums<double>{partial_sum(work, stripe, planes::kGatedSum, channel),
                                 partial_sum(work, stripe, planes::kGatedDot, channel)};
  }
  total = sum_over_group(total, 32);
  if (Lane().index == 0)
    loading.get(work.layer, work.channels).finish(work.layer, work.channels, channel, true, total);
}

template <class T>
FUSEDBN_INLINE void merge_plane(const BackwardWork& work, int plane) {
  const int sample = plane / work.shape.inputs, channel = plane % work.shape.inputs;
  if (sample >= work.shape.samples) return;
  const int tiles = work.tiling.by_tiles_in_sample.divisor,
            last = ((sample + 1) * tiles - 1) / work.tiling.span;
  double totals[kPlaneSums] = {};
  for (int stripe = sample * tiles / work.tiling.span; stripe <= last; ++stripe) {
    FUSEDBN_UNROLL
    for (int sum = 0; sum < kPlaneSums; ++sum)
      totals[sum] += partial_sum(work, stripe + sample, sum, channel);
  }
  store_channel<T>({static_cast<char*>(work.dgate), sizeof(T), sizeof(T)}, plane, totals[planes::kGate]);
  const float gate = to_real(static_cast<const T*>(work.gate)[plane]);
  FUSEDBN_UNROLL
  for (int sum = 0; sum < kPlaneSums; ++sum) {
    work.plane_sums[(int64_t(sample) * kPlaneSums + sum) * work.shape.inputs + channel] =
        planes::as_kept(sum, float(totals[sum]), gate);
  }
}

// The norm's blocks come first, since they take longest.
template <class T, int Slices>
__global__ void __launch_bounds__(kMergeThreads) merge_kernel(const __grid_constant__ BackwardWork work) {
  const int thread = block_index() * kMergeThreads + thread_index(),
            for_norm = norm_blocks(work) * kMergeThreads;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (thread >= for_norm) return merge_weights<T, Slices>(work, block_index() - norm_blocks(work));
  if constexpr (Slices <= kMostNormalizedSlices)
    work.gate ? merge_plane<T>(work, thread) : finish_norm<T>(work, thread >> 5);
}

}  // namespace fusedbn::stored1x1
