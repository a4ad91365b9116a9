// What the kernels share in computing z = input * weight^T: the weight's way into registers, and z's way out.
#pragma once

#include "fusions/conv1x1/warp_group.cuh"

namespace fusedbn::conv1x1 {

// Where z's columns are its channels, the weight's rows are dealt out so that a thread's eight columns are
// neighbouring channels: a chunk, which moves to and from memory in one piece. This maps either way.
FUSEDBN_INLINE int dealt(int place) { return (place & 6) << 2 | (place >> 2 & 6) | (place & 1); }

// This thread's eight sums of its upper or its lower row.
template <class T>
FUSEDBN_INLINE Values<T> row_of(const Sums16x32& sums, int half) {
  Values<T> values;
  FUSEDBN_UNROLL
  for (int i = 0; i < kChunkChannels; ++i) values[i] = sums.fragments[i / 2][2 * half + i % 2];
  return values;
}

// Its elements lie as those of two fragments do.
FUSEDBN_INLINE Chunk step_of(const Factor& factor, int step) {
  const uint32_t (&words)[4] = factor.steps[step];
  return {{words[0], words[1], words[2], words[3]}};
}

// Each of four neighbouring threads gives a chunk, and gets one word of each. That turns the chunks of a row
// into the words of its fragments, and back.
FUSEDBN_INLINE Chunk exchanged(Chunk chunk, const Lane& lane) {
  FUSEDBN_UNROLL
  for (int bit = 1; bit <= 2; bit *= 2) {
    const int other = 3 - bit;
    const bool upper = lane.chunk & bit;
    const uint32_t low[2] = {chunk.words[0], chunk.words[other]},
                   high[2] = {chunk.words[bit], chunk.words[3]};
    FUSEDBN_UNROLL
    for (int i = 0; i < 2; ++i) {
      const uint32_t taken = shuffle_word(upper ? low[i] : high[i], bit);
      chunk.words[i * other] = upper ? taken : low[i];
      chunk.words[i * other + bit] = upper ? high[i] : taken;
    }
  }
  return chunk;
}

// This thread's fragment words of the weight's rows `output_of(0..Rows)`. Whatever lies outside is zero.
template <class T, int Slices, int Rows, class OutputOf>
FUSEDBN_INLINE void load_weights(Chunk (&chunks)[Slices][Rows], const Product& product, const Lane& lane,
                                 const OutputOf& output_of) {
  const int chunks_in_row = product.shape.inputs >> 3;
  const auto load_all = [&](const auto& read) {
    FUSEDBN_UNROLL
    for (int i = 0; i < Slices * Rows; ++i) {
      const int output = output_of(i % Rows), chunk = i / Rows * kSliceChunks + lane.chunk;
      const bool inside = output < product.shape.outputs && chunk < chunks_in_row;
      const Chunk loaded =
          read(inside ? output * chunks_in_row + chunk : 0);  // no branch, so that loads overlap
      chunks[i / Rows][i % Rows] = inside ? loaded : Chunk{};
    }
  };
  const Chunk* const weight = static_cast<const Chunk*>(product.weight);
  if (product.float32_weight) {
    load_all([&](int index) {
      const Chunk wide[2] = {weight[2 * index], weight[2 * index + 1]};
      Values<T> values;
      FUSEDBN_UNROLL
      for (int i = 0; i < kChunkChannels; ++i) values[i] = element_of<float>(wide[i / 4], i % 4);
      return values.rounded();
    });
  } else {
    load_all([&](int index) { return weight[index]; });
  }
  FUSEDBN_UNROLL
  for (int i = 0; i < Slices * Rows; ++i)
    chunks[i / Rows][i % Rows] = exchanged(chunks[i / Rows][i % Rows], lane);
}

// The weight of one band as a first factor. Its product with a tile is z transposed: a thread has two
// channels.
template <class T, int Slices>
FUSEDBN_INLINE void load_band(Factor (&factors)[Slices], const Product& product, const Lane& lane,
                              int first_output) {
  Chunk chunks[Slices][2];
  load_weights<T>(chunks, product, lane, [&](int half) { return first_output + lane.row + 8 * half; });
  FUSEDBN_UNROLL
  for (int slice = 0; slice < Slices; ++slice) factors[slice] = Factor(chunks[slice][0], chunks[slice][1]);
}

// The warp's band within its block. The last warp group may have warps to spare. Blocks that share an SM put
// theirs on different schedulers.
FUSEDBN_INLINE int band_of(const Tiling& tiling, int warp) {
  return (warp & ~3) | ((warp - int(divide(block_index(), tiling.by_sms)) * 2 * tiling.slices) & 3);
}

struct alignas(8) FloatPair {
  float first, second;
};

// A constant for each of a thread's eight channels.
struct alignas(kChunkBytes) Constants {
  float values[kChunkChannels];

  FUSEDBN_INLINE float operator[](int i) const { return values[i]; }
};

FUSEDBN_INLINE Constants read_constants(const char* table, int which, const Lane& lane) {
  return reinterpret_cast<const Constants*>(table + which * kConstantBytes)[lane.chunk];
}

FUSEDBN_INLINE void write_constant(char* table, int which, int channel, float value) {
  reinterpret_cast<float*>(table + which * kConstantBytes)[channel] = value;
}

// The mask has 16 bits for each thread, group and slice. A pair's two bits are a byte apart.
FUSEDBN_INLINE int mask_bit(int half, int channel) { return channel % 2 * 8 + half * 4 + channel / 2; }

FUSEDBN_INLINE void filter_by_mask(Chunk (&g)[2], uint32_t open) {
  const uint32_t pairs = (open & 0xff) | (open & 0xff00) << 8;
  FUSEDBN_UNROLL
  for (int word = 0; word < 8; ++word) g[word / 4].words[word % 4] &= (pairs >> word & 0x10001) * 0xffff;
}

}  // namespace fusedbn::conv1x1
