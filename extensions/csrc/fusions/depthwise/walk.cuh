// A block's way down its rows, as tiling.h describes it: what the depthwise kernels of both directions share.
#pragma once

#include "fusions/depthwise/arguments.h"
#include "kernels/chunk.cuh"

namespace fusedbn::depthwise {

template <class T>
constexpr int kInWord = 4 / sizeof(T);

// The channels of one 32-bit word.
template <class T>
struct alignas(kInWord<T> * sizeof(float)) Word {
  float lanes[kInWord<T>];

  static FUSEDBN_INLINE Word from(uint32_t bits) {
    Values<T> values(Chunk{bits});
    Word word;
    FUSEDBN_UNROLL
    for (int lane = 0; lane < kInWord<T>; ++lane) word[lane] = values[lane];
    return word;
  }
  static FUSEDBN_INLINE Word at(const char* address) {
    return from(*reinterpret_cast<const uint32_t*>(address));
  }

  FUSEDBN_INLINE float& operator[](int lane) { return lanes[lane]; }
  FUSEDBN_INLINE float operator[](int lane) const { return lanes[lane]; }

  FUSEDBN_INLINE void add_product(const Word& a, const Word& b) {
    FUSEDBN_UNROLL
    for (int lane = 0; lane < kInWord<T>; ++lane) lanes[lane] = fma(a[lane], b[lane], lanes[lane]);
  }
  FUSEDBN_INLINE uint32_t rounded() const {
    if constexpr (sizeof(T) == 2) return round_pair(T{}, lanes[0], lanes[1]);
    return same_bits<uint32_t>(lanes[0]);
  }
};

FUSEDBN_INLINE float* table_row(int row) {
  return reinterpret_cast<float*>(shared_memory() + row * kTableRowBytes);
}

// The thread's own channels of a row: those that it computes, and those that it copies.
template <class T>
FUSEDBN_INLINE Word<T> table_word(int row) {
  return reinterpret_cast<const Word<T>*>(table_row(row))[thread_index() % kWords];
}

template <class T>
FUSEDBN_INLINE Values<T> table_chunk(int row) {
  return aligned_values<T>(table_row(row) + thread_index() % kStripeChunks * kLanes<T>);
}

// A thread's share of the copies into a ring: one chunk of one column, in every few rows. Columns outside the
// tensor are never written, so they keep the zeros with which the kernel starts.
struct Ring {
  const RingShape& shape;
  int first_row, in_ring;
  uint32_t in_tensor;

  FUSEDBN_INLINE Ring(const RingShape& shape, int first_column, int stripe, int position_bytes)
      : shape(shape) {
    const int copied = shape.by_copied_columns.divisor, position = thread_index() / kStripeChunks;
    const int in_stripe = thread_index() % kStripeChunks * kChunkBytes,
              start = stripe * kStripeBytes + in_stripe;
    first_row = divide(position, shape.by_copied_columns);
    const int column = clamp(first_column, 0, shape.tensor_columns - copied) + position - first_row * copied;
    in_ring = (column - first_column) * kStripeBytes + in_stripe;
    in_tensor = uint32_t(column) * position_bytes + start;
    const bool copies = first_row < shape.rows_at_once && uint32_t(column - first_column) < shape.columns &&
                        start < position_bytes;
    if (!copies) first_row = 1 << 30;
  }

  // From the ring's start to this row. `wrapped` brings such an offset back after a move of less than the
  // ring.
  FUSEDBN_INLINE uint32_t offset_of(int row) const {
    return (row - divide(row, shape.by_rows) * shape.by_rows.divisor) * shape.pitch;
  }
  FUSEDBN_INLINE uint32_t wrapped(uint32_t offset) const {
    return offset - shape.bytes < offset ? offset - shape.bytes : offset;
  }
  FUSEDBN_INLINE char* at(uint32_t offset) const { return shared_memory() + shape.offset + offset; }

