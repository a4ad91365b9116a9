// All of a depthwise convolution's backward in one pass. As it loads, it takes the second step of the norm
// after it. It computes the gradients of the input and of the weight from the same values. As it stores, it
// takes the sums of the norm before it.
#pragma once

#include "fusions/depthwise/walk.cuh"
#include "kernels/channel.cuh"

namespace fusedbn::depthwise {

template <class T>
FUSEDBN_INLINE void load_norm_after(const BackwardWork& work, int place, int channel) {
  const auto loading = Channel<T, Backward>::Loading::start(work.after, work.channels, channel);
  const auto found = loading.get(work.after, work.channels).given(work.after, work.channels, channel, false);
  table_row(kCenterAfter)[place] = found.center;
  table_row(kScaleAfter)[place] = found.scale;
  table_row(kShiftAfter)[place] = found.shift;
  table_row(kGradMeanAfter)[place] = found.grad_mean;
  table_row(kAlongAfter)[place] = found.along_x;
}

// In the ring, dz takes the place of the gradient of the norm's result.
template <class T>
FUSEDBN_INLINE void to_result_gradient(const BackwardWork& work, const Ring& ring, RowRange rows,
                                       int stripe) {
  const Backward& after = work.after;
  const int channel = (stripe * kStripeChunks + thread_index() % kStripeChunks) * kLanes<T>;
  ring.each_chunk(rows, [&](int row, Chunk* chunk, uint64_t) {
    Values<T> g(*chunk), z(chunk[work.tiling.second_source / kChunkBytes]);
    if (work.gates) {
      const int64_t sample = divide(row, work.tiling.by_source_height);
      const T* const dmean = static_cast<const T*>(work.dmean) + sample * work.tiling.channels + channel;
      Values<T> gate = aligned_values<T>(work.gates + sample * work.gate_pitch + channel);
      Values<T> spread(work.dmean ? *reinterpret_cast<const Chunk*>(dmean) : Chunk{});
      FUSEDBN_UNROLL
      for (int lane = 0; lane < kLanes<T>; ++lane)
        g[lane] = fma(g[lane], gate[lane], spread[lane] * work.share);
    }
    Values<T> center = table_chunk<T>(kCenterAfter), scale = table_chunk<T>(kScaleAfter);
    FUSEDBN_UNROLL
    for (int lane = 0; lane < kLanes<T>; ++lane) z[lane] -= center[lane];
    if (after.activation.kind != kIdentity) {
      Values<T> shift = table_chunk<T>(kShiftAfter);
      each_lane<T, kAnyActivation, kRelu>(after.activation, [&](auto kind, int lane) {
        const float argument = fma(scale[lane], z[lane], shift[lane]);
        g[lane] = through_activation<T, kind.value>(g[lane], argument, after.activation);
      });
    }
    Values<T> grad_mean = table_chunk<T>(kGradMeanAfter), along = table_chunk<T>(kAlongAfter);
    FUSEDBN_UNROLL
    for (int lane = 0; lane < kLanes<T>; ++lane)
      g[lane] = scale[lane] * fma(-along[lane], z[lane], g[lane] - grad_mean[lane]);
    *chunk = g.rounded();
  });
}

// Calls `use(kind, place, lane, the activation's argument)` for each value of a strip of the centred input.
template <class T, int Strip, class Use>
FUSEDBN_INLINE void each_argument(const Word<T> (&centered)[Strip], const Activation& activation,
                                  const Use& use) {
  const Word<T> scale = table_word<T>(kScaleBefore), shift = table_word<T>(kShiftBefore);
  with_kind<kIdentity>(activation.kind, [&](auto kind) {
    FUSEDBN_UNROLL
    for (int i = 0; i < Strip * kInWord<T>; ++i) {
      const int place = i / kInWord<T>, lane = i % kInWord<T>;
      use(kind, place, lane, fma(scale[lane], centered[place][lane], shift[lane]));
    }
  });
}

// Adds up each of the threads' sums over the block's groups, a few at a time.
template <class T, int Count, class Walk>
FUSEDBN_INLINE void store_partials(const Walk& walk, const Word<T> (&sums)[Count], float* partials) {
  constexpr int kRound = 8, kChannels = Walk::kChannels;
  const Tiling& tiling = walk.tiling;
  float* const scratch = table_row(Walk::kScratch);
  FUSEDBN_UNROLL
  for (int first = 0; first < Count; first += kRound) {
    const int count = Count - first < kRound ? Count - first : kRound;
    if (first > 0) block_barrier();
    FUSEDBN_UNROLL
    for (int i = 0; i < count; ++i)
      reinterpret_cast<Word<T>*>(scratch)[i * tiling.threads + thread_index()] = sums[first + i];
    block_barrier();
    FUSEDBN_NO_UNROLL
    for (int index = thread_index(); index < count * kChannels; index += tiling.threads) {
      const int i = index / kChannels, place = index % kChannels, channel = walk.stripe * kChannels + place;
      double total = 0;
      for (int at = place; at < tiling.threads * kInWord<T>; at += kChannels)
        total += scratch[i * tiling.threads * kInWord<T> + at];
      if (channel < tiling.channels)
        partials[(int64_t(first + i) * tiling.channels + channel) * tiling.teams() + walk.team] = total;
    }
  }
}

template <class T, int Window, int Stride>
__global__ void __launch_bounds__((Stencil{Window, Stride, true}.most_threads()),
                                  (Stencil{Window, Stride, true}.resident_blocks()))
    backward_kernel(const __grid_constant__ BackwardWork work) {
  using Backwards = Walk<T, Window, Stride, true>;
  constexpr int kStrip = Backwards::kStrip, kTaps = Backwards::kTaps, kBehind = (Window - 1) / Stride;
  const Backward &before = work.before, &after = work.after;
  const void* const stats = before.stats[0].data;
  const Backwards walk(work.tiling);
  const Ring source = walk.source_ring();
  const Ring input(work.tiling.input, walk.first_column, walk.stripe, walk.position_bytes());
  Word<T> sums[kTaps + 2] = {};  // the weights' gradients, and the two sums of the norm before

  const auto copy = [&](RowRange source_rows, RowRange rows) {
    source.each_chunk(source_rows, [&](int, Chunk* chunk, uint64_t offset) {
      copy_chunk(chunk, after.dy, offset);
      if (after.x) copy_chunk(chunk + work.tiling.second_source / kChunkBytes, after.x, offset);
    });
    input.each_chunk(rows, [&](int, Chunk* chunk, uint64_t offset) { copy_chunk(chunk, before.x, offset); });
  };
  const auto fill_table = [&] {
    walk.load_weights(work.weight);
    if (stats) walk.load_norm_before(stats);
    if (after.x) walk.each_channel([&](int place, int channel) { load_norm_after<T>(work, place, channel); });
    block_barrier();
  };
  const auto prepare = [&](RowRange rows) {
    if (after.x) to_result_gradient<T>(work, source, rows, walk.stripe);
  };
  walk.run(copy, fill_table, prepare, [&](int row) {
    const char* const words = input.at(input.offset_of(row) + walk.word_offset(kStrip));
    Word<T> x[kStrip], y[kStrip], dy[kStrip] = {};
    FUSEDBN_UNROLL
    for (int place = 0; place < kStrip; ++place) y[place] = Word<T>::at(words + place * kStripeBytes);
    if (stats) {
      const Word<T> center = table_word<T>(kCenterBefore);
      FUSEDBN_UNROLL
      for (int i = 0; i < kStrip * kInWord<T>; ++i)
        x[i / kInWord<T>][i % kInWord<T>] = y[i / kInWord<T>][i % kInWord<T>] - center[i % kInWord<T>];
      each_argument(x, before.activation, [&](auto kind, int place, int lane, float argument) {
        y[place][lane] = activate<T, kind.value>(argument, before.activation);
      });
      if (walk.inside != (1 << kStrip) - 1) {
        FUSEDBN_UNROLL
        for (int place = 0; place < kStrip; ++place) y[place] = walk.is_inside(place) ? y[place] : Word<T>{};
      }
    }
    walk.each_source_row(source, row, [&](int i, const char* words) {
      Word<T> dz[Backwards::kSpan];
      FUSEDBN_UNROLL
      for (int place = 0; place < Backwards::kSpan; ++place)
        dz[place] = Word<T>::at(words + place * kStripeBytes);
      FUSEDBN_UNROLL
      for (int j = 0; j < Window; ++j) {
        const Word<T> weight = table_word<T>(kTableRows + i * Window + j);
        FUSEDBN_UNROLL
        for (int place = j % Stride; place < kStrip; place += Stride) {
          const Word<T>& met = dz[kBehind + (place - j) / Stride];
          dy[place].add_product(met, weight);
          sums[i * Window + j].add_product(met, y[place]);
        }
      }
    });
    if (!stats) return walk.store(before.dx, row, dy, 0, [](int, const Word<T>&) {});
    each_argument(x, before.activation, [&](auto kind, int place, int lane, float argument) {
      dy[place][lane] = through_activation<T, kind.value>(dy[place][lane], argument, before.activation);
    });
    // The sums are of the gradient as it is stored, or a constant one would not cancel in the second step.
    Word<T> sum, dot = {};
    walk.store(before.dx, row, dy, 0, [&](int place, const Word<T>& g) {
      dot.add_product(g, x[place]);
      FUSEDBN_UNROLL
      for (int lane = 0; lane < kInWord<T>; ++lane) sum[lane] = place == 0 ? g[lane] : sum[lane] + g[lane];
    });
    FUSEDBN_UNROLL
    for (int lane = 0; lane < kInWord<T>; ++lane)
      sums[kTaps][lane] += sum[lane], sums[kTaps + 1][lane] += dot[lane];
  });
  store_partials<T>(walk, sums, work.partials);
}

}  // namespace fusedbn::depthwise
