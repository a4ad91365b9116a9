// All of a stored 1x1 convolution's backward in one pass over its input.
//
// A warp works on its band transposed, so a thread has only two channels, and their coefficients and sums
// take few registers. It computes the input's gradient, which takes the input's place in shared memory. It
// computes the normalised input again, which is then the first factor of the weight's gradient as it lies.
#pragma once

#include "fusions/conv1x1/bands.cuh"
#include "fusions/stored1x1/forward.cuh"

namespace fusedbn::stored1x1 {

using conv1x1::kGroupBytes, conv1x1::step_of;
using planes::kPlaneSums;

struct Tile {
  int sample, first_row, rows;
  bool ends_sample;

  FUSEDBN_INLINE Tile(const BackwardWork& work, int index)
      : sample(divide(index, work.tiling.by_tiles_in_sample)) {
    const int top = (index - sample * work.tiling.by_tiles_in_sample.divisor) * work.tiling.rows;
    first_row = sample * work.shape.positions + top;
    ends_sample = work.shape.positions - top <= work.tiling.rows;
    rows = ends_sample ? work.shape.positions - top : work.tiling.rows;
  }
  FUSEDBN_INLINE int padded_rows() const { return (rows + kBandRows - 1) & -kBandRows; }
};

// A warp group moves 16 rows of two slices at a time, and each of its warps four whole cache lines.
struct Mover {
  int group, row, chunk, offset;

  FUSEDBN_INLINE explicit Mover(const Tiling& tiling) {
    const int thread = recomputed(thread_index());
    group = thread >> 7, row = (thread >> 3 & 14) | (thread >> 2 & 1),
    chunk = (thread >> 1 & 4) | (thread & 3);
    offset = (chunk >> 2) * slice_bytes(tiling.rows) + offset_of(row, chunk & 3);
  }

  // Calls `use(place in the tile, offset in the matrix, whether that row exists)` for the thread's chunks of
  // a matrix like the input. A warp group takes its own channels.
  template <class Use>
  FUSEDBN_INLINE void each_input_chunk(const BackwardWork& work, const Tile& tile, char* to,
                                       const Use& use) const {
    const Tiling& tiling = work.tiling;
    const int column = BlockPlace(tiling).across * (tiling.threads >> 4) + 8 * group + chunk;
    const uint32_t pitch = 2 * work.shape.inputs;
    if (column * kChunkBytes >= pitch) return;
    uint64_t in_matrix = uint64_t(uint32_t(tile.first_row + row)) * pitch + column * kChunkBytes;
    to += offset + 2 * group * slice_bytes(tiling.rows);
    FUSEDBN_NO_UNROLL
    for (int own = row; own < tile.padded_rows(); own += kBandRows, to += 2 * kGroupBytes) {
      FUSEDBN_UNROLL
      for (int half = 0; half < 2; ++half, in_matrix += kGroupRows * pitch)
        use(to + half * kGroupBytes, in_matrix, own + half * kGroupRows < tile.rows);
    }
  }
};

template <int Slices>
FUSEDBN_INLINE void start_tile(char* stage, const BackwardWork& work, const Tile& tile) {
  const Tiling& tiling = work.tiling;
  const Mover mover(tiling);
  mover.each_input_chunk(work, tile, stage + tiling.wide_offset, [&](char* to, uint64_t offset, bool exists) {
    start_copy_or_zeros(to, static_cast<const char*>(work.x) + offset, exists);
    if (work.shortcut) {
      start_copy_or_zeros(to + (tiling.side_offset - tiling.wide_offset),
                          static_cast<const char*>(work.shortcut) + offset, exists);
    }
  });
  const DenseRows dz(work.dz, work.shape.outputs, tile.rows);
  FUSEDBN_NO_UNROLL
  for (int top = mover.group * kGroupRows; top < tile.padded_rows(); top += tiling.threads >> 3) {
    const char* const from = dz.at(tile.first_row + top + mover.row) + mover.chunk * kChunkBytes;
    FUSEDBN_UNROLL
    for (int slice = 0; slice < Slices; slice += 2) {
      if (slice + 1 == Slices && mover.chunk >= kSliceChunks) break;
      start_copy_or_zeros(stage + slice * slice_bytes(tiling.rows) + top * kSliceRowBytes + mover.offset,
                          from + slice * kSliceRowBytes,
                          top + mover.row < dz.rows && slice * kSliceChunks + mover.chunk < dz.chunks);
    }
  }
}

// From the chunks that the thread fills next, so that needs no further barrier.
FUSEDBN_INLINE void store_tile(char* stage, const BackwardWork& work, const Tile& tile) {
  if (!work.dy) return;
  Mover(work.tiling)
      .each_input_chunk(work, tile, stage + work.tiling.wide_offset,
                        [&](char* from, uint64_t offset, bool exists) {
                          const Chunk chunk = *reinterpret_cast<const Chunk*>(from);
                          if (exists) store_words(static_cast<char*>(work.dy) + offset, chunk.words);
                        });
}

// The reverse of load_matrices<true>(). `row` is where this lane points.
FUSEDBN_INLINE void store_transposed(char* row, const Chunk& words) {
#if __CUDA_ARCH__ >= 900
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   uint32_t(__cvta_generic_to_shared(row))),
               "r"(words.words[0]), "r"(words.words[1]), "r"(words.words[2]), "r"(words.words[3])
               : "memory");
