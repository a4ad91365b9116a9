// A 1x1 convolution that normalises, activates and gates as it loads, and takes moments as it stores.
//
// Each stage of the ring brings a warp two slices of its own rows. The weights come with the stages. If they
// all fit in shared memory they stay there, and after its first tile no warp waits for the block.
#pragma once

#include "fusions/conv1x1/moments.cuh"
#include "fusions/stored1x1/arguments.h"

namespace fusedbn::stored1x1 {

using conv1x1::BlockPlace, conv1x1::DenseRows, conv1x1::Factor, conv1x1::Lane, conv1x1::Sums16x32;
using conv1x1::fresh_lane, conv1x1::kGroupBytes, conv1x1::kChunkChannels, conv1x1::kConstantBytes,
    conv1x1::kSliceChunks, conv1x1::kSliceRowBytes, conv1x1::offset_of;

// Starts the copies of one stage after another. The tiles go backwards, to start with what L2 still holds.
template <int Slices>
struct Filler {
  const ForwardWork& work;
  const char* weight;  // the thread's first chunk
  int row, outputs_left, channel = 0, part = 0;
  int tiles_left;
  bool brings_weights = true;

  FUSEDBN_INLINE Filler(const ForwardWork& work, const BlockPlace& place) : work(work) {
    const Lane lane;
    row = conv1x1::first_row_of<true>(work.tiling, place.stripe) + place.warp * kGroupRows + lane.row;
    // The weight's rows are dealt out so that a thread's sums are whole chunks of z.
    const int output = place.across * Slices * kSliceChannels + conv1x1::dealt(thread_index() >> 2);

    weight = DenseRows(work.weight, work.shape.inputs, 0).at(output) + lane.chunk * kChunkBytes;
    outputs_left = work.shape.outputs - output;
    tiles_left = work.tiling.tiles - place.stripe;
  }

  static FUSEDBN_INLINE char* packed_of(const Tiling& tiling, char* stage, int channel) {
    return tiling.streams_weights
               ? stage + kInputBytes
               : shared_memory() + tiling.ring_bytes + channel * (packed_bytes(Slices) / kStageChannels);
  }

  FUSEDBN_INLINE void operator()(char* stage) {
    if (tiles_left <= 0) return;
    const int thread = thread_index(), first = channel + (thread & 3) * kChunkChannels,
              inputs_left = work.shape.inputs - first;
    char* const to = stage + (thread >> 5) * kGroupBytes + offset_of(Lane().row, thread & 3);
    const auto start_slice = [&](int slice, const Part& from) {
      const char* const upper =
          from.x + uint64_t(uint32_t(row)) * from.x_pitch + 2u * first + slice * kSliceRowBytes;
      FUSEDBN_UNROLL
      for (int half = 0; half < 2; ++half) {
        start_copy_or_zeros(to + slice * kInputBytes / 2 + half * kGroupBytes / 2,
                            upper + half * 8 * from.x_pitch,
                            row < work.shape.rows() - 8 * half && slice * kSliceChannels < inputs_left);
      }
    };
    if (work.parts[0].end >= work.shape.inputs) {
      start_slice(0, work.parts[0]), start_slice(1, work.parts[0]);
    } else {
      FUSEDBN_UNROLL
      for (int slice = 0; slice < 2; ++slice) {
        while (work.parts[part].end <= first + slice * kSliceChannels) ++part;
        start_slice(slice, work.parts[part]);
      }
    }
    if (brings_weights) start_packed(packed_of(work.tiling, stage, channel), inputs_left);
    if ((channel += kStageChannels) < work.shape.inputs) return;
    channel = part = 0, row -= work.tiling.stripes * kForwardRows, tiles_left -= work.tiling.stripes;
    brings_weights = work.tiling.streams_weights;
  }

