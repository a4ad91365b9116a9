// Tiles in shared memory: their layout, the copies that fill them, and the ring that they pass through.
#pragma once

#include "kernels/chunk.cuh"
#include "pointwise/arguments.h"
#include "pointwise/tensor_cores.cuh"

namespace fusedbn::pointwise {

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

// The rows of a tile that one warp copies: eight at a time, from `first` to before `end`.
struct Share {
  int first, step, end;
};

// Calls `visit(address, row)` for this thread's chunk of each row, in the tile's first slice.
template <class Visit>
FUSEDBN_INLINE void for_own_rows(char* tile, const Lane& lane, const Share& share, const Visit& visit) {
  char* address = tile + offset_of(lane.row, lane.chunk) + share.first * kSliceRowBytes;
  FUSEDBN_NO_UNROLL
  for (int row = share.first + lane.row; row < share.end; row += share.step) {
    visit(address, row);
    address += share.step * kSliceRowBytes;
  }
}

// Starts copying `slices` slices of a matrix. Whatever lies outside it becomes zeros.
template <class Rows, class Count>
FUSEDBN_INLINE void start_tile(char* tile, int tile_rows, const Share& share, const Rows& from, int first_row,
                               int first_slice, Count slices) {
  const Lane lane = fresh_lane();
  const int chunk = first_slice * kSliceChunks + lane.chunk;
  for_own_rows(tile, lane, share, [&](char* to, int row) {
    const char* const source = from.at(first_row + row) + uint32_t(chunk * kChunkBytes);
    const bool exists = first_row + row < from.rows;
    const auto start = [&](int slice) {
      start_copy_or_zeros(to + slice * slice_bytes(tile_rows), source + slice * kSliceRowBytes,
                          exists && chunk + slice * kSliceChunks < from.chunks);
    };
    if constexpr (std::is_same_v<Count, int>) {
      FUSEDBN_NO_UNROLL
      for (int slice = 0; slice < slices; ++slice) start(slice);
    } else {
      FUSEDBN_UNROLL
      for (int slice = 0; slice < Count::value; ++slice) start(slice);
    }
  });
}

template <int Count>
using Slices = std::integral_constant<int, Count>;

template <class Count>
FUSEDBN_INLINE void start_input_tile(char* tile, int tile_rows, const Share& share, const Product& product,
                                     int first_row, int first_slice, Count slices) {
  if (product.input.pitch != 0) {
    start_tile(tile, tile_rows, share, InputRows<true>(product), first_row, first_slice, slices);
  } else {
    start_tile(tile, tile_rows, share, InputRows<false>(product), first_row, first_slice, slices);
  }
}

FUSEDBN_INLINE Share share_among_all(const Tiling& tiling, int warp) {
  return {8 * warp, tiling.threads >> 2, tiling.rows};
}

// All of the block's warps copy the whole width of the input.
template <int Depth>
FUSEDBN_INLINE void start_input_tile(char* tile, const Tiling& tiling, int warp, const Product& product,
                                     int first_row) {
  start_input_tile(tile, tiling.rows, share_among_all(tiling, warp), product, first_row, 0,
                   Slices<Depth / kSliceChannels>());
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

template <int Pending = 0>
FUSEDBN_INLINE void wait_until_pending(int groups) {
  if constexpr (Pending + 2 < kMaxStages) {
    if (groups > Pending) return wait_until_pending<Pending + 1>(groups);
  }
  wait_for_copies<Pending>();
}

// While the block works on one stage, the others are being filled. `fill(stage)` starts the copies of the
// next piece of work, if one is left.
struct Ring {
  const Tiling& tiling;
  int oldest = 0;

  FUSEDBN_INLINE char* stage(int index) const { return shared_memory() + index * tiling.stage_bytes; }

  template <class Fill>
  FUSEDBN_INLINE void start(Fill& fill) const {
    FUSEDBN_NO_UNROLL
    for (int index = 0; index < tiling.stages - 1; ++index) {
      fill(stage(index));
      commit_copies();
    }
  }

  // The next stage, in which only this thread's own copies are sure to have landed.
  FUSEDBN_INLINE char* wait() const {
    wait_until_pending(tiling.stages - 2);
    return stage(oldest);
  }

  // After this, all of it has landed. The stage before it is filled anew.
  template <class Fill>
  FUSEDBN_INLINE void advance(Fill& fill) {
    block_barrier();
    fill(stage((oldest == 0 ? tiling.stages : oldest) - 1));
    commit_copies();
    oldest = oldest + 1 == tiling.stages ? 0 : oldest + 1;
  }
};

// The block's stripe, and its place across it.
struct BlockPlace {
  int stripe, across, warp;

  FUSEDBN_INLINE explicit BlockPlace(const Tiling& tiling)
      : stripe(block_index() / tiling.blocks_across),
        across(block_index() % tiling.blocks_across),
        warp(warp_index()) {}
};

// A kernel that follows another over the same tensors runs backwards, to start with what L2 still holds.
template <bool Backwards>
FUSEDBN_INLINE int first_row_of(const Tiling& tiling, int tile) {
  return (Backwards ? tiling.tiles - 1 - tile : tile) * tiling.rows;
}

}  // namespace fusedbn::pointwise