#else
  const Lane lane = fresh_lane();
  const uint32_t own = uint32_t(row - shared_memory());
  FUSEDBN_UNROLL
  for (int matrix = 0; matrix < 4; ++matrix) {
    char* const to = shared_memory() + shuffle_word(own, lane.index ^ (8 * matrix + lane.row));
    reinterpret_cast<uint32_t*>(to)[lane.chunk] = transpose_matrix(words.words[matrix]);
  }
#endif
}

// Of the band's 32 rows. Element i of a step has the lower channel if `i & 2`.
FUSEDBN_INLINE int row_in_band(int step, int i, const Lane& lane) {
  return step * kGroupRows + i / 4 * 8 + 2 * lane.chunk + i % 2;
}

template <class T>
FUSEDBN_INLINE Values<T> values_of(const Sums16x32& sums, int step) {
  Values<T> values;
  FUSEDBN_UNROLL
  for (int i = 0; i < 8; ++i) values[i] = sums.fragments[2 * step + i / 4][i % 4];
  return values;
}

// The weight's columns for this band, as a first factor.
template <class T, int Slices>
FUSEDBN_INLINE void load_columns(Factor (&factors)[Slices], const Product& work, int first_input) {
  const Lane lane;
  FUSEDBN_UNROLL
  for (int i = 0; i < 8 * Slices; ++i) {
    const int output = i / 2 * 8 + lane.row, input = first_input + i % 2 * 8 + 2 * lane.chunk;
    const bool exists = output < work.shape.outputs && input < work.shape.inputs;
    const uint32_t pair =
        static_cast<const uint32_t*>(work.weight)[exists ? (output * work.shape.inputs + input) >> 1 : 0];
    factors[i / 8].steps[i / 4 % 2][i % 4] = exists ? pair : 0;
  }
  FUSEDBN_UNROLL
  for (int i = 0; i < 8 * Slices; ++i) {
    uint32_t& word = factors[i / 8].steps[i / 4 % 2][i % 4];
    word = transpose_matrix(word);
  }
}

// The norm and the gate before the convolution, for a thread's upper and lower channel.
template <class T>
struct NormBefore {
  float center[2], scale[2], shift[2], gate[2];
  float sums[kPlaneSums][2] = {};

  static FUSEDBN_INLINE int channel_of(const BackwardWork& work, int first_input, int half) {
    return clamp(first_input + fresh_lane().row + 8 * half, 0, work.shape.inputs - 1);
  }

