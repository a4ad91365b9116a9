// The input may be another norm's. The kernels then apply its coefficients and its activation in shared
// memory, once for each value, and round as the stored result would be rounded.
#pragma once

#include "fusions/conv1x1/product.cuh"

namespace fusedbn::conv1x1 {

// That norm's constants for one slice, in shared memory.
FUSEDBN_INLINE char* input_table(const Tiling& tiling, int slice) {
  return shared_memory() + tiling.input_table_offset + slice * kInputConstants * kConstantBytes;
}

// A barrier must follow. The weight is zero past the last channel, so any finite value will do there.
template <int Depth>
FUSEDBN_INLINE void fill_input_table(const Product& product, const Tiling& tiling) {
  const int inputs = product.shape.inputs;
  FUSEDBN_NO_UNROLL
  for (int channel = recomputed(thread_index()); channel < Depth; channel += tiling.threads) {
    const auto copy = [&](int which, StatsRow row) {
      const float value = product.input_stats[row * inputs + (channel < inputs ? channel : 0)];
      write_constant(input_table(tiling, channel >> 5), which, channel & 31, channel < inputs ? value : 0);
    };
    copy(kCenter, kMean), copy(kOutputScale, kScale), copy(kOutputShift, kShift);
  }
}

// For the eight channels of this thread's chunk. The constants are read anew each time, for want of
// registers.
template <class T>
struct InputNorm {
  const Activation& activation;
  const char* table;
  Lane lane;

  FUSEDBN_INLINE InputNorm(const Product& product, const Tiling& tiling, int slice)
      : activation(product.input_activation), table(input_table(tiling, slice)), lane(fresh_lane()) {}

  FUSEDBN_INLINE Values<T> centered(const Chunk chunk) const {
    const Constants center = read_constants(table, kCenter, lane);
    Values<T> values(chunk);
    FUSEDBN_UNROLL
    for (int i = 0; i < kChunkChannels; ++i) values[i] -= center[i];
    return values;
  }

  FUSEDBN_INLINE Values<T> scaled(Values<T> values) const {
    const Constants scale = read_constants(table, kOutputScale, lane),
                    shift = read_constants(table, kOutputShift, lane);
    FUSEDBN_UNROLL
    for (int i = 0; i < kChunkChannels; ++i) values[i] = fma(scale[i], values[i], shift[i]);
    return values;
  }

  FUSEDBN_INLINE Chunk applied(const Chunk chunk) const {
    Values<T> values = scaled(centered(chunk));
    each_lane<T, kAnyActivation, kIdentity>(
        activation, [&](auto kind, int i) { values[i] = activate<T, kind.value>(values[i], activation); });
    return values.rounded();
  }

  // To this thread's share of a group, of which `rows` exist. The others stay zero.
  FUSEDBN_INLINE void apply(char* group, int rows) const {
    FUSEDBN_NO_UNROLL
    for (int half = 0; half < 2 && lane.row + 8 * half < rows; ++half)
      lane.in(group, half) = applied(lane.in(group, half));
  }

  // Backward's two sums for each channel, side by side.
  FUSEDBN_INLINE void add_sums(float (&sums)[2 * kChunkChannels], const Chunk input, const Chunk grad) const {
    Values<T> x = centered(input), y = scaled(x), g(grad);
    each_lane<T, kAnyActivation, kIdentity>(activation, [&](auto kind, int i) {
      g[i] = through_activation<T, kind.value>(g[i], y[i], activation);
    });
    FUSEDBN_UNROLL
    for (int i = 0; i < kChunkChannels; ++i)
      sums[2 * i] += g[i], sums[2 * i + 1] = fma(g[i], x[i], sums[2 * i + 1]);
  }
};

// Deals the groups and slices of an input tile out among all warps, whichever of them copied it. So a barrier
// must come first. `visit` is given the group, its slice, and how many rows exist from there on.
template <int Depth, class Visit>
FUSEDBN_INLINE void for_own_groups(char* tile, const Tiling& tiling, int rows, const Visit& visit) {
  constexpr unsigned kSlices = Depth / kSliceChannels;
  FUSEDBN_NO_UNROLL
  for (unsigned own = recomputed(thread_index()) >> 5;; own += tiling.threads >> 5) {
    const int slice = own % kSlices, row = own / kSlices * kGroupRows;
    if (row >= rows) return;
    visit(tile + slice * slice_bytes(tiling.rows) + row * kSliceRowBytes, slice, rows - row);
  }
}

template <class T, int Depth>
FUSEDBN_INLINE void normalize_tile(char* tile, const Tiling& tiling, const Product& product, int rows) {
  for_own_groups<Depth>(tile, tiling, rows, [&](char* group, int slice, int rows_left) {
    InputNorm<T>(product, tiling, slice).apply(group, rows_left);
  });
}

// That norm's two sums in backward, which each warp of the input's gradient keeps in shared memory.
template <int Depth>
struct InputNormSums {
  static FUSEDBN_INLINE FloatPair* of_warp(const Tiling& tiling, int warp) {
    return reinterpret_cast<FloatPair*>(input_table(tiling, Depth / kSliceChannels)) + warp * Depth;
  }
  static FUSEDBN_INLINE FloatPair& own(const Tiling& tiling, const Lane& lane, int slice) {
    return of_warp(tiling, recomputed(thread_index()) >> 5)[slice * 32 + 8 * lane.chunk + lane.row];
  }

  static FUSEDBN_INLINE void clear(const Tiling& tiling) {
    FUSEDBN_NO_UNROLL
    for (int slice = 0; slice < Depth / kSliceChannels; ++slice) own(tiling, fresh_lane(), slice) = {};
  }

  // Eight threads have sums for the same chunk. In each round a thread keeps half of its channels, and gives
  // the others away, until it has the whole group's sums for one.
  static FUSEDBN_INLINE void add(const Tiling& tiling, const Lane& lane, int slice, float (&sums)[16]) {
    FUSEDBN_UNROLL
    for (int round = 0; round < 3; ++round) {
      const int kept = 8 >> round;
      const bool upper = lane.index & 2 * kept;
      FUSEDBN_UNROLL
      for (int i = 0; i < 8; ++i) {
        if (i >= kept) continue;
        const float low = sums[i], high = sums[kept + i];
        const uint32_t taken = shuffle_word(same_bits<uint32_t>(upper ? low : high), 2 * kept);
        sums[i] = (upper ? high : low) + same_bits<float>(taken);
      }
    }
    FloatPair& total = own(tiling, lane, slice);
    total = {total.first + sums[0], total.second + sums[1]};
  }

  // A part for this block, and zeros for blocks that do not exist.
  static FUSEDBN_INLINE void store(const Tiling& tiling, Sums<double>* parts, int inputs) {
    block_barrier();
    FUSEDBN_NO_UNROLL
    for (int channel = thread_index(); channel < inputs; channel += tiling.threads) {
      Sums<double> total = {0, 0};
      FUSEDBN_NO_UNROLL
      for (int warp = 0; warp < tiling.row_warps; ++warp)
        total =
            total + Sums<double>{of_warp(tiling, warp)[channel].first, of_warp(tiling, warp)[channel].second};
      FUSEDBN_NO_UNROLL
      for (int part = block_index(); part < kInputNormParts; part += tiling.stripes, total = {0, 0})
        parts[channel * kInputNormParts + part] = total;
    }
  }
};

}  // namespace fusedbn::conv1x1
