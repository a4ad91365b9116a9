// Tiles in shared memory: their layout, the copies that fill them, and the ring that they pass through.
#pragma once

#include "fusions/conv1x1/arguments.h"
#include "fusions/conv1x1/tensor_cores.cuh"
#include "kernels/chunk.cuh"

namespace fusedbn::conv1x1 {

constexpr int kChunkChannels = 8, kGroupBytes = kGroupRows * kSliceRowBytes;

// Where a slice keeps a chunk. The chunks of a row change places, so that a column of eight lies in all
// banks.
FUSEDBN_INLINE int offset_of(int row, int chunk) {
  return row * kSliceRowBytes + (chunk ^ (row >> 1 & 3)) * kChunkBytes;
}

// A thread's share of one group of one slice: the same chunk of two rows, which are eight apart.
struct Lane {
  int index, row, chunk;

  FUSEDBN_INLINE explicit Lane(int thread = thread_index())
      : index(thread & 31), row(index >> 2), chunk(index & 3) {}
  FUSEDBN_INLINE Chunk& in(char* group, int half) const {
    return *reinterpret_cast<Chunk*>(group + offset_of(row, chunk) + half * kGroupBytes / 2);
  }
};

// For work outside the inner loops, whose addresses should not stay in registers all the time.
FUSEDBN_INLINE Lane fresh_lane() { return Lane(recomputed(thread_index())); }

struct DenseRows {
  const char* data;
  int chunks, rows;

  FUSEDBN_INLINE DenseRows(const void* start, int channels, int count)
      : data(static_cast<const char*>(start)), chunks(channels >> 3), rows(count) {}
  FUSEDBN_INLINE const char* at(uint32_t row) const {
    return data + uint64_t(row) * uint32_t(chunks * kChunkBytes);
  }
};

template <bool EvenlySpaced>
struct InputRows {
  const Input& input;
  int chunks, rows;

  FUSEDBN_INLINE explicit InputRows(const Product& product)
      : input(product.input), chunks(product.shape.inputs >> 3), rows(product.shape.rows) {}
  FUSEDBN_INLINE const char* at(uint32_t row) const {
    if constexpr (EvenlySpaced) return input.data + uint64_t(row) * input.pitch;
    const char* address = input.data;
    FUSEDBN_UNROLL
    for (int dimension = 0; dimension < Input::kDimensions - 1; ++dimension) {
      const uint32_t outer = divide(row, input.by_size[dimension]);
      address += (row - outer * input.by_size[dimension].divisor) * input.strides[dimension];
      row = outer;
    }
    return address + row * input.strides[Input::kDimensions - 1];
  }
};

// Starts copying this thread's share of one group, for `Slices` slices. Whatever lies outside becomes zeros.
template <int Slices, class Rows>
FUSEDBN_INLINE void start_group(char* group, int bytes_of_slice, const Lane& lane, const Rows& from,
                                int first_row, int first_slice) {
  const int chunk = first_slice * kSliceChunks + lane.chunk;
  FUSEDBN_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + lane.row + 8 * half;
    const char* const source = from.at(row) + uint32_t(chunk * kChunkBytes);
    FUSEDBN_UNROLL
    for (int slice = 0; slice < Slices; ++slice) {
      start_copy_or_zeros(&lane.in(group + slice * bytes_of_slice, half), source + slice * kSliceRowBytes,
                          row < from.rows && chunk + slice * kSliceChunks < from.chunks);
    }
  }
}

// The groups of a tile that one warp copies, by their first rows.
struct Share {
  int first, step, end;
};

template <int Slices, class Rows>
FUSEDBN_INLINE void start_share(char* tile, int bytes_of_slice, const Share& share, const Rows& from,
                                int first_row, int first_slice) {
  const Lane lane = fresh_lane();
  FUSEDBN_NO_UNROLL
  for (int row = share.first; row < share.end; row += share.step) {
    start_group<Slices>(tile + row * kSliceRowBytes, bytes_of_slice, lane, from, first_row + row,
                        first_slice);
  }
}

template <class Use>
FUSEDBN_INLINE void with_input_rows(const Product& product, const Use& use) {
  product.input.pitch != 0 ? use(InputRows<true>(product)) : use(InputRows<false>(product));
}

