// An input channel whose values lie close together has one of them, its pivot, subtracted in backward's first
// pass. That is exact, and keeps a large mean out of the sums. No gradient depends on the pivots.
#pragma once

#include "fusions/conv1x1/input_norm.cuh"

namespace fusedbn::conv1x1 {

// A warp chooses for one slice, from 16 rows. Every block comes to the same result.
template <class T>
FUSEDBN_INLINE void choose_pivots(Chunk* pivots, const Product& product, const Tiling& tiling,
                                  const Lane& lane, int slice) {
  const InputRows<false> input(product);
  const int chunk = slice * kSliceChunks + lane.chunk;
  const bool wanted = product.shape.covariance && chunk < input.chunks;
  const auto sample = [&](uint32_t index) {
    // Steps of the golden ratio, which no period of the data keeps in step with.
    const char* const row = input.at(multiply_high(0x9e3779b9u * index, input.rows));
    return reinterpret_cast<const Chunk*>(row)[wanted ? chunk : 0];
  };
  Chunk samples[3] = {sample(1), sample(2 + lane.row), sample(10 + lane.row)};
  FUSEDBN_NO_UNROLL
  for (int turn = 0; turn < 3 && product.shape.normalizes; ++turn) {  // registers have no index
    const Chunk next =
        InputNorm<T>(input_table(tiling, slice), lane).activated(samples[0], product.input_activation);
    samples[0] = samples[1], samples[1] = samples[2], samples[2] = next;
  }
  Values<T> first(samples[0]), others[2] = {Values<T>(samples[1]), Values<T>(samples[2])};
  uint32_t close = wanted ? 0xff : 0;
  FUSEDBN_UNROLL
  for (int i = 0; i < 2 * kChunkChannels; ++i) {
    if (!(fabsf(others[i / 8][i % 8] - first[i % 8]) < fabsf(first[i % 8]) / 2)) close &= ~(1u << i % 8);
  }
  for (int lanes = kSliceChunks; lanes < 32; lanes *= 2) close &= shuffle_word(close, lanes);
  FUSEDBN_UNROLL
  for (int i = 0; i < kChunkChannels; ++i) first[i] = close >> i & 1 ? first[i] : 0;
  if (lane.row == 0) pivots[chunk] = first.rounded();
}

template <int Depth>
FUSEDBN_INLINE bool any_pivot(const Chunk* pivots, const Lane& lane) {
  const Chunk own = pivots[lane.index < Depth / kChunkChannels ? lane.index : 0];
  uint32_t bits = own.words[0] | own.words[1] | own.words[2] | own.words[3];
  for (int lanes = 1; lanes < 32; lanes *= 2) bits |= shuffle_word(bits, lanes);
  return bits != 0;
}

// From the chunks that this thread copied. Rows past the end stay zero.
template <class T, int Depth>
FUSEDBN_INLINE void subtract_pivots(char* tile, const Tiling& tiling, int warp, int rows,
                                    const Chunk* pivots) {
  const Lane lane = fresh_lane();
  const Share share = share_of_input(tiling, warp);
  FUSEDBN_NO_UNROLL
  for (int first = share.first; first < share.end; first += share.step) {
    FUSEDBN_NO_UNROLL
    for (int i = 0; i < 2 * Depth / kSliceChannels; ++i) {
      const int slice = i >> 1, half = i & 1;
      if (first + lane.row + 8 * half >= rows) continue;
      Chunk& chunk = lane.in(tile + slice * slice_bytes(tiling.rows) + first * kSliceRowBytes, half);
      Values<T> values(chunk), pivot(pivots[slice * kSliceChunks + lane.chunk]);
      FUSEDBN_UNROLL
      for (int channel = 0; channel < kChunkChannels; ++channel) values[channel] -= pivot[channel];
      chunk = values.rounded();
    }
  }
}

// What z lacks once they are subtracted, for this thread's upper and lower channel of a band.
template <class T, int Slices>
FUSEDBN_INLINE FloatPair project_pivots(const Factor (&weights)[Slices], const Chunk* pivots,
                                        const Lane& lane) {
  float lacking[4] = {};
  FUSEDBN_UNROLL
  for (int step = 0; step < 2 * Slices; ++step) {
    multiply_add<T>(lacking, weights[step / 2].steps[step % 2], pivots[2 * step].words[lane.chunk],
                    pivots[2 * step + 1].words[lane.chunk]);
  }
  return {lacking[0], lacking[2]};
}

}  // namespace fusedbn::conv1x1
