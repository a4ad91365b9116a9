// A 4x4 convolution of 16 channels, which is what a 7x7 of stride 2 becomes on blocks of 2x2 pixels.
//
// One position's channels are one step of a product. So the tensor cores read each window straight from a
// tile of the input in shared memory. Forward keeps the weight in registers, and backward its gradient.
#pragma once

#include "fusions/conv1x1/moments.cuh"
#include "fusions/stem/arguments.h"

namespace fusedbn::stem {

using conv1x1::Lane, conv1x1::Sums16x32;

struct Tile {
  int sample, top, left, columns;

  FUSEDBN_INLINE Tile(const Convolution& work, int index, int rows) {
    const int band = divide(index, work.by_tiles_across);
    sample = divide(band, work.by_tiles_down);
    top = (band - sample * work.by_tiles_down.divisor) * rows;
    left = (index - band * work.by_tiles_across.divisor) * work.tile_columns;
    columns = work.columns - left < work.tile_columns ? work.columns - left : work.tile_columns;
  }

  // Of the block's first output channel, in elements.
  FUSEDBN_INLINE int64_t in_result(const Convolution& work, int row) const {
    return ((int64_t(sample) * work.rows + top + row) * work.columns + left) * work.outputs +
           first_output(work);
  }
  static FUSEDBN_INLINE int first_output(const Convolution& work) {
    return block_index() / work.stripes * kBlockOutputs;
  }
};

// A row holds the first chunks of all its positions, and then the second ones. Outside the input are zeros.
template <int Rows>
FUSEDBN_INLINE void start_input(char* stage, const Convolution& work, const Tile& tile) {
  const int position = thread_index() >> 1, half = thread_index() & 1;
  const int height = work.rows + kWindow - 1, width = work.columns + kWindow - 1;
  if (position >= kHalfRowBytes / kChunkBytes) return;
  const Chunk* from = static_cast<const Chunk*>(work.input) +
                      2 * ((int64_t(tile.sample) * height + tile.top) * width + tile.left + position) + half;
  FUSEDBN_UNROLL
  for (int row = 0; row < Rows + kWindow - 1; ++row, from += 2 * width) {
    start_copy_or_zeros(stage + (2 * row + half) * kHalfRowBytes + position * kChunkBytes, from,
                        tile.top + row < height && tile.left + position < width);
  }
}

// Where this lane points for the 16 positions from the tile's corner on.
FUSEDBN_INLINE int lane_offset() {
  return (Lane().index >> 4) * kHalfRowBytes + (Lane().index & 15) * kChunkBytes;
}

// Calls `use(stage, tile)` for each of the block's tiles, while `start(stage, tile)` brings the next ones.
template <int Rows, class Start, class Use>
FUSEDBN_INLINE void each_tile(const Convolution& work, int stage_bytes, const Start& start, const Use& use) {
  const conv1x1::Tiling stages = {
      .stages = work.stages, .stage_bytes = stage_bytes, .ring_bytes = work.stages * stage_bytes};
  const int stripe = block_index() % work.stripes;
  auto fill = [&, index = stripe](char* stage) mutable {
    if (index < work.tiles) start(stage, Tile(work, index, Rows));
    index += work.stripes;
  };
  conv1x1::Ring ring = {stages};
  ring.start(fill, [] {});
  FUSEDBN_NO_UNROLL
  for (int index = stripe; index < work.tiles; index += work.stripes) {
    const char* const stage = ring.wait();
    block_barrier();
    ring.refill(fill);
    use(stage, Tile(work, index, Rows));
  }
  let_next_kernel_start();
}

// A warp takes one row of each tile, for 32 output channels.
template <class T>
__global__ void __launch_bounds__(kThreads, 1) forward_kernel(const __grid_constant__ Convolution work) {
  const Lane lane;
  const int row = warp_index() >> 1, slice = (warp_index() & 1) * 32,
            first = Tile::first_output(work) + slice;
  wait_for_previous_kernel();
  uint32_t weights[kTaps][4][2];
  FUSEDBN_UNROLL
  for (int fragment = 0; fragment < 4; ++fragment) {
    // Dealt out so that a thread's sums are whole chunks. Those past the last channel are never stored.
    const int output = first + conv1x1::dealt(8 * fragment + lane.row);
    const uint32_t* const from =
        static_cast<const uint32_t*>(work.weight) + (output < work.outputs ? output : 0) * 8 * kTaps;
    FUSEDBN_UNROLL
    for (int i = 0; i < 2 * kTaps; ++i) weights[i / 2][fragment][i % 2] = from[4 * i + lane.chunk];
  }

  conv1x1::ThreadMoments moments[8] = {};
  int count = 0;
  const int own = first + 8 * lane.chunk;
  const auto start = [&](char* stage, const Tile& tile) { start_input<kForwardRows>(stage, work, tile); };
  each_tile<kForwardRows>(work, kForwardStageBytes, start, [&](const char* stage, const Tile& tile) {
    if (tile.top + row >= work.rows) return;
    const char* corner = stage + 2 * row * kHalfRowBytes + lane_offset();
    T* result = static_cast<T*>(work.result) + tile.in_result(work, row) + lane.row * work.outputs + slice +
                8 * lane.chunk;
    FUSEDBN_NO_UNROLL
    for (int left = tile.columns; left > 0; left -= 16, corner += 16 * kChunkBytes) {
      Sums16x32 z = {};
      FUSEDBN_UNROLL
      for (int tap = 0; tap < kTaps; ++tap) {
        uint32_t input[4];
        load_matrices<false>(input, corner + tap / kWindow * 2 * kHalfRowBytes + tap % kWindow * kChunkBytes);
        FUSEDBN_UNROLL
        for (int i = 0; i < 4; ++i)
          multiply_add<T>(z.fragments[i], input, weights[tap][i][0], weights[tap][i][1]);
      }
      FUSEDBN_UNROLL
      for (int half = 0; half < 2; ++half, result += 8 * work.outputs) {
        if (lane.row + 8 * half >= left || own >= work.outputs) continue;
        const Chunk chunk = conv1x1::row_of<T>(z, half).rounded();
        store_words(result, chunk.words);
        Values<T> stored(chunk);
        FUSEDBN_UNROLL
        for (int i = 0; i < 8; ++i) {
          if (half == 0 && count == 0) moments[i].pivot = stored[i];
          moments[i].add(stored[i]);
        }
        ++count;
      }
    }
  });
  if (!work.moment_parts) return;
  FUSEDBN_UNROLL
  for (int i = 0; i < 8; ++i) {
    Sums<double> total = moments[i].about_zero(count);
    for (int lanes = 4; lanes < 32; lanes *= 2)
      total = total + Sums<double>{shuffle_xor(total.first, lanes), shuffle_xor(total.second, lanes)};
    if (lane.row == 0 && own < work.outputs)
      work.moment_parts[(int64_t(own + i) * work.stripes + block_index() % work.stripes) * kForwardRows +
                        row] = total;
  }
}

// The chunks of a position change places, so that a column of eight lies in all banks.
FUSEDBN_INLINE int gradient_offset(int position, int chunk) {
  return kBackwardInputBytes + position * 2 * kBlockOutputs + (chunk ^ (position & 7)) * kChunkBytes;
}

// A warp takes one row of each tile, for one row of the window.
template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    weight_gradient_kernel(const __grid_constant__ Convolution work) {
  const Lane lane;
  const int row = warp_index() / kWindow, window_row = warp_index() % kWindow;
  wait_for_previous_kernel();
  const auto start = [&](char* stage, const Tile& tile) {
    start_input<kBackwardRows>(stage, work, tile);
    const int first = thread_index() >> 3, chunk = thread_index() & 7;
    const int columns = Tile::first_output(work) + 8 * chunk < work.outputs ? tile.columns : 0;
    FUSEDBN_UNROLL
    for (int own = 0; own < kBackwardRows; ++own) {
      const T* const from =
          static_cast<const T*>(work.result) + tile.in_result(work, own) + first * work.outputs + 8 * chunk;
      FUSEDBN_UNROLL
      for (int step = 0; step < kMostColumns; step += kThreads / 8) {
        if (first + step >= kMostColumns) break;
        start_copy_or_zeros(stage + gradient_offset(own * kMostColumns + first + step, chunk),
                            from + step * work.outputs, first + step < columns && tile.top + own < work.rows);
      }
    }
  };
  float sums[4][2 * kWindow][4] = {};  // for each band of the outputs, and each half of a tap
  each_tile<kBackwardRows>(work, kBackwardStageBytes, start, [&](const char* stage, const Tile& tile) {
    if (tile.top + row >= work.rows) return;
    const char* const corner = stage + 2 * (row + window_row) * kHalfRowBytes + lane_offset();
    FUSEDBN_NO_UNROLL
    for (int first = 0; first < tile.columns; first += 16) {
      uint32_t gradient[4][4], input[kWindow][4];
      const int position = row * kMostColumns + first + (lane.index >> 4) * 8 + (lane.index & 7);
      FUSEDBN_UNROLL
      for (int i = 0; i < 4; ++i) {
        load_matrices<true>(gradient[i], stage + gradient_offset(position, 2 * i + (lane.index >> 3 & 1)));
        load_matrices<true>(input[i], corner + (first + i) * kChunkBytes);
      }
      FUSEDBN_UNROLL
      for (int i = 0; i < 4 * 2 * kWindow; ++i) {
        const int band = i / 8, tap = i % 8 / 2, half = i % 2;
        multiply_add<T>(sums[band][i % 8], gradient[band], input[tap][2 * half], input[tap][2 * half + 1]);
      }
    }
  });
  float* const part = work.weight_parts +
                      int64_t(block_index() % work.stripes * kBackwardRows + row) * work.outputs * 16 * kTaps;
  FUSEDBN_UNROLL
  for (int i = 0; i < 8 * 2 * kWindow; ++i) {
    const int output = Tile::first_output(work) + i / 8 * 8 + lane.row;
    const float (&own)[4] = sums[i / 16][i % 8];
    if (output >= work.outputs) continue;
    reinterpret_cast<conv1x1::FloatPair*>(part + (output * kWindow + window_row) * 16 * kWindow +
                                          i % 8 * 8)[lane.chunk] = {own[i / 8 % 2 * 2],
                                                                    own[i / 8 % 2 * 2 + 1]};
  }
}

}  // namespace fusedbn::stem
