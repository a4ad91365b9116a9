// Products of slabs, straight from the chunks in which they lie in memory.
//
// A tensor core wants a thread's channels two and two, eight apart. But a sum does not depend on its order,
// so a chunk's words can serve as they are, if the other factor's are taken in the same order. The columns of
// a result are put in an order of our choice too: that in which each thread is left with one whole chunk.
#pragma once

#include "fusions/conv1x1/tensor_cores.cuh"
#include "fusions/narrowing/arguments.h"
#include "kernels/chunk.cuh"

namespace fusedbn::narrowing {

FUSEDBN_INLINE int line() { return thread_index() % 32 / 4; }          // of 8: the thread's row
FUSEDBN_INLINE int first_in_slab() { return thread_index() % 4 * 8; }  // the thread's first channel
FUSEDBN_INLINE int column_of(int word) {
  return line() / 2 * 8 + word * 2 + line() % 2;
}  // its line's, in a slab

// 16 rows of a slab. The thread has the rows line() and line() + 8.
template <class T>
struct Tile {
  float sums[4][4] = {};  // for each word of a chunk

  // Adds the product of two chunks' rows and the columns column_of(word), which the lines hold in `columns`.
  FUSEDBN_INLINE void add(const Chunk& upper, const Chunk& lower, int word, const Chunk& columns) {
    FUSEDBN_UNROLL
    for (int i = 0; i < 4; i += 2) {
      const uint32_t rows[4] = {upper.words[i], lower.words[i], upper.words[i + 1], lower.words[i + 1]};
      multiply_add<T>(sums[word], rows, columns.words[i], columns.words[i + 1]);
    }
  }
  FUSEDBN_INLINE Values<T> row(int half) const {
    Values<T> values;
    FUSEDBN_UNROLL
    for (int lane = 0; lane < 8; ++lane) values[lane] = sums[lane / 2][half * 2 + lane % 2];
    return values;
  }
};

// Each word then holds two of the eight rows, for the column column_of(word).
FUSEDBN_INLINE Chunk transposed(Chunk chunk) {
  FUSEDBN_UNROLL
  for (int word = 0; word < 4; ++word) chunk.words[word] = transpose_matrix(chunk.words[word]);
  return chunk;
}

// Where a thread's own copies land: no other thread reads them, so they need no barrier.
FUSEDBN_INLINE Chunk* ring_slot(int slot) {
  return reinterpret_cast<Chunk*>(shared_memory()) + slot * kThreads + thread_index();
}

template <class T>
FUSEDBN_INLINE const T* element_at(const void* matrix, int64_t row, int columns, int column) {
  return static_cast<const T*>(matrix) + row * columns + column;
}

// A thread's chunks in a matrix: one in every eighth row.
template <class T>
struct Column {
  char* data;
  uint32_t pitch;  // to the next of them

  FUSEDBN_INLINE Column(const void* matrix, int64_t top, int columns, int first)
      : data(reinterpret_cast<char*>(
            const_cast<T*>(element_at<T>(matrix, top + line(), columns, first + first_in_slab())))),
        pitch(8 * sizeof(T) * columns) {}

  FUSEDBN_INLINE char* at(uint32_t index, int slab = 0) const {
    return data + uint64_t(index) * pitch + slab * kSlab * int(sizeof(T));
  }
};

// Past the last channel, all of them are zero.
template <class T>
FUSEDBN_INLINE void load_channel(const Product& work, int sample, int channel, float (&values)[kTableRows]) {
  const bool inside = channel < work.inputs;
  const float* const stats = static_cast<const float*>(work.stats) + channel;
  values[0] = inside ? stats[kMean * work.inputs] : 0;
  values[1] = inside ? stats[kScale * work.inputs] : 0;
  values[2] = inside ? stats[kShift * work.inputs] : 0;
  values[3] = inside && work.gate ? to_real(*element_at<T>(work.gate, sample, work.inputs, channel)) : inside;
}

}  // namespace fusedbn::narrowing