  // Calls `use(row, chunk in the ring, its offset in the tensor)`.
  template <class Use>
  FUSEDBN_INLINE void each_chunk(RowRange rows, const Use& use) const {
    int row = rows.first + first_row;
    if (row >= rows.end) return;
    uint32_t offset = offset_of(row) + in_ring;
    uint64_t in_rows = uint64_t(uint32_t(row)) * shape.tensor_pitch + in_tensor;
    FUSEDBN_NO_UNROLL
    do {
      use(row, reinterpret_cast<Chunk*>(at(offset)), in_rows);
      row += shape.rows_at_once;
      offset = wrapped(offset + shape.rows_at_once * shape.pitch);
      in_rows += uint64_t(uint32_t(shape.rows_at_once)) * shape.tensor_pitch;
    } while (row < rows.end);
  }
};

FUSEDBN_INLINE void copy_chunk(void* to, const void* tensor, uint64_t offset) {
  start_copy<kChunkBytes>(to, static_cast<const char*>(tensor) + offset, cache_policy(false));
}

template <class T, int Window, int Stride, bool IsBackward>
struct Walk {
  static constexpr Stencil kStencil = {Window, Stride, IsBackward};
  static constexpr int kStrip = kStencil.strip(), kSpan = kStencil.span(), kPitch = kStencil.pitch();
  static constexpr int kTaps = Window * Window, kChannels = kWords * kInWord<T>;
  static constexpr int kScratch = kTableRows + kTaps;  // as a row of the table: where the rings lie

  const Tiling& tiling;
  int team, stripe;
  RowRange part;
  int first_column;  // of the tile; backward's first may start before the tensor
  int strip, group_row;
  uint32_t inside = 0;  // a bit for each column of the strip that the result has
  int64_t in_row;       // from the start of a row of the result to the thread's first word

  FUSEDBN_INLINE explicit Walk(const Tiling& tiling) : tiling(tiling) {
    team = divide(block_index(), tiling.by_stripes);
    stripe = block_index() - team * tiling.by_stripes.divisor;
    const int index = divide(team, tiling.by_tiles), tile = team - index * tiling.by_tiles.divisor;
    part.first = index * tiling.rows_in_part;
    part.end = clamp(part.first + tiling.rows_in_part, 0, tiling.rows);
    first_column = tile * tiling.by_strips.divisor * kStrip - (IsBackward ? tiling.padding[1] % Stride : 0);
    group_row = divide(thread_index() / kWords, tiling.by_strips);
    strip = thread_index() / kWords - group_row * tiling.by_strips.divisor;
    if (group_row >= tiling.rows_at_once || channel() >= tiling.channels) group_row = 1 << 30;
    const int column = first_column + strip * kStrip;
    FUSEDBN_UNROLL
    for (int place = 0; place < kStrip; ++place)
      inside |= (uint32_t(column + place) < tiling.columns) << place;
    inside = recomputed(inside);
    in_row = int64_t(column) * position_bytes() + channel() * sizeof(T);
    for (int at = tiling.source.offset + thread_index() * kChunkBytes; at < tiling.shared_bytes;
         at += tiling.threads * kChunkBytes) {
      *reinterpret_cast<Chunk*>(shared_memory() + at) = {};
    }
    block_barrier();
    wait_for_previous_kernel();
  }

  FUSEDBN_INLINE int position_bytes() const { return tiling.channels * sizeof(T); }
  FUSEDBN_INLINE int channel() const { return stripe * kChannels + thread_index() % kWords * kInWord<T>; }
  FUSEDBN_INLINE bool is_inside(int place) const { return inside >> place & 1; }
  // From the start of a ring's row to the thread's first word, where strips lie this many columns apart.
  FUSEDBN_INLINE int word_offset(int pitch) const {
    return strip * pitch * kStripeBytes + thread_index() % kWords * 4;
  }

  FUSEDBN_INLINE Ring source_ring() const {
    const int padding = tiling.padding[1];
    const int first = IsBackward ? (first_column + padding) / Stride - (Window - 1) / Stride
                                 : first_column * Stride - padding;
    return {tiling.source, first, stripe, position_bytes()};
  }

  // Calls `use(place in the table's rows, channel)` in one thread for each of the stripe's channels.
  template <class Use>
  FUSEDBN_INLINE void each_channel(const Use& use) const {
    const int channel = stripe * kChannels + thread_index();
    if (thread_index() < kChannels && channel < tiling.channels) use(thread_index(), channel);
  }

  FUSEDBN_INLINE void load_weights(const void* weight) const {
    const int count = clamp(tiling.channels - stripe * kChannels, 0, +kChannels) * kTaps;
    const T* const from = static_cast<const T*>(weight) + int64_t(stripe) * kChannels * kTaps;
    for (int index = thread_index(); index < count; index += tiling.threads) {
      table_row(kTableRows + index % kTaps)[index / kTaps] = to_real(from[index]);
    }
  }

