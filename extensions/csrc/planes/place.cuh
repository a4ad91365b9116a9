// A thread's place in a tiling, its walk through its positions, and the coefficients of its channels.
#pragma once

#include "kernels/channel.cuh"
#include "planes/tiling.h"

namespace fusedbn::planes {

constexpr int kDepth = 4;  // copies of each tensor that a thread has in flight
constexpr int kRingBytes = 2 * kDepth * kThreads * kChunkBytes;

struct Place {
  const Tiling& tiling;
  int sample, part;
  int first_column, across_block,
      column;  // in chunks: the block's first, the thread's within it, and their sum
  int row, first_position, steps;

  FUSEDBN_INLINE explicit Place(const Tiling& of) : tiling(of) {
    const int run = divide(block_index(), tiling.by_stripes);
    sample = divide(run, tiling.by_parts);
    part = run - sample * tiling.parts();
    row = divide(thread_index(), tiling.by_width);
    first_column = (block_index() - run * tiling.by_stripes.divisor) * tiling.width;
    across_block = thread_index() - row * tiling.width;
    column = first_column + across_block;
    first_position = part * tiling.span + row;
    const int end = part + 1 == tiling.parts() ? tiling.positions : (part + 1) * tiling.span;
    const bool works = row < tiling.rows && column < tiling.across && first_position < end;
    steps = works ? divide(end - first_position - 1, tiling.by_rows) + 1 : 0;
    if (!works) column = 0;  // so that its loads of coefficients need no test
  }

  FUSEDBN_INLINE int position(int step) const { return first_position + step * tiling.rows; }
  // This thread's chunk of its sample's first position, in a tensor with planes of this size.
  FUSEDBN_INLINE int64_t origin(int positions) const {
    return int64_t(sample) * positions * tiling.across + column;
  }
  FUSEDBN_INLINE int64_t chunk(int step) const {
    return origin(tiling.positions) + position(step) * tiling.across;
  }
};

FUSEDBN_INLINE const Chunk* chunks(const void* tensor) { return static_cast<const Chunk*>(tensor); }

FUSEDBN_INLINE void store_chunk(void* tensor, int64_t index, const Chunk& chunk) {
  store_words(static_cast<Chunk*>(tensor) + index, chunk.words);
}

// Brings a thread its chunks of x, and of another tensor if there is one, through a ring of its own.
// `Walk` has the number of steps and the chunk of each, as a Place does.
template <class Walk>
struct Stream {
  const Walk& walk;
  const void *x, *other;

  FUSEDBN_INLINE Stream(const Walk& chunks, const void* first, const void* second)
      : walk(chunks), x(first), other(second) {
    FUSEDBN_UNROLL
    for (int step = 0; step < kDepth; ++step) fetch(step);
  }

  static FUSEDBN_INLINE Chunk* slot(int step) {
    return reinterpret_cast<Chunk*>(shared_memory()) + step % kDepth * 2 * kThreads + thread_index();
  }
  FUSEDBN_INLINE void fetch(int step) const {
    if (step < walk.steps) {
      start_copy<kChunkBytes>(slot(step), chunks(x) + walk.chunk(step), cache_policy(false));
      if (other)
        start_copy<kChunkBytes>(slot(step) + kThreads, chunks(other) + walk.chunk(step), cache_policy(false));
    }
    commit_copies();
  }

  // An absent tensor is given as zeros.
  template <class T, class Visit>
  FUSEDBN_INLINE void for_each(Visit visit) const {
    FUSEDBN_NO_UNROLL
    for (int step = 0; step < walk.steps; ++step) {
      wait_for_copies<kDepth - 1>();
      visit(step, Values<T>(*slot(step)), Values<T>(other ? slot(step)[kThreads] : Chunk{}));
      fetch(step + kDepth);
    }
  }
};

// A thread's channels in one row of a matrix of the computing type.
template <class T>
FUSEDBN_INLINE Values<T> load_row(const void* matrix, int64_t row, const Place& place) {
  return static_cast<const AlignedValues<T>*>(matrix)[row * place.tiling.across + place.column].values;
}

template <class T>
struct Normalizer {
  Values<T> center, scale, shift;

  FUSEDBN_INLINE Normalizer(const void* stats, const Place& place)
      : center(load_row<T>(stats, kMean, place)),
        scale(load_row<T>(stats, kScale, place)),
        shift(load_row<T>(stats, kShift, place)) {}

  FUSEDBN_INLINE Real<T> operator()(int lane, Real<T> x) {
    return fma(scale[lane], x - center[lane], shift[lane]);
  }
};

template <class T>
using LaneCoefficients = Coefficients<Real<T>>[kLanes<T>];

template <class T>
constexpr int kInputGradientBytes = kRingBytes + kThreads * sizeof(Coefficients<Real<T>>);

// One thread computes each of the block's channels, since that is done in float64.
template <class T>
FUSEDBN_INLINE void load_for_input_gradient(LaneCoefficients<T>& lanes, const InputGradient& work,
                                            const Place& place) {
  auto* const table = reinterpret_cast<Coefficients<Real<T>>*>(shared_memory() + kRingBytes);
  const Backward& layer = work.layer;
  const int channels = work.tiling.channels, channel = place.first_column * kLanes<T> + thread_index();
  if (thread_index() < work.tiling.width * kLanes<T> && channel < channels) {
    const auto loading = Channel<T, Backward>::Loading::start(layer, work.channels, channel);
    const double sum = layer.training ? layer.totals[channel] : 0;
    const double dot = layer.training ? layer.totals[channels + channel] : 0;
    const double share = work.resumes ? 1 / layer.totals[2 * channels] : work.channels.count.inverse;
    table[thread_index()] = loading.get(layer, work.channels).from_totals(layer, sum, dot, share);
  }
  block_barrier();
  FUSEDBN_UNROLL
  for (int lane = 0; lane < kLanes<T>; ++lane) lanes[lane] = table[place.across_block * kLanes<T> + lane];
}

template <class T>
FUSEDBN_INLINE Chunk input_gradient(const LaneCoefficients<T>& lanes, Values<T>& g, Values<T>& x,
                                    bool training) {
  if (!training) x = Values<T>(Chunk{});  // It does not count, and zero would not cancel an infinity.
  FUSEDBN_UNROLL
  for (int lane = 0; lane < kLanes<T>; ++lane) {
    const auto& c = lanes[lane];
    g[lane] = c.scale * fma(c.along_x, c.center - x[lane], g[lane] - c.grad_mean);
  }
  return g.rounded();
}

template <auto Kernel, class Work>
void launch_blocks(int64_t blocks, int shared_bytes, const Work& work, void* stream) {
  launch<Kernel>({int(blocks), kThreads, shared_bytes, 1, false}, stream, work);
}

}  // namespace fusedbn::planes