  FUSEDBN_INLINE void start_packed(char* packed, int inputs_left) const {
    const int thread = thread_index();
    FUSEDBN_UNROLL
    for (int i = 0; i < 2 * Slices; ++i) {
      const int output = i / 2 * kSliceChannels, slice = i % 2;
      start_copy_or_zeros(packed + slice * packed_bytes(Slices) / 2 + slice_bytes(output) +
                              offset_of(thread >> 2, thread & 3),
                          weight + 2u * (channel + output * work.shape.inputs) + slice * kSliceRowBytes,
                          output < outputs_left && slice * kSliceChannels < inputs_left);
    }
    if (!work.stats || thread >= 16 * kCoefficientRows) return;
    static_assert(kMean == 0 && kShift == kScale + 1);
    const int row = thread >> 4, own = channel + 4 * (thread & 15);
    start_copy_or_zeros(packed + (thread >> 3 & 1) * packed_bytes(Slices) / 2 + weight_bytes(Slices) +
                            row * kConstantBytes + (thread & 7) * kChunkBytes,
                        static_cast<const float*>(work.stats) +
                            (row == kCenterRow ? 0 : row + kScale - kScaleRow) * work.shape.inputs + own,
                        own < work.shape.inputs);
  }
};

// In place, on the chunks that this thread has copied. `gates` are the rows for its upper and lower chunk.
template <class T, int Kind>
FUSEDBN_INLINE void normalize_group(char* group, const char* table, const Chunk* const (&gates)[2], int chunk,
                                    const ForwardWork& work) {
  const Lane lane;
  const auto center = conv1x1::read_constants(table, kCenterRow, lane),
             scale = conv1x1::read_constants(table, kScaleRow, lane),
             shift = conv1x1::read_constants(table, kShiftRow, lane);
  Values<T> y[2] = {Values<T>(lane.in(group, 0)), Values<T>(lane.in(group, 1))};
  FUSEDBN_UNROLL
  for (int i = 0; i < 16; ++i)
    y[i / 8][i % 8] = fma(scale[i % 8], y[i / 8][i % 8] - center[i % 8], shift[i % 8]);
  if (!work.gate) {
    lane.in(group, 0) = activated_and_rounded<T, Kind>(y[0], work.activation);
    lane.in(group, 1) = activated_and_rounded<T, Kind>(y[1], work.activation);
    return;
  }
  chunk = chunk * kChunkChannels < work.shape.inputs ? chunk : 0;
  Values<T> factors[2] = {Values<T>(gates[0][chunk]), Values<T>(gates[1][chunk])};
  FUSEDBN_UNROLL
  for (int i = 0; i < 16; ++i)
    y[i / 8][i % 8] = activate<T, Kind>(y[i / 8][i % 8], work.activation) * factors[i / 8][i % 8];
  lane.in(group, 0) = y[0].rounded(), lane.in(group, 1) = y[1].rounded();
}

template <class T, int Slices>
FUSEDBN_INLINE void add_stage(Sums16x32 (&z)[Slices], const char* group, const char* packed) {
  constexpr int kPieceBytes = slice_bytes(kSliceChannels);
  const Factor inputs[2] = {Factor(Lane(), group), Factor(Lane(), group + kInputBytes / 2)};
  conv1x1::begin_batch(z);
  FUSEDBN_UNROLL
  for (int step = 0; step < 4; ++step) {
    const auto& input = inputs[step / 2].steps[step % 2];
    const auto from = [&](int slice) {
      return conv1x1::SharedFactor{packed, step / 2 * packed_bytes(Slices) / 2 + slice * kPieceBytes,
                                   kPieceBytes, step % 2};
    };
    FUSEDBN_UNROLL
    for (int slice = 0; slice + 1 < Slices; slice += 2)
      conv1x1::start_pieces<T, 2, false, true>(z + slice, input, from(slice));
    if constexpr (Slices % 2 == 1)
      conv1x1::start_pieces<T, 1, false, true>(z + Slices - 1, input, from(Slices - 1));
  }
  conv1x1::end_batch();
  conv1x1::wait_for_products(z);
}

// The chunks go through the warp's own group in shared memory, where each thread reads one channel.
template <class T>
FUSEDBN_INLINE void add_moments(conv1x1::ThreadMoments& moments, const Chunk (&chunks)[2], char* group,
                                const Lane& lane, int rows, bool is_first) {
  warp_barrier();
  lane.in(group, 0) = chunks[0], lane.in(group, 1) = chunks[1];
  warp_barrier();
  const auto value = [&](int row) {
    return to_real(reinterpret_cast<const T*>(group + offset_of(row, lane.index >> 3))[lane.index & 7]);
  };
  if (is_first) moments.pivot = value(0);
  conv1x1::ThreadMoments own = {moments.pivot};  // A short sum, added to the long one, rounds less.
  if (rows >= kGroupRows) {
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
  for (int warp = 0; warp < kWarpGroup / 32; ++warp) total = total + warps[warp * kChannels + thread_index()];
  work.partials[int64_t(channel) * work.tiling.stripes + place.stripe] = total;
}

template <class T, int Slices>
__global__ void __launch_bounds__(kWarpGroup, forward_warps(Slices) / 4)
    forward_kernel(const __grid_constant__ ForwardWork work) {
  const Shape& shape = work.shape;
  const Tiling& tiling = work.tiling;
  const BlockPlace place(tiling);
  Filler<Slices> fill(work, place);
  wait_for_previous_kernel();
  conv1x1::Ring ring = {tiling};
  ring.start(fill, [] {});

  conv1x1::ThreadMoments moments[Slices] = {};
  int count = 0;
  for (int tile = place.stripe; tile < tiling.tiles; tile += tiling.stripes) {
    const int first_row = conv1x1::first_row_of<true>(tiling, tile) + place.warp * kGroupRows;
    const Lane lane;
    const Chunk* gates[2] = {};
    FUSEDBN_UNROLL
    for (int half = 0; half < 2 && work.gate; ++half) {
      const int sample = divide(first_row + lane.row + 8 * half, work.by_positions);
      gates[half] = reinterpret_cast<const Chunk*>(
          DenseRows(work.gate, shape.inputs, 0).at(sample < shape.samples ? sample : 0));
    }
    Sums16x32 z[Slices] = {};
    char* group = nullptr;
    FUSEDBN_NO_UNROLL
    for (int channel = 0; channel < shape.inputs; channel += kStageChannels) {
      wait_for_copies<kForwardStages - 2>();
      char* const stage = ring.take(ring.to_use);
      if (tiling.streams_weights || tile == place.stripe) {
        conv1x1::publish_to_warp_groups();
        block_barrier();
      }
      warp_barrier();  // Other lanes have read what this one now writes over.
      ring.refill(fill);
      const char* const packed = fill.packed_of(tiling, stage, channel);
      group = stage + place.warp * kGroupBytes;
      if (work.stats) {
        with_kind<kIdentity>(work.activation.kind, [&](auto kind) {
          FUSEDBN_NO_UNROLL
          for (int slice = 0; slice < 2 && channel + slice * kSliceChannels < shape.inputs; ++slice) {
            normalize_group<T, kind.value>(group + slice * kInputBytes / 2,
                                           packed + slice * packed_bytes(Slices) / 2 + weight_bytes(Slices),
                                           gates, (channel >> 3) + slice * kSliceChunks + lane.chunk, work);
          }
        });
      }
      warp_barrier();
      add_stage<T>(z, group, packed);
    }
    const int rows = shape.rows() - first_row;
    FUSEDBN_UNROLL
    for (int slice = 0; slice < Slices; ++slice) {
      const Chunk chunks[2] = {conv1x1::row_of<T>(z[slice], 0).rounded(),
                               conv1x1::row_of<T>(z[slice], 1).rounded()};
      conv1x1::store_group({work.z, shape.outputs, shape.rows()}, lane, first_row,
                           place.across * Slices + slice, chunks);
      if (work.partials && rows > 0) add_moments<T>(moments[slice], chunks, group, lane, rows, count == 0);
    }
    if (rows > 0) count += rows < kGroupRows ? rows : kGroupRows;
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