  FUSEDBN_INLINE void load_norm_before(const void* stats) const {
    each_channel([&](int place, int channel) {
      const float* const rows = static_cast<const float*>(stats) + channel;
      const int64_t pitch = tiling.channels;
      table_row(kCenterBefore)[place] = rows[kMean * pitch];
      table_row(kScaleBefore)[place] = rows[kScale * pitch];
      table_row(kShiftBefore)[place] = rows[kShift * pitch];
    });
  }

  FUSEDBN_INLINE RowRange source_rows(int row) const {
    const int sample = divide(row, tiling.by_height), start = sample * tiling.source_height;
    const RowRange own = tiling.reach({Window, Stride, IsBackward}, row - sample * tiling.by_height.divisor);
    return {start + own.first, start + own.end};
  }

  // Calls `use(row of the window, the thread's first word in that row of the source)`, but not for padding.
  template <class Use>
  FUSEDBN_INLINE void each_source_row(const Ring& source, int row, const Use& use) const {
    const int sample = divide(row, tiling.by_height), own = row - sample * tiling.by_height.divisor;
    constexpr int kBehind = (Window - 1) / Stride;
    const uint32_t padded = own + tiling.padding[0];
    const int top = IsBackward ? padded / Stride - kBehind : own * Stride - tiling.padding[0];
    // The top may lie before the tensor, but by less than a turn of the ring.
    const int turned = sample * tiling.source_height + top + source.shape.by_rows.divisor;
    const uint32_t first = source.offset_of(turned) + word_offset(kPitch);
    FUSEDBN_UNROLL
    for (int i = 0; i < Window; ++i) {
      const int below = IsBackward ? kBehind - i / Stride : i;
      if (uint32_t(top + below) >= tiling.source_height || (IsBackward && padded % Stride != i % Stride))
        continue;
      use(i, source.at(below == 0 ? first : source.wrapped(first + below * source.shape.pitch)));
    }
  }

  // Rounds and stores the strip. Then calls `use(place, its values as stored)`, with `outside` for a column
  // that the result lacks. A choice costs less than a branch.
  template <class Use>
  FUSEDBN_INLINE void store(void* result, int row, const Word<T> (&values)[kStrip], uint32_t outside,
                            const Use& use) const {
    const uint32_t pitch = position_bytes();
    char* to = static_cast<char*>(result) + uint64_t(uint32_t(row)) * tiling.pitch + in_row;
    FUSEDBN_UNROLL
    for (int place = 0; place < kStrip; ++place, to += pitch) {
      const uint32_t bits = values[place].rounded();
      if (is_inside(place)) *reinterpret_cast<uint32_t*>(to) = bits;
      use(place, Word<T>::from(is_inside(place) ? bits : outside));
    }
  }

  // `copy(rows of the source, rows of the result)` starts a step's copies, and `fill_table()` runs while the
  // first are in flight. `prepare(rows of the source)` changes the chunks that the thread itself has copied,
  // so one barrier in each step is enough. `compute(row)` then takes the thread's strip of that row.
  template <class Copy, class FillTable, class Prepare, class Compute>
  FUSEDBN_INLINE void run(const Copy& copy, const FillTable& fill_table, const Prepare& prepare,
                          const Compute& compute) const {
    const int step = tiling.rows_in_step;
    RowRange arriving = {0, source_rows(part.first).first};
    const auto end_of = [&](int row) { return clamp(row + step, 0, part.end); };
    const auto start_step = [&](int row) {
      arriving = {arriving.end, source_rows(end_of(row) - 1).end};
      copy(arriving, RowRange{row, end_of(row)});
      commit_copies();
    };
    start_step(part.first);
    fill_table();
    FUSEDBN_NO_UNROLL
    for (int row = part.first; row < part.end; row += step) {
      wait_for_copies<0>();
      prepare(arriving);
      block_barrier();
      if (row + step < part.end) start_step(row + step);
      FUSEDBN_NO_UNROLL
      for (int own = row + group_row; own < end_of(row); own += tiling.rows_at_once) compute(own);
    }
    let_next_kernel_start();
    block_barrier();  // The rings become scratch memory.
  }
};

}  // namespace fusedbn::depthwise
