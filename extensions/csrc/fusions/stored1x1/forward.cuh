// A 1x1 convolution that normalises, activates and gates as it loads, and takes moments as it stores.
//
// Each stage of the ring brings a warp one slice of its own rows. The weights come with the stages. If they
// all fit in shared memory they stay there, and after its first tile no warp waits for the block.
#pragma once

#include "fusions/conv1x1/moments.cuh"
#include "fusions/stored1x1/arguments.h"

namespace fusedbn::stored1x1 {

using conv1x1::BlockPlace, conv1x1::DenseRows, conv1x1::Factor, conv1x1::Lane, conv1x1::Sums16x32;
using conv1x1::fresh_lane, conv1x1::kChunkChannels, conv1x1::kConstantBytes, conv1x1::kSliceChunks,
    conv1x1::kSliceRowBytes, conv1x1::offset_of;

// The block's weights for one slice of the input, dealt out so that a thread's sums are whole chunks of z.
template <int Slices>
FUSEDBN_INLINE void start_packed(char* packed, const ForwardWork& work, int first_output, int slice) {
  const DenseRows weight(work.weight, work.shape.inputs, work.shape.outputs);
  const int thread = recomputed(thread_index()), chunk = slice * kSliceChunks + (thread & 3);
  FUSEDBN_NO_UNROLL
  for (int row = thread >> 2; row < Slices * kSliceChannels; row += work.tiling.threads >> 2) {
    const int output = first_output + (row & ~31) + conv1x1::dealt(row & 31);
    start_copy_or_zeros(packed + offset_of(row, thread & 3), weight.at(output) + chunk * kChunkBytes,
                        output < weight.rows && chunk < weight.chunks);
  }
  if (!work.stats || thread >= 8 * kCoefficientRows) return;
  const int row = thread >> 3 == kCenterRow ? kMean : thread >> 3 == kScaleRow ? kScale : kShift;
  const int channel = slice * kSliceChannels + 4 * (thread & 7);
  start_copy_or_zeros(packed + weight_bytes(Slices) + thread * kChunkBytes,
                      static_cast<const float*>(work.stats) + row * work.shape.inputs + channel,
                      channel < work.shape.inputs);
}

// In place, on the chunks that this thread has copied.
template <class T>
FUSEDBN_INLINE void normalize_group(char* group, const char* table, const Chunk (&gates)[2], const Lane& lane,
                                    const ForwardWork& work) {
  const auto center = conv1x1::read_constants(table, kCenterRow, lane),
             scale = conv1x1::read_constants(table, kScaleRow, lane),
             shift = conv1x1::read_constants(table, kShiftRow, lane);
  Values<T> y[2] = {Values<T>(lane.in(group, 0)), Values<T>(lane.in(group, 1))};
  FUSEDBN_UNROLL
  for (int i = 0; i < 16; ++i)
    y[i / 8][i % 8] = fma(scale[i % 8], y[i / 8][i % 8] - center[i % 8], shift[i % 8]);
  with_kind<kIdentity>(work.activation.kind, [&](auto kind) {
    FUSEDBN_UNROLL
    for (int i = 0; i < 16; ++i) y[i / 8][i % 8] = activate<T, kind.value>(y[i / 8][i % 8], work.activation);
  });
  if (work.gate) {
    Values<T> factors[2] = {Values<T>(gates[0]), Values<T>(gates[1])};
    FUSEDBN_UNROLL
    for (int i = 0; i < 16; ++i) y[i / 8][i % 8] *= factors[i / 8][i % 8];
  }
  lane.in(group, 0) = y[0].rounded(), lane.in(group, 1) = y[1].rounded();
}

template <class T, int Slices>
FUSEDBN_INLINE void add_slice(Sums16x32 (&z)[Slices], const Factor& input, const char* weights) {
  constexpr int kPieceBytes = slice_bytes(kSliceChannels);
  conv1x1::begin_batch(z);
  FUSEDBN_UNROLL
  for (int step = 0; step < 2; ++step) {
    const auto from = [&](int slice) {
      return conv1x1::SharedFactor{weights, slice * kPieceBytes, kPieceBytes, step};
    };
    FUSEDBN_UNROLL
    for (int slice = 0; slice + 1 < Slices; slice += 2)
      conv1x1::start_pieces<T, 2, false, true>(z + slice, input.steps[step], from(slice));
    if constexpr (Slices % 2 == 1)
      conv1x1::start_pieces<T, 1, false, true>(z + Slices - 1, input.steps[step], from(Slices - 1));
  }
  conv1x1::end_batch();
  conv1x1::wait_for_products(z);
}

// The chunks go through the warp's own group in shared memory, where each thread reads one channel.
template <class T>
FUSEDBN_INLINE void add_moments(conv1x1::ThreadMoments& moments, const Chunk (&chunks)[2], char* group,
                                const Lane& lane, int rows, bool is_first) {
  lane.in(group, 0) = chunks[0], lane.in(group, 1) = chunks[1];
  warp_barrier();
  const auto value = [&](int row) {
    return to_real(reinterpret_cast<const T*>(group + offset_of(row, lane.index >> 3))[lane.index & 7]);
  };
  if (is_first) moments.pivot = value(0);
  conv1x1::ThreadMoments own = {moments.pivot};  // A short sum, added to the long one, rounds less.
  if (rows == kGroupRows) {
    FUSEDBN_UNROLL
    for (int row = 0; row < kGroupRows; ++row) own.add(value(row));
  } else {
    FUSEDBN_NO_UNROLL
    for (int row = 0; row < rows; ++row) own.add(value(row));
  }
  moments.sum += own.sum, moments.squares += own.squares;
  warp_barrier();
}

template <int Slices>
FUSEDBN_INLINE void store_moments(const conv1x1::ThreadMoments (&moments)[Slices], int count,
                                  const ForwardWork& work, const BlockPlace& place) {
  constexpr int kChannels = Slices * kSliceChannels;
  Sums<double>* const warps = reinterpret_cast<Sums<double>*>(shared_memory());
  block_barrier();  // The ring becomes scratch memory.
  FUSEDBN_UNROLL
  for (int slice = 0; slice < Slices; ++slice)
    warps[place.warp * kChannels + slice * kSliceChannels + Lane().index] = moments[slice].about_zero(count);
  block_barrier();
  const int channel = place.across * kChannels + thread_index();
  if (thread_index() >= kChannels || channel >= work.shape.outputs) return;
  Sums<double> total = {0, 0};
  for (int warp = 0; warp < work.tiling.threads >> 5; ++warp)
    total = total + warps[warp * kChannels + thread_index()];
  work.partials[int64_t(channel) * work.tiling.stripes + place.stripe] = total;
}

template <class T, int Slices>
__global__ void __launch_bounds__(kMostForwardThreads, 32 * forward_warps(Slices) / kMostForwardThreads)
    forward_kernel(const __grid_constant__ ForwardWork work) {
  const Shape& shape = work.shape;
  const Tiling& tiling = work.tiling;
  const BlockPlace place(tiling);
  const int slices = shape.input_slices(), own_row = place.warp * kGroupRows;
  const auto packed_of = [&](char* stage, int slice) {
    return tiling.streams_weights ? stage + tiling.wide_offset
                                  : shared_memory() + tiling.ring_bytes + slice * packed_bytes(Slices);
  };
  const auto brings_weights = [&](int tile) { return tiling.streams_weights || tile == place.stripe; };
  auto fill = [&, tile = place.stripe, slice = 0](char* stage) mutable {
    if (tile >= tiling.tiles) return;
    conv1x1::start_group<1>(stage + own_row * kSliceRowBytes, 0, fresh_lane(),
                            DenseRows(work.x, shape.inputs, shape.rows()),
                            conv1x1::first_row_of<true>(tiling, tile) + own_row, slice);
    if (brings_weights(tile))
      start_packed<Slices>(packed_of(stage, slice), work, place.across * Slices * kSliceChannels, slice);
    if (++slice == slices) slice = 0, tile += tiling.stripes;
  };
  wait_for_previous_kernel();
  conv1x1::Ring ring = {tiling};
  ring.start(fill, [] {});

  conv1x1::ThreadMoments moments[Slices] = {};
  int count = 0;
  for (int tile = place.stripe; tile < tiling.tiles; tile += tiling.stripes) {
    const int first_row = conv1x1::first_row_of<true>(tiling, tile) + own_row;
    const Lane lane = fresh_lane();
    Sums16x32 z[Slices] = {};
    char* group = nullptr;
    FUSEDBN_NO_UNROLL
    for (int slice = 0; slice < slices; ++slice) {
      Chunk gates[2] = {};
      if (work.gate) {
        const DenseRows rows(work.gate, shape.inputs, shape.samples);
        const int chunk = slice * kSliceChunks + lane.chunk;
        FUSEDBN_UNROLL
        for (int half = 0; half < 2; ++half) {
          const int sample = divide(first_row + lane.row + 8 * half, work.by_positions);
          if (sample < rows.rows && chunk < rows.chunks)
            gates[half] = reinterpret_cast<const Chunk*>(rows.at(sample))[chunk];
        }
      }
      char* const stage = ring.wait();
      if (brings_weights(tile)) {
        conv1x1::publish_to_warp_groups();
        block_barrier();
      }
      ring.refill(fill);
      const char* const packed = packed_of(stage, slice);
      group = stage + own_row * kSliceRowBytes;
      if (work.stats) normalize_group<T>(group, packed + weight_bytes(Slices), gates, lane, work);
      warp_barrier();
      add_slice<T>(z, Factor(lane, group), packed);
    }
    const int rows = clamp(shape.rows() - first_row, 0, kGroupRows);
    FUSEDBN_UNROLL
    for (int slice = 0; slice < Slices; ++slice) {
      const Chunk chunks[2] = {conv1x1::row_of<T>(z[slice], 0).rounded(),
                               conv1x1::row_of<T>(z[slice], 1).rounded()};
      conv1x1::store_group({work.z, shape.outputs, shape.rows()}, lane, first_row,
                           place.across * Slices + slice, chunks);
      if (work.partials && rows > 0) add_moments<T>(moments[slice], chunks, group, lane, rows, count == 0);
    }
    count += rows;
  }
  let_next_kernel_start();
  if (work.partials) store_moments(moments, count, work, place);
}

constexpr int kMergeThreads = 128;

// A warp adds up one channel's stripes. The template only gives each compiled unit a kernel of its own.
template <class T, int Slices>
__global__ void __launch_bounds__(kMergeThreads) moments_kernel(const __grid_constant__ ForwardWork work) {
  const int channel = block_index() * (kMergeThreads / 32) + thread_index() / 32,
            stripes = work.tiling.stripes;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (channel >= work.shape.outputs) return;
  const Sums<double> total =
      sum_over_group(sum_share(work.partials + int64_t(channel) * stripes, stripes, Lane().index, 32), 32);
  if (Lane().index == 0)
    store_as_row(moments_about(0, total, count_of(work.shape.rows())), work.moments, work.shape.outputs,
                 channel);
}

}  // namespace fusedbn::stored1x1
