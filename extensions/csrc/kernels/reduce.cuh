// Adding sums up across threads, always in the same order, so that results repeat bit for bit.
#pragma once

#include "kernels/chunk.cuh"

namespace fusedbn {

FUSEDBN_INLINE TwoFloat<double> shuffle_xor(TwoFloat<double> value, int lanes) {
  return {shuffle_xor(value.high, lanes), shuffle_xor(value.low, lanes)};
}

// One member's share of `values[0, count)`, among the `group` members that add them up.
template <class S>
FUSEDBN_INLINE S sum_share(const S* values, int count, int member, int group) {
  constexpr int kBatch = 128 / sizeof(S);  // loads in flight
  S total = {0, 0};
  FUSEDBN_NO_UNROLL
  for (int first = member; first < count; first += kBatch * group) {
    S batch[kBatch];
    FUSEDBN_UNROLL
    for (int i = 0; i < kBatch; ++i)
      batch[i] = first + i * group < count ? values[first + i * group] : S{0, 0};
    FUSEDBN_UNROLL
    for (int i = kBatch - 1; i > 0; --i) batch[(i - 1) / 2] = batch[(i - 1) / 2] + batch[i];  // as a tree
    total = total + batch[0];
  }
  return total;
}

// Over each run of `group` neighbouring threads: a power of two up to a warp. The whole warp must call it.
template <class S>
FUSEDBN_INLINE S sum_over_group(S share, int group) {
  for (int lanes = group / 2; lanes > 0; lanes /= 2) {
    share = share + S{shuffle_xor(share.first, lanes), shuffle_xor(share.second, lanes)};
  }
  return share;
}

// The block's total of column `thread_index() / group`, from each thread's `sums_of(lane)`.
template <class S, class Walker, class SumsOf>
FUSEDBN_INLINE S sum_over_block(const Walker& walker, int group, S* scratch, SumsOf sums_of) {
  constexpr int kRound = Walker::kChannels < kLanesPerRound ? Walker::kChannels : kLanesPerRound;
  const int pitch = walker.rows | 1;  // odd, against bank conflicts
  const int thread = recomputed(thread_index()), column = thread >> log2_of(group),
            member = thread & (group - 1);
  S share = {0, 0};
  FUSEDBN_UNROLL
  for (int first_lane = 0; first_lane < Walker::kChannels; first_lane += kRound) {
    if (first_lane > 0) block_barrier();
    if (walker.row < walker.rows) {
      FUSEDBN_UNROLL
      for (int lane = 0; lane < kRound; ++lane) {
        scratch[(lane * walker.width() + walker.position) * pitch + walker.row] = sums_of(first_lane + lane);
      }
    }
    block_barrier();
    const int in_round = column - first_lane * walker.width();
    if (in_round >= 0 && in_round < kRound * walker.width()) {
      share = sum_share(scratch + in_round * pitch, walker.rows, member, group);
    }
  }
  const bool warp_has_column = thread / 32 * 32 < Walker::kChannels * walker.width() * group;
  return warp_has_column ? sum_over_group(share, group) : share;
}

}  // namespace fusedbn
