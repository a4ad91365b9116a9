// All of a stored 1x1 convolution's backward in one pass over its input.
//
// A warp works on its band transposed, so a thread has only two channels, and their coefficients and sums
// take few registers. It computes the input's gradient, which takes the input's place in shared memory. It
// computes the normalised input again, which is then the first factor of the weight's gradient as it lies.
#pragma once

#include "fusions/stored1x1/forward.cuh"

namespace fusedbn::stored1x1 {

using conv1x1::step_of;
using planes::kPlaneSums;

#if __CUDA_ARCH__ >= 900
constexpr bool kFromHopper = true;
#else
constexpr bool kFromHopper = false;
#endif

struct Tile {
  int first_row, left;  // the latter in its sample

  FUSEDBN_INLINE Tile(const BackwardWork& work, int index) {
    const int sample = divide(index, work.tiling.by_tiles_in_sample);
    const int top = (index - sample * work.tiling.by_tiles_in_sample.divisor) * work.tiling.rows;
    first_row = sample * work.shape.positions + top, left = work.shape.positions - top;
  }
  FUSEDBN_INLINE int rows(const Tiling& tiling) const { return left < tiling.rows ? left : tiling.rows; }
  FUSEDBN_INLINE bool ends_sample(const Tiling& tiling) const { return left <= tiling.rows; }
  FUSEDBN_INLINE void advance(const BackwardWork& work) {
    first_row += rows(work.tiling);
    left = ends_sample(work.tiling) ? work.shape.positions : left - work.tiling.rows;
  }
};

// A thread's share of a block's columns of the input: the same chunk in each group of rows.
struct Mover {
  // Packed for want of registers.
  uint32_t offsets;  // in a stage: of its first chunk, and of where it points for load_matrices<true>()
  uint32_t packed;   // its row, its part and its first channel

  FUSEDBN_INLINE Mover(const BackwardWork& work, int across) {
    const int chunks = work.tiling.threads >> 4, chunk = thread_index() % chunks,
              row = thread_index() / chunks;
    const int channel = (across * chunks + chunk) * kChunkChannels;
    int part = 0;
    while (work.parts[part].end <= channel) ++part;
    const auto offset = [&](int row, int chunk) {
      return uint32_t(work.tiling.wide_offset + row * work.tiling.pitch + chunk * kChunkBytes);
    };
    const int lane = Lane().index, band = thread_index() >> 5;
    offsets = offset(row, chunk) | offset((lane >> 4) * 8 + (lane & 7), 2 * band + (lane >> 3 & 1)) << 16;
    packed = (channel < work.shape.inputs ? row : kMostBackwardRows) | part << 8 | uint32_t(channel) << 16;
  }

  FUSEDBN_INLINE int row() const { return recomputed(packed) & 0xff; }
  FUSEDBN_INLINE const Part& part(const BackwardWork& work) const {
    return work.parts[recomputed(packed) >> 8 & 0xff];
  }