// The last warps go first, since they are the likeliest to have nothing else to copy.
FUSEDBN_INLINE Share share_of_input(const Tiling& tiling, int warp) {
  const int rows_of_all = tiling.threads >> 1;
  return {rows_of_all - (warp + 1) * kGroupRows, rows_of_all, tiling.rows};
}

template <int Depth>
FUSEDBN_INLINE void start_input_tile(char* tile, const Tiling& tiling, int warp, const Product& product,
                                     int first_row) {
  with_input_rows(product, [&](const auto& rows) {
    start_share<Depth / kSliceChannels>(tile, slice_bytes(tiling.rows), share_of_input(tiling, warp), rows,
                                        first_row, 0);
  });
}

// Writes this thread's share of a group, but for what lies outside the matrix.
FUSEDBN_INLINE void store_group(const DenseRows& to, const Lane& lane, int first_row, int slice,
                                const Chunk (&chunks)[2]) {
  const int chunk = slice * kSliceChunks + lane.chunk, row = first_row + lane.row;
  const int end = chunk < to.chunks ? to.rows : 0;
  char* const upper = const_cast<char*>(to.at(row)) + uint32_t(chunk * kChunkBytes);
  if (row < end) store_words(upper, chunks[0].words);
  if (row + 8 < end) store_words(upper + uint32_t(8 * to.chunks * kChunkBytes), chunks[1].words);
}

// Waits until at most `groups` of this thread's groups of copies are in flight, a number from Low to High.
template <int Low = 0, int High = kMaxStages - 2>
FUSEDBN_INLINE void wait_until_pending(int groups) {
  if constexpr (Low == High) {
    wait_for_copies<Low>();
  } else {
    constexpr int kMiddle = (Low + High) / 2;
    groups <= kMiddle ? wait_until_pending<Low, kMiddle>(groups)
                      : wait_until_pending<kMiddle + 1, High>(groups);
  }
}

// While the block works on one stage, the others are being filled. `fill(stage)` starts the copies of the
// next piece of work, if one is left.
struct Ring {
  const Tiling& tiling;
  int to_fill = 0, to_use = 0;  // offsets in shared memory

  FUSEDBN_INLINE char* take(int& offset) const {
    char* const stage = shared_memory() + offset;
    offset = offset + tiling.stage_bytes == tiling.ring_bytes ? 0 : offset + tiling.stage_bytes;
    return stage;
  }

  // Call it once for each wait(), when no thread uses the stage before any more.
  template <class Fill>
  FUSEDBN_INLINE void refill(Fill& fill) {
    fill(take(to_fill));
    commit_copies();
  }

  // Other loads go in `after_first`. Behind all the copies they would wait until those had landed.
  template <class Fill, class After>
  FUSEDBN_INLINE void start(Fill& fill, const After& after_first) {
    refill(fill);
    after_first();
    FUSEDBN_NO_UNROLL
    for (int stage = 2; stage < tiling.stages; ++stage) refill(fill);
  }

  // The next stage. Only this thread's own copies are sure to have landed: the others need a barrier.
  FUSEDBN_INLINE char* wait() {
    wait_until_pending(tiling.stages - 2);
    return take(to_use);
  }
};

// The block's stripe, and its place across it.
struct BlockPlace {
  int stripe, across, warp;

  FUSEDBN_INLINE explicit BlockPlace(const Tiling& tiling)
      : stripe(divide(block_index(), tiling.by_blocks_across)),
        across(block_index() - stripe * tiling.blocks_across),
        warp(warp_index()) {}
};

FUSEDBN_INLINE int rows_in_tile(const Tiling& tiling, const Shape& shape, int first_row) {
  return shape.rows - first_row < tiling.rows ? shape.rows - first_row : tiling.rows;
}

// A kernel that follows another over the same tensors runs backwards, to start with what L2 still holds.
template <bool Backwards>
FUSEDBN_INLINE int first_row_of(const Tiling& tiling, int tile) {
  return (Backwards ? tiling.tiles - 1 - tile : tile) * tiling.rows;
}

}  // namespace fusedbn::conv1x1
