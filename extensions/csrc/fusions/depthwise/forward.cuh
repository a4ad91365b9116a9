// A depthwise convolution that normalises and activates as it loads, and takes moments as it stores.
#pragma once

#include "fusions/depthwise/merge.cuh"
#include "fusions/depthwise/walk.cuh"

namespace fusedbn::depthwise {

// Each thread sums about the first value that it sees, so that little cancels in float32.
template <class T>
struct ThreadMoments {
  int count = 0;  // of strips, and in the end of values
  Word<T> pivot = {}, first = {}, second = {};

  // Joins the block's groups in float64.
  template <class Walk>
  FUSEDBN_INLINE void store(const Walk& walk, PivotedSums* partials) const {
    ThreadMoments* const threads = reinterpret_cast<ThreadMoments*>(table_row(Walk::kScratch));
    threads[thread_index()] = *this;
    block_barrier();
    walk.each_channel([&](int place, int channel) {
      const int word = place / kInWord<T>, lane = place % kInWord<T>;
      PivotedSums total = {0, threads[word].pivot[lane]};
      for (int thread = word; thread < walk.tiling.threads; thread += kWords) {
        const ThreadMoments& own = threads[thread];
        const auto sums =
            about(total.pivot, {double(own.count), own.pivot[lane], own.first[lane], own.second[lane]});
        total = {total.count + own.count, total.pivot, total.first + sums.first, total.second + sums.second};
      }
      partials[int64_t(channel) * walk.tiling.teams() + walk.team] = total;
    });
  }
};

template <class T>
FUSEDBN_INLINE void normalize_rows(const Ring& ring, RowRange rows, const Activation& activation) {
  Values<T> center = table_chunk<T>(kCenterBefore), scale = table_chunk<T>(kScaleBefore),
            shift = table_chunk<T>(kShiftBefore);
  with_kind<kIdentity>(activation.kind, [&](auto kind) {
    ring.each_chunk(rows, [&](int, Chunk* chunk, uint64_t) {
      Values<T> x(*chunk);
      FUSEDBN_UNROLL
      for (int lane = 0; lane < kLanes<T>; ++lane)
        x[lane] = fma(scale[lane], x[lane] - center[lane], shift[lane]);
      *chunk = activated_and_rounded<T, kind.value>(x, activation);
    });
  });
}

template <class T, int Window, int Stride>
__global__ void __launch_bounds__(kThreads, 2) forward_kernel(const __grid_constant__ ForwardWork work) {
  using Forwards = Walk<T, Window, Stride, false>;
  constexpr int kStrip = Forwards::kStrip;
  const Forwards walk(work.tiling);
  const Ring source = walk.source_ring();
  constexpr int kHeld = Forwards::kTaps * kInWord<T> <= 50 ? Forwards::kTaps : 0;  // weights in registers
  Word<T> held[kHeld + 1];
  ThreadMoments<T> moments;
  Word<T> bias = {};
  uint32_t pivot = 0;

  const auto copy = [&](RowRange rows, RowRange) {
    source.each_chunk(rows, [&](int, Chunk* chunk, uint64_t offset) { copy_chunk(chunk, work.x, offset); });
  };
  const auto fill_table = [&] {
    walk.load_weights(work.weight);
    if (work.stats) walk.load_norm_before(work.stats);
    if (work.bias && walk.channel() < work.tiling.channels)
      bias = Word<T>::at(static_cast<const char*>(work.bias) + walk.channel() * sizeof(T));
    block_barrier();
    FUSEDBN_UNROLL
    for (int tap = 0; tap < kHeld; ++tap) held[tap] = table_word<T>(kTableRows + tap);
  };
  const auto prepare = [&](RowRange rows) {
    if (work.stats) normalize_rows<T>(source, rows, work.activation);
  };
  walk.run(copy, fill_table, prepare, [&](int row) {
    Word<T> z[kStrip];
    FUSEDBN_UNROLL
    for (int place = 0; place < kStrip; ++place) z[place] = bias;
    walk.each_source_row(source, row, [&](int i, const char* words) {
      Word<T> y[Forwards::kSpan];
      FUSEDBN_UNROLL
      for (int place = 0; place < Forwards::kSpan; ++place)
        y[place] = Word<T>::at(words + place * kStripeBytes);
      FUSEDBN_UNROLL
      for (int j = 0; j < Window; ++j) {
        const int tap = i * Window + j;
        const Word<T> weight = tap < kHeld ? held[tap] : table_word<T>(kTableRows + tap);
        FUSEDBN_UNROLL
        for (int place = 0; place < kStrip; ++place) z[place].add_product(y[place * Stride + j], weight);
      }
    });
    if (moments.count++ == 0) moments.pivot = Word<T>::from(pivot = z[0].rounded());
    Word<T> first, second;  // A short sum, added to the long one, rounds less.
    walk.store(work.z, row, z, pivot, [&](int place, const Word<T>& stored) {
      FUSEDBN_UNROLL
      for (int lane = 0; lane < kInWord<T>; ++lane) {
        const float offset = stored[lane] - moments.pivot[lane];
        first[lane] = place == 0 ? offset : first[lane] + offset;
        second[lane] = place == 0 ? offset * offset : fma(offset, offset, second[lane]);
      }
    });
    FUSEDBN_UNROLL
    for (int lane = 0; lane < kInWord<T>; ++lane)
      moments.first[lane] += first[lane], moments.second[lane] += second[lane];
  });
  moments.count *= log2_of(walk.inside + 1);
  if (work.partials) moments.store(walk, work.partials);
}

}  // namespace fusedbn::depthwise
