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

// For the eight channels of this thread's chunk.
template <class T>
struct InputNorm {
  Constants center, scale, shift;

  FUSEDBN_INLINE InputNorm(const char* table, const Lane& lane)
      : center(read_constants(table, kCenter, lane)),
        scale(read_constants(table, kOutputScale, lane)),
        shift(read_constants(table, kOutputShift, lane)) {}

  FUSEDBN_INLINE Values<T> normalized(const Chunk chunk) const {
    Values<T> values(chunk);
    FUSEDBN_UNROLL
    for (int i = 0; i < kChunkChannels; ++i) values[i] = fma(scale[i], values[i] - center[i], shift[i]);
    return values;
  }

  FUSEDBN_INLINE Chunk activated(const Chunk chunk, const Activation& activation) const {
    Values<T> values = normalized(chunk);
    each_lane<T, kAnyActivation, kIdentity>(
        activation, [&](auto kind, int i) { values[i] = activate<T, kind.value>(values[i], activation); });
    return values.rounded();
  }

  FUSEDBN_INLINE Chunk rectified(Chunk chunk) const {
    Values<T> values = normalized(chunk);
    FUSEDBN_UNROLL
    for (int i = 0; i < 4; ++i) chunk.words[i] = round_rectified_pair<T>(values[2 * i], values[2 * i + 1]);
    return chunk;
  }
};

// This thread's share of a group, in `Slices` slices from `first` on. Of its rows, `rows` exist, and the
// others stay zero. The usual case, a ReLU, has a loop of its own with less than half the instructions.
template <class T, int Slices>
FUSEDBN_INLINE void normalize_group(char* group, const Tiling& tiling, const Activation& activation,
                                    int first, int rows) {
  const Lane lane = fresh_lane();
  const char* table = input_table(tiling, first);
  const auto for_slices = [&](const auto& visit) {
    FUSEDBN_NO_UNROLL
    for (int slice = 0; slice < Slices; ++slice) {
      visit();
      group += slice_bytes(tiling.rows), table += kInputConstants * kConstantBytes;
    }
  };
  if (activation.kind == kRelu && rows >= kGroupRows) {
    return for_slices([&] {
      const Chunk upper = lane.in(group, 0), lower = lane.in(group, 1);
      const InputNorm<T> norm(table, lane);
      lane.in(group, 0) = norm.rectified(upper), lane.in(group, 1) = norm.rectified(lower);
    });
  }
  for_slices([&] {
    FUSEDBN_NO_UNROLL
    for (int half = 0; half < 2 && lane.row + 8 * half < rows; ++half)
      lane.in(group, half) = InputNorm<T>(table, lane).activated(lane.in(group, half), activation);
  });
}

// The chunks that this thread copied, of a tile that has `rows`.
template <class T, int Depth>
FUSEDBN_INLINE void normalize_tile(char* tile, const Tiling& tiling, int warp, const Product& product,
                                   int rows) {
  const Share share = share_of_input(tiling, warp);
  FUSEDBN_NO_UNROLL
  for (int row = share.first; row < rows; row += share.step) {
    normalize_group<T, Depth / kSliceChannels>(tile + row * kSliceRowBytes, tiling, product.input_activation,
                                               0, rows - row);
  }
}

}  // namespace fusedbn::conv1x1