  FUSEDBN_INLINE void load(const BackwardWork& work, int first_input) {
    FUSEDBN_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float* const stats = static_cast<const float*>(work.stats) + channel_of(work, first_input, half);
      center[half] = stats[kMean * work.shape.inputs];
      scale[half] = stats[kScale * work.shape.inputs];
      shift[half] = stats[kShift * work.shape.inputs];
    }
  }

  FUSEDBN_INLINE void load_gates(const BackwardWork& work, int first_input, int sample) {
    const T* const row = static_cast<const T*>(work.gate) + int64_t(sample) * work.shape.inputs;
    gate[0] = to_real(row[channel_of(work, first_input, 0)]);
    gate[1] = to_real(row[channel_of(work, first_input, 1)]);
  }

  // Turns x into the convolution's input. The sums are of dy as it is stored, which is zero past the `rows`.
  // Without a gate there is no mean either, so of a plane's sums only the norm's own two are needed.
  template <int Kind, bool Gated>
  FUSEDBN_INLINE void apply(Factor& band, const Chunk (&stored)[2], int rows, const Activation& activation) {
    const Lane lane = fresh_lane();
    FUSEDBN_UNROLL
    for (int step = 0; step < 2; ++step) {
      Values<T> values(step_of(band, step)), dy(stored[step]);
      FUSEDBN_UNROLL
      for (int i = 0; i < 8; ++i) {
        const int half = i >> 1 & 1;
        const float offset = values[i] - center[half], argument = fma(scale[half], offset, shift[half]);
        const float g = through_activation<T, Kind>(dy[i], argument, activation);
        values[i] = activate<T, Kind>(argument, activation);
        sums[planes::kGatedSum][half] += g;
        sums[planes::kGatedDot][half] += g * offset;
        if constexpr (Gated) {
          const float slope =
              through_activation<T, Kind>(float(row_in_band(step, i, lane) < rows), argument, activation);
          sums[planes::kGate][half] += dy[i] * values[i];
          sums[planes::kSlopeSum][half] += slope;
          sums[planes::kSlopeDot][half] += slope * offset;
          values[i] *= gate[half];
        }
      }
      const Chunk y = values.rounded();
      FUSEDBN_UNROLL
      for (int word = 0; word < 4; ++word) band.steps[step][word] = y.words[word];
    }
  }

  FUSEDBN_INLINE void store_sums(const BackwardWork& work, int first_input, int row) {
    const Lane lane = fresh_lane();
    FUSEDBN_UNROLL
    for (int i = 0; i < 2 * kPlaneSums; ++i) {
      float total = sums[i / 2][i % 2];
      sums[i / 2][i % 2] = 0;
      FUSEDBN_UNROLL
      for (int lanes = 1; lanes <= 2; lanes *= 2)
        total += same_bits<float>(shuffle_word(same_bits<uint32_t>(total), lanes));
      const int channel = first_input + lane.row + 8 * (i % 2);
      if (lane.chunk == 0 && channel < work.shape.inputs)
        work.partial_sums[(int64_t(row) * kPlaneSums + i / 2) * work.shape.inputs + channel] = total;
    }
  }
};

// Zero times an Inf would be NaN.
FUSEDBN_INLINE void clear_from(Factor& band, int rows) {
  const Lane lane = fresh_lane();
  FUSEDBN_UNROLL
  for (int i = 0; i < 8; ++i) {
    const int left = rows - row_in_band(i / 4, i % 4 * 2, lane);
    band.steps[i / 4][i % 4] &= left <= 0 ? 0 : left == 1 ? 0xffff : ~0u;
  }
}

// `own` is where this lane points in the input's tile.
template <class T>
FUSEDBN_INLINE void store_plain_gradient(const Sums16x32& sums, const Factor& band, char* own,
                                         const BackwardWork& work) {
  FUSEDBN_UNROLL
  for (int step = 0; step < 2; ++step, own += kGroupBytes) {
    Values<T> dy = values_of<T>(sums, step);
    if (work.shortcut) {
      Chunk words;
      load_matrices<true>(words.words, own + (work.tiling.side_offset - work.tiling.wide_offset));
      Values<T> added(words), y(step_of(band, step));
      FUSEDBN_UNROLL
      for (int i = 0; i < 8; ++i) dy[i] = through_activation<T, kRelu>(dy[i] + added[i], y[i], {});
    }
    store_transposed(own, dy.rounded());
  }
}

struct alignas(kChunkBytes) Fragment {
  float sums[4];
};