  // Calls `use(chunks in the stage, chunks in the matrix, whether their rows exist)` for each band of rows.
  template <class Use>
  FUSEDBN_INLINE void each_chunk(const BackwardWork& work, const Tile& tile, char* stage, const void* matrix,
                                 uint32_t pitch, const Use& use) const {
    const uint32_t fields = recomputed(packed);
    const int row = fields & 0xff;
    char* own = const_cast<char*>(static_cast<const char*>(matrix)) +
                uint64_t(uint32_t(tile.first_row + row)) * pitch + 2 * (fields >> 16);
    const int rows = tile.rows(work.tiling);
    FUSEDBN_UNROLL
    for (int top = 0; top < kMostBackwardRows; top += kBandRows, own += kBandRows * pitch) {
      if (top == kBandRows && rows <= kBandRows) break;
      char* const upper = stage + (recomputed(offsets) & 0xffff) + top * work.tiling.pitch;
      char *const chunks[2] = {upper, upper + kGroupRows * work.tiling.pitch}, *const places[2] = {
                                                                                   own,
                                                                                   own + kGroupRows * pitch};
      const bool exist[2] = {row < rows - top, row < rows - top - kGroupRows};
      use(chunks, places, exist);
    }
  }
};

template <int Slices>
FUSEDBN_INLINE void start_tile(char* stage, const BackwardWork& work, const Tile& tile, const Mover& mover,
                               bool has_shortcut) {
  const Tiling& tiling = work.tiling;
  const auto copy = [](const auto& to, const auto& from, const auto& exist) {
    start_copy_or_zeros(to[0], from[0], exist[0]);
    start_copy_or_zeros(to[1], from[1], exist[1]);
  };
  mover.each_chunk(work, tile, stage, mover.part(work).x, mover.part(work).x_pitch, copy);
  char* const side = stage + (tiling.side_offset - tiling.wide_offset);
  if (has_shortcut && !work.is_strided)
    mover.each_chunk(work, tile, side, work.shortcut, 2 * work.shape.inputs, copy);
  if (has_shortcut && work.is_strided) {
    int row = tile.first_row + mover.row();
    mover.each_chunk(
        work, tile, side, work.shortcut, 0, [&](const auto& to, const auto& from, const auto& exist) {
          FUSEDBN_UNROLL
          for (int half = 0; half < 2; ++half, row += kGroupRows) {
            const uint32_t width = work.by_width.divisor, height = work.by_height.divisor;
            const uint32_t line = divide(row, work.by_width), sample = divide(line, work.by_height);
            const uint32_t right = row - line * width, down = line - sample * height;
            const uint32_t own = (sample * ((height + 1) / 2) + down / 2) * ((width + 1) / 2) + right / 2;
            start_copy_or_zeros(to[half], from[half] + uint64_t(own) * uint32_t(2 * work.shape.inputs),
                                exist[half] && (right | down) % 2 == 0);
          }
        });
  }
  const int thread = recomputed(thread_index()), rows = tile.rows(tiling), step = tiling.threads >> 2;
  const int outputs_left = work.shape.outputs - (thread & 3) * kChunkChannels;
  const uint32_t pitch = 2 * work.shape.outputs;
  const char* from = static_cast<const char*>(work.dz) +
                     uint64_t(uint32_t(tile.first_row + (thread >> 2))) * pitch + (thread & 3) * kChunkBytes;
  char* to = stage + offset_of(thread >> 2, thread & 3);
  FUSEDBN_NO_UNROLL
  for (int row = thread >> 2; row < (rows > kBandRows ? kMostBackwardRows : kBandRows); row += step) {
    FUSEDBN_UNROLL
    for (int slice = 0; slice < Slices; ++slice) {
      start_copy_or_zeros(to + slice * slice_bytes(tiling.rows), from + slice * kSliceRowBytes,
                          row < rows && slice * kSliceChannels < outputs_left);
    }
    to += slice_bytes(step), from += step * pitch;
  }
}

// From the chunks that the thread fills next, so that needs no further barrier.
FUSEDBN_INLINE void store_tile(char* stage, const BackwardWork& work, const Tile& tile, const Mover& mover) {
  mover.each_chunk(work, tile, stage, mover.part(work).dy, mover.part(work).dy_pitch,
                   [](const auto& from, const auto& to, const auto& exist) {
                     if (!exist[0]) return;
                     const Chunk upper = *reinterpret_cast<const Chunk*>(from[0]),
                                 lower = *reinterpret_cast<const Chunk*>(from[1]);
                     store_words(to[0], upper.words);
                     if (exist[1]) store_words(to[1], lower.words);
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
template <class T, bool Gated>
struct NormBefore {
  // Without a gate there is no mean either, so of a plane's sums only the norm's own two are needed.
  static constexpr bool takes(int sum) {
    return Gated || sum == planes::kGatedSum || sum == planes::kGatedDot;
  }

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

  // Turns x into the convolution's input, and gives the gradient to store. The sums are of that as it is
  // stored, and it is zero past the `rows`. After a gate it is not filtered, since the mean's is yet to be
  // added.
  template <int Kind>
  FUSEDBN_INLINE Chunk apply(uint32_t (&words)[4], Values<T> dy, int step, int rows,
                             const Activation& activation) {
    const Lane lane = fresh_lane();
    Values<T> offsets(Chunk{words[0], words[1], words[2], words[3]}), y;
    FUSEDBN_UNROLL
    for (int i = 0; i < 8; ++i) {
      offsets[i] -= center[i >> 1 & 1];
      y[i] = fma(scale[i >> 1 & 1], offsets[i], shift[i >> 1 & 1]);
      if constexpr (!Gated) dy[i] = through_activation<T, Kind>(dy[i], y[i], activation);
    }
    const Chunk stored = dy.rounded();
    Chunk input = Gated ? Chunk{} : activated_and_rounded<T, Kind>(y, activation);
    dy = Values<T>(stored);
    FUSEDBN_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int half = i >> 1 & 1;
      const float g = Gated ? through_activation<T, Kind>(dy[i], y[i], activation) : dy[i];
      sums[planes::kGatedSum][half] += g;
      sums[planes::kGatedDot][half] += g * offsets[i];
      if constexpr (Gated) {
        const float slope =
            through_activation<T, Kind>(float(row_in_band(step, i, lane) < rows), y[i], activation);
        y[i] = activate<T, Kind>(y[i], activation);
        sums[planes::kGate][half] += dy[i] * y[i];
        sums[planes::kSlopeSum][half] += slope;
        sums[planes::kSlopeDot][half] += slope * offsets[i];
        y[i] *= gate[half];
      }
    }
    if constexpr (Gated) input = y.rounded();
    FUSEDBN_UNROLL
    for (int word = 0; word < 4; ++word) words[word] = input.words[word];
    return stored;
  }

  FUSEDBN_INLINE void store_sums(const BackwardWork& work, int first_input, int row) {
    const Lane lane = fresh_lane();
    FUSEDBN_UNROLL
    for (int i = 0; i < 2 * kPlaneSums; ++i) {
      if (!takes(i / 2)) continue;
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
  for (int step = 0; step < 2; ++step, own += kGroupRows * work.tiling.pitch) {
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

// The two products of a band with 32 rows of dz.
template <class T, int Slices>
struct Products {
  Factor weights[Slices];
  Sums16x32 dweight[Slices] = {};

  // `meanwhile` runs beside the tensor cores.
  template <class Meanwhile>
  FUSEDBN_INLINE Sums16x32 input_gradient(const char* dz, int bytes_of_slice, const Meanwhile& meanwhile) {
    Sums16x32 dy[1] = {};
    if constexpr (warps_work_alone(Slices)) {
      FUSEDBN_UNROLL
      for (int step = 0; step < 2 * Slices; ++step)
        conv1x1::multiply_pieces<T, 1, false, true>(dy, weights[step / 2].steps[step % 2],
                                                    {dz, step / 2 * bytes_of_slice, 0, step % 2});
      meanwhile();
    } else {
      conv1x1::start_times_rows<T>(dy, weights, dz, bytes_of_slice);
      meanwhile();
      conv1x1::wait_for_products(dy);
    }
    return dy[0];
  }

  FUSEDBN_INLINE void add_weight_gradient(const Factor& input, const char* dz, int bytes_of_slice) {
    if constexpr (warps_work_alone(Slices)) {
      FUSEDBN_UNROLL
      for (int step = 0; step < 2; ++step)
        conv1x1::multiply_pieces<T, Slices, true, true>(dweight, input.steps[step],
                                                        {dz, step * kGroupBytes, bytes_of_slice});
    } else {
      conv1x1::begin_batch(dweight);
      conv1x1::start_over_rows<T, true>(dweight, input, dz, bytes_of_slice);
      conv1x1::end_batch();
      conv1x1::wait_for_products(dweight);
    }
  }
};

template <class T, int Slices, Before Input>
__global__ void __launch_bounds__(32 * backward_warps(Slices, Input, kFromHopper), 1)
    backward_kernel(const __grid_constant__ BackwardWork work) {
  const Tiling& tiling = work.tiling;
  const BlockPlace place(tiling);
  const int first_input = place.across * (tiling.threads >> 1) + place.warp * kBandChannels;
  const bool works = first_input < work.shape.inputs;

  const int first = place.stripe * tiling.span;
  const int tiles = tiling.tiles - first < tiling.span ? tiling.tiles - first : tiling.span;
  const Mover mover(work, place.across);
  Tile tile(work, first), done = tile;
  auto fill = [&, next = tile, left = tiles](char* stage) mutable {
    if (left-- <= 0) return;
    start_tile<Slices>(stage, work, next, mover, Input == kNothing && work.shortcut);
    next.advance(work);
  };
  wait_for_previous_kernel();
  conv1x1::Ring ring = {tiling};
  Products<T, Slices> products;
  NormBefore<T, Input == kGate> norm;
  int sample = divide(first, tiling.by_tiles_in_sample);
  ring.start(fill, [&] {
    if (Input != kNothing) norm.load(work, first_input);
    if (Input == kGate) norm.load_gates(work, first_input, sample);
    load_columns<T>(products.weights, work, first_input);
  });

  for (int left = tiles; left > 0; --left, done = tile, tile.advance(work)) {
    conv1x1::wait_until_pending<0, kMostBackwardStages - 2>(tiling.stages - 2);
    char* const stage = ring.take(ring.to_use);
    if constexpr (!warps_work_alone(Slices)) conv1x1::publish_to_warp_groups();
    block_barrier();
    if (left < tiles) store_tile(shared_memory() + ring.to_fill, work, done, mover);
    ring.refill(fill);
    const int rows = works || !warps_work_alone(Slices) ? tile.rows(tiling) : 0;
    FUSEDBN_NO_UNROLL
    for (int row = 0; row < rows; row += kBandRows) {
      const char* const dz = stage + row * kSliceRowBytes;
      char* const own = stage + row * tiling.pitch + (uint32_t(recomputed(mover.offsets)) >> 16);
      Factor input;
      const Sums16x32 dy = products.input_gradient(dz, slice_bytes(tiling.rows), [&] {
        load_matrices<true>(input.steps[0], own);
        load_matrices<true>(input.steps[1], own + kGroupRows * tiling.pitch);
      });
      if constexpr (Input == kNothing) {
        if (works) store_plain_gradient<T>(dy, input, own, work);
      } else if (works) {
        with_kind<kIdentity>(work.activation.kind, [&](auto kind) {
          FUSEDBN_UNROLL
          for (int step = 0; step < 2; ++step) {
            store_transposed(own + step * kGroupRows * tiling.pitch,
                             norm.template apply<kind.value>(input.steps[step], values_of<T>(dy, step), step,
                                                             rows - row, work.activation));
          }
        });
        if (rows - row < kBandRows) clear_from(input, rows - row);
      }
      products.add_weight_gradient(input, dz, slice_bytes(tiling.rows));
    }
    if (Input == kGate && (tile.ends_sample(tiling) || left == 1)) {
      if (left > 1) norm.load_gates(work, first_input, sample + 1);
      norm.store_sums(work, first_input, place.stripe + sample++);
    }
  }
  let_next_kernel_start();
  if (Input == kNorm) norm.store_sums(work, first_input, place.stripe);
  block_barrier();
  store_tile(shared_memory() + ring.to_fill, work, done, mover);
  if (!works) return;
  float* const sums = work.partial_weights + int64_t(place.stripe) * work.weight_sums() +
                      first_input * Slices * kSliceChannels;
  FUSEDBN_UNROLL
  for (int i = 0; i < 4 * Slices; ++i)
    reinterpret_cast<Fragment*>(sums)[32 * i + fresh_lane().index] =
        same_bits<Fragment>(products.dweight[i / 4].fragments[i % 4]);
}

}  // namespace fusedbn::stored1x1
