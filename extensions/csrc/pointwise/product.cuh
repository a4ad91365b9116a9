// One group of one slice of z = input * weight^T, in a warp's registers.
//
// The tensor cores give a thread two neighbouring columns of each of four *fragments*. The weight's rows are
// dealt out so that those are eight neighbouring channels: a chunk, which moves to and from memory in one
// piece.
#pragma once

#include "pointwise/tiles.cuh"

namespace fusedbn::pointwise {

constexpr int kFragments = 4;

// Swaps the two middle digits of a place among 32, between "chunk, pair" and "fragment, pair of columns".
FUSEDBN_INLINE int dealt(int place) { return (place & 6) << 2 | (place >> 2 & 6) | (place & 1); }

// Each of four neighbouring threads gives a chunk, and gets one word of each.
FUSEDBN_INLINE Chunk transposed(Chunk chunk, const Lane& lane) {
  FUSEDBN_UNROLL
  for (int bit = 1; bit <= 2; bit *= 2) {
    uint32_t (&words)[4] = chunk.words;
    const int other = 3 - bit;
    const bool upper = lane.chunk & bit;
    const uint32_t given[2] = {upper ? words[0] : words[bit], upper ? words[other] : words[3]};
    const uint64_t taken = same_bits<uint64_t>(shuffle_xor(same_bits<double>(given), bit));
    words[0] = upper ? uint32_t(taken) : words[0];
    words[bit] = upper ? words[bit] : uint32_t(taken);
    words[other] = upper ? uint32_t(taken >> 32) : words[other];
    words[3] = upper ? words[3] : uint32_t(taken >> 32);
  }
  return chunk;
}

// Calls `take(input_slice, fragment, chunk)` with this thread's part of the tensor cores' second factor, for
// `Count` input slices that are `step` apart.
template <class T, int Count, class Take>
FUSEDBN_INLINE void load_weights(const Product& product, const Lane& lane, int slice, int first, int step,
                                 const Take& take) {
  const int chunks_in_row = product.shape.inputs / kChunkChannels;
  Chunk chunks[Count][kFragments];
  const auto load_all = [&](const auto& read) {
    FUSEDBN_UNROLL
    for (int i = 0; i < Count * kFragments; ++i) {
      const int output = slice * kSliceChannels + dealt(i % kFragments * 8 + lane.row);
      const int chunk = (first + i / kFragments * step) * kSliceChunks + lane.chunk;
      const bool inside = output < product.shape.outputs && chunk < chunks_in_row;
      const Chunk loaded =
          read(inside ? output * chunks_in_row + chunk : 0);  // no branch, so that loads overlap
      chunks[i / kFragments][i % kFragments] = inside ? loaded : Chunk{};
    }
  };
  const Chunk* const weight = static_cast<const Chunk*>(product.weight);
  if (product.float32_weight) {
    load_all([&](int index) {
      const Chunk wide[2] = {weight[2 * index], weight[2 * index + 1]};
      return same_bits<Values<T>>(wide).rounded();
    });
  } else {
    load_all([&](int index) { return weight[index]; });
  }
  FUSEDBN_UNROLL
  for (int i = 0; i < Count * kFragments; ++i) {
    take(first + i / kFragments * step, i % kFragments,
         transposed(chunks[i / kFragments][i % kFragments], lane));
  }
}

template <class T, int Depth>
struct HeldWeights {
  Chunk chunks[Depth / kSliceChannels][kFragments];

  FUSEDBN_INLINE void load(const Product& product, const Lane& lane, int slice) {
    load_weights<T, Depth / kSliceChannels>(
        product, lane, slice, 0, 1,
        [&](int input_slice, int fragment, Chunk chunk) { chunks[input_slice][fragment] = chunk; });
  }
  FUSEDBN_INLINE Chunk operator()(int input_slice, int fragment) const {
    return chunks[input_slice][fragment];
  }
};

// One slice of a group as the tensor cores' first factor: two steps of 16 channels.
struct Factor {
  uint32_t steps[2][4];

