// A warp's band in backward's first pass: which one it is, and its transposed form in registers.
#pragma once

#include "fusions/conv1x1/product.cuh"

namespace fusedbn::conv1x1 {

// What a warp sums. The block's first bands are the gradient's, two to a slice. The input's follow, and then
// spare warps.
struct alignas(kChunkBytes) Role {
  int band, first_channel, channels_left;
  int offset;  // of its slice within a stage

  Role() = default;
  FUSEDBN_INLINE Role(const Tiling& tiling, const Shape& shape, const BlockPlace& place)
      : band(band_of(tiling, place.warp)) {
    const int input_band = band - 2 * tiling.slices;
    const bool of_input = input_band >= 0;
    first_channel = kBandChannels * (of_input ? place.across * tiling.input_bands + input_band
                                              : place.across * 2 * tiling.slices + band);
    channels_left =
        input_band >= tiling.input_bands ? 0 : (of_input ? shape.inputs : shape.outputs) - first_channel;
    // A warp with nothing to sum reads the input's first slice.
    offset = of_input && channels_left > 0 ? slice() * slice_bytes(tiling.rows) : 0;
    if (!of_input && slice() < shape.slices())
      offset = tiling.wide_offset + (band >> 1) * slice_bytes(tiling.rows);
  }

  FUSEDBN_INLINE int slice() const { return first_channel >> 5; }
  FUSEDBN_INLINE bool filters(const Tiling& tiling) const { return copies(tiling) && channels_left > 0; }
  // A slice's two warps each copy half of its rows, and with a mask or a second dy complete and store them.
  FUSEDBN_INLINE bool copies(const Tiling& tiling) const { return offset >= tiling.wide_offset; }
  FUSEDBN_INLINE Share own_rows(const Tiling& tiling) const {
    const int half = tiling.rows >> 1;
    return {(band & 1) * half, kGroupRows, (band & 1) * half + half};
  }
  FUSEDBN_INLINE int residual_offset(const Tiling& tiling) const {
    return offset - tiling.wide_offset + tiling.side_offset;
  }
  FUSEDBN_INLINE int second_offset(const Tiling& tiling) const {
    return offset - tiling.wide_offset + tiling.second_offset;
  }
  FUSEDBN_INLINE int mask_offset(const Tiling& tiling) const {
    return tiling.side_offset + band * slice_bytes(tiling.rows >> 5);
  }
};

// What each warp keeps in shared memory, since its sums leave no registers for it.
struct WarpState {
  Role role;
  double plain_sums[kBandChannels];
  FloatPair center[8], scale[8], shift[8];  // of a thread's upper and lower channel

  static FUSEDBN_INLINE WarpState& own(const Tiling& tiling) {
    return reinterpret_cast<WarpState*>(shared_memory() + tiling.ring_bytes +
                                        kOnesBytes)[recomputed(thread_index()) >> 5];
  }

  FUSEDBN_INLINE void load_constants(const BackwardWork& work, const Lane& lane) {
    const auto saved = [&](StatsRow row) {
      const auto of = [&](int half) {
        const int channel =
            lane.row + 8 * half < role.channels_left ? role.first_channel + lane.row + 8 * half : 0;
        return *reinterpret_cast<const float*>(address_of(work.layer.stats[row], channel));
      };
      return FloatPair{of(0), of(1)};
    };
    const FloatPair loaded[] = {saved(kMean), saved(kScale), saved(kShift)};
    if (lane.chunk == 0)
      center[lane.row] = loaded[0], scale[lane.row] = loaded[1], shift[lane.row] = loaded[2];
  }

  // Element i of the sums is element i % 8 of a factor's step i / 8.
  FUSEDBN_INLINE void normalize(Sums16x32& z, const Lane& lane) const {
    const FloatPair c = center[lane.row], k = scale[lane.row], b = shift[lane.row];
    FUSEDBN_UNROLL
    for (int i = 0; i < 16; ++i) {
      float& value = z.fragments[i / 4][i % 4];
      value = i & 2 ? fma(k.second, value - c.second, b.second) : fma(k.first, value - c.first, b.first);
    }
  }
};
static_assert(sizeof(WarpState) == kWarpStateBytes);

// Where this lane points, in a slice, for transposed_band().
FUSEDBN_INLINE int band_offset(const Lane& lane, int band) {
  return offset_of((lane.index >> 4) * 8 + (lane.index & 7), 2 * (band & 1) + (lane.index >> 3 & 1));
}

// A band of 32 rows of a tile, transposed: the first factor of a product that sums over the rows.
FUSEDBN_INLINE Factor transposed_band(const char* own) {
  Factor factor;
  load_matrices<true>(factor.steps[0], own);
  load_matrices<true>(factor.steps[1], own + kGroupBytes);
  return factor;
}

template <class T>
FUSEDBN_INLINE void add_transposed(Sums16x32& y, const Factor& residual) {
  Values<T> added[2] = {Values<T>(step_of(residual, 0)), Values<T>(step_of(residual, 1))};
  FUSEDBN_UNROLL
  for (int i = 0; i < 16; ++i) y.fragments[i / 4][i % 4] += added[i / 8][i % 8];
}

template <class T>
FUSEDBN_INLINE void filter_transposed(Factor& g, const Sums16x32& y, const Activation& activation) {
  with_kind<kRelu>(activation.kind, [&](auto kind) {
    if constexpr (kind.value == kRelu || kind.value == kRelu6) {  // these only clear elements
      FUSEDBN_UNROLL
      for (int i = 0; i < 16; ++i) {
        const bool closed =
            through_activation<T, kind.value>(1.0f, y.fragments[i / 4][i % 4], activation) == 0;
        if (closed) g.steps[i / 8][i / 2 % 4] &= i % 2 == 0 ? 0xffff0000u : 0xffffu;
      }
    } else {
      FUSEDBN_UNROLL
      for (int step = 0; step < 2; ++step) {
        Values<T> values(step_of(g, step));
        FUSEDBN_UNROLL
        for (int i = 0; i < 8; ++i)
          values[i] =
              through_activation<T, kind.value>(values[i], y.fragments[2 * step + i / 4][i % 4], activation);
        const Chunk filtered = values.rounded();
        FUSEDBN_UNROLL
        for (int i = 0; i < 4; ++i) g.steps[step][i] = filtered.words[i];
      }
    }
  });
}

FUSEDBN_INLINE void store_transposed(const DenseRows& to, const Lane& lane, int first_row, int first_output,
                                     const Factor& g) {
  FUSEDBN_UNROLL
  for (int step = 0; step < 2; ++step) {
    Chunk words;
    FUSEDBN_UNROLL
    for (int i = 0; i < 4; ++i) words.words[i] = transpose_matrix(g.steps[step][i]);
    words = exchanged(words, lane);
    const int row = first_row + step * kGroupRows + (lane.chunk >> 1) * 8 + lane.row;
    const int chunk = (first_output >> 3) + (lane.chunk & 1);
    if (row < to.rows && chunk < to.chunks)
      store_words(const_cast<char*>(to.at(row)) + chunk * kChunkBytes, words.words);
  }
}

}  // namespace fusedbn::conv1x1