template <class T, int Slices>
__global__ void __launch_bounds__(32 * backward_warps(Slices), 1)
    backward_kernel(const __grid_constant__ BackwardWork work) {
  const Tiling& tiling = work.tiling;
  const BlockPlace place(tiling);
  // A warp group may have warps to spare. Blocks that share an SM put theirs on different schedulers.
  const int turn = divide(block_index(), tiling.by_sms) * ((work.shape.inputs + kBandChannels - 1) >> 4);
  const int band = (place.warp & ~3) | ((place.warp - turn) & 3);
  const int first_input = place.across * (tiling.threads >> 1) + band * kBandChannels;
  const bool works = first_input < work.shape.inputs;
  const bool normalizes = Slices <= kMostNormalizedSlices && work.stats;
  const int first = place.stripe * tiling.span, end = clamp(first + tiling.span, 0, tiling.tiles);
  auto fill = [&, next = first](char* stage) mutable {
    if (next < end) start_tile<Slices>(stage, work, Tile(work, next++));
  };
  wait_for_previous_kernel();
  conv1x1::Ring ring = {tiling};
  Factor weights[Slices];
  NormBefore<T> norm;
  ring.start(fill, [&] {
    if (normalizes) norm.load(work, first_input);
    load_columns<T>(weights, work, first_input);
  });

  Sums16x32 dweight[Slices] = {};
  const int own_offset = recomputed(tiling.wide_offset + (works ? band >> 1 : 0) * slice_bytes(tiling.rows) +
                                    conv1x1::band_offset(Lane(), band));
  const auto start_weight_gradient = [&](const Factor& input, const char* dz) {
    conv1x1::begin_batch(dweight);
    conv1x1::start_over_rows<T, true>(dweight, input, dz, slice_bytes(tiling.rows));
    conv1x1::end_batch();
  };
  for (int index = first; index < end; ++index) {
    if (normalizes && work.gate) norm.load_gates(work, first_input, Tile(work, index).sample);
    char* const stage = ring.wait();
    conv1x1::publish_to_warp_groups();
    block_barrier();
    if (index > first) store_tile(shared_memory() + ring.to_fill, work, Tile(work, index - 1));
    ring.refill(fill);
    const Tile tile(work, index);
    FUSEDBN_NO_UNROLL
    for (int row = 0; row < tile.rows; row += kBandRows) {
      char* const dz = stage + row * kSliceRowBytes;
      Sums16x32 dy[1] = {};
      conv1x1::start_times_rows<T>(dy, weights, dz, slice_bytes(tiling.rows));
      Factor input = {};
      if (works) input = conv1x1::transposed_band(dz + own_offset);
      conv1x1::wait_for_products(dy);
      if (works && normalizes) {
        const Chunk stored[2] = {values_of<T>(dy[0], 0).rounded(), values_of<T>(dy[0], 1).rounded()};
        store_transposed(dz + own_offset, stored[0]);
        store_transposed(dz + own_offset + kGroupBytes, stored[1]);
        with_kind<kIdentity>(work.activation.kind, [&](auto kind) {
          work.gate ? norm.template apply<kind.value, true>(input, stored, tile.rows - row, work.activation)
                    : norm.template apply<kind.value, false>(input, stored, tile.rows - row, work.activation);
        });
        if (tile.rows - row < kBandRows) clear_from(input, tile.rows - row);
      } else if (works) {
        store_plain_gradient<T>(dy[0], input, dz + own_offset, work);
      }
      start_weight_gradient(input, dz);
      conv1x1::wait_for_products(dweight);
    }
    if (normalizes && (tile.ends_sample || index + 1 == end))
      norm.store_sums(work, first_input, place.stripe + tile.sample);
  }
  let_next_kernel_start();
  block_barrier();
  store_tile(shared_memory() + ring.to_fill, work, Tile(work, end - 1));
  if (!works) return;
  float* const sums = work.partial_weights + int64_t(place.stripe) * work.weight_sums() +
                      first_input * Slices * kSliceChannels;
  FUSEDBN_UNROLL
  for (int i = 0; i < 4 * Slices; ++i)
    reinterpret_cast<Fragment*>(sums)[32 * i + fresh_lane().index] =
        same_bits<Fragment>(dweight[i / 4].fragments[i % 4]);
}

}  // namespace fusedbn::stored1x1
