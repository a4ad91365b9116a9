// Gathers an image's windows. The cache brings each pixel from memory only once.
#pragma once

#include "fusions/stem/arguments.h"
#include "kernels/chunk.cuh"

namespace fusedbn::stem {

// A block takes a few rows of the result. A thread keeps to one chunk of the positions, so it finds out only
// once where in a window its elements lie.
template <class T, class Pixel>
__global__ void __launch_bounds__(kThreads) patches_kernel(const __grid_constant__ Patches work) {
  const int chunk = thread_index() % work.chunks, across = kThreads / work.chunks;
  int down[8], right[8];
  int64_t offset[8];
  FUSEDBN_UNROLL
  for (int lane = 0; lane < 8; ++lane) {
    const int element = 8 * chunk + lane, pixel = element / work.channels;
    down[lane] = pixel / work.window[1], right[lane] = pixel % work.window[1];
    offset[lane] = element % work.channels * work.strides[1] + down[lane] * work.strides[2] +
                   right[lane] * work.strides[3];
    if (down[lane] >= work.window[0]) down[lane] = 1 << 30;
  }
  const int blocks = (work.rows + work.rows_in_block - 1) / work.rows_in_block,
            sample = block_index() / blocks;
  const int first_row = block_index() % blocks * work.rows_in_block;
  const int positions = clamp(work.rows - first_row, 0, work.rows_in_block) * work.columns;
  const Pixel* const __restrict__ image = static_cast<const Pixel*>(work.image) + sample * work.strides[0];
  Chunk* const __restrict__ result = static_cast<Chunk*>(work.result) +
                                     (int64_t(sample) * work.rows + first_row) * work.columns * work.chunks;
  wait_for_previous_kernel();
  if (thread_index() >= across * work.chunks) return;
  for (int position = thread_index() / work.chunks; position < positions; position += across) {
    const int row = divide(position, work.by_columns),
              top = (first_row + row) * work.step[0] - work.padding[0];
    const int left = (position - row * work.columns) * work.step[1] - work.padding[1];
    const Pixel* const corner = image + top * work.strides[2] + left * work.strides[3];
    Values<T> values;
    FUSEDBN_UNROLL
    for (int lane = 0; lane < 8; ++lane) {
      const bool inside =
          uint32_t(top + down[lane]) < work.plane[0] && uint32_t(left + right[lane]) < work.plane[1];
      values[lane] = inside ? to_real(corner[offset[lane]]) : 0;
    }
    store_words(result + position * work.chunks + chunk, values.rounded().words);
  }
}

}  // namespace fusedbn::stem