  Factor() = default;
  FUSEDBN_INLINE Factor(const Lane& lane, const char* group) {
    load_matrices<false>(steps[0], group + offset_of(lane.index & 15, lane.index >> 4));
    load_matrices<false>(steps[1], group + offset_of(lane.index & 15, 2 + (lane.index >> 4)));
  }
};

struct Sums16x32 {
  float fragments[kFragments][4] = {};

  // The chunk of the upper or the lower of this thread's rows.
  template <class T>
  FUSEDBN_INLINE Values<T> chunk(int half) const {
    Values<T> values;
    FUSEDBN_UNROLL
    for (int i = 0; i < kChunkChannels; ++i) values[i] = fragments[i / 2][2 * half + i % 2];
    return values;
  }
};

template <class T, int Depth, class Inputs, class Weights>
FUSEDBN_INLINE Sums16x32 project(const Inputs& factor_of, const Weights& weights) {
  Sums16x32 z;
  FUSEDBN_UNROLL
  for (int input_slice = 0; input_slice < Depth / kSliceChannels; ++input_slice) {
    const Factor input = factor_of(input_slice);
    FUSEDBN_UNROLL
    for (int step = 0; step < 2; ++step) {
      FUSEDBN_UNROLL
      for (int fragment = 0; fragment < kFragments; ++fragment) {
        const Chunk weight = weights(input_slice, fragment);
        multiply_add<T>(z.fragments[fragment], input.steps[step], weight.words[2 * step],
                        weight.words[2 * step + 1]);
      }
    }
  }
  return z;
}

// The same, of a group in the input's tile.
template <class T, int Depth, class Weights>
FUSEDBN_INLINE Sums16x32 project_group(const Lane& lane, char* group, int tile_rows, const Weights& weights) {
  return project<T, Depth>([&](int slice) { return Factor(lane, group + slice * slice_bytes(tile_rows)); },
                           weights);
}

// A constant for each of `Count` neighbouring channels of a slice.
template <int Count>
struct alignas(kChunkBytes) Constants {
  float values[Count];

  FUSEDBN_INLINE float operator[](int i) const { return values[i]; }
  static FUSEDBN_INLINE Constants read(const char* table, Constant which, int first) {
    return *reinterpret_cast<const Constants*>(table + which * kConstantBytes + first * sizeof(float));
  }
};

FUSEDBN_INLINE void write_constant(char* table, Constant which, int channel, float value) {
  reinterpret_cast<float*>(table + which * kConstantBytes)[channel] = value;
}

// Normalises a thread's chunks of z.
struct Normalizer {
  Constants<kChunkChannels> center, scale, shift;

  Normalizer() = default;
  FUSEDBN_INLINE Normalizer(const char* table, const Lane& lane)
      : center(center.read(table, kCenter, lane.chunk * kChunkChannels)),
        scale(scale.read(table, kGain, lane.chunk * kChunkChannels)),
        shift(shift.read(table, kShifted, lane.chunk * kChunkChannels)) {}

  template <class T>
  FUSEDBN_INLINE void apply(const Sums16x32& z, Values<T> (&rows)[2]) const {
    FUSEDBN_UNROLL
    for (int half = 0; half < 2; ++half) {
      rows[half] = z.chunk<T>(half);
      FUSEDBN_UNROLL
      for (int i = 0; i < kChunkChannels; ++i)
        rows[half][i] = fma(scale[i], rows[half][i] - center[i], shift[i]);
    }
  }
};

template <class T>
FUSEDBN_INLINE void add_group(Values<T> (&rows)[2], const Lane& lane, char* group) {
  FUSEDBN_UNROLL
  for (int half = 0; half < 2; ++half) {
    Values<T> added(lane.in(group, half));
    FUSEDBN_UNROLL
    for (int i = 0; i < kChunkChannels; ++i) rows[half][i] += added[i];
  }
}

// The mask has 16 bits for each thread, group and slice. A pair's two bits are a byte apart.
FUSEDBN_INLINE int mask_bit(int half, int channel) { return channel % 2 * 8 + half * 4 + channel / 2; }

}  // namespace fusedbn::pointwise
