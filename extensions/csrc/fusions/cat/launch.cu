// The second steps of all the norms that have read a part, added up in one pass over their gradients.
#include "fusions/cat/arguments.h"
#include "kernels/chunk.cuh"

namespace fusedbn::cat {

// A row for each reader's scale, and then one offset, slope and centre that stand for those of all.
// Groups of threads share the readers, since each reader costs a wait for its loads.
FUSEDBN_INLINE void fill_table(float* table, Line* lines, const SecondSteps& work, int first_channel) {
  const int columns = 8 * work.width, groups = kThreads / columns;
  const int column = thread_index() % columns, group = thread_index() / columns,
            channel = first_channel + column;
  const bool takes_part = group < groups && channel < 8 * work.chunks;
  const float center = takes_part && work.center ? work.center[channel] : 0;
  Line line = {0, 0};
  for (int index = group; takes_part && index < work.readers; index += groups) {
    const Reader& reader = work.of[index];
    const auto row = [&](int which) { return reader.stats[which * reader.stats_pitch + channel]; };
    const float scale = row(kScale);
    if (reader.sums) {
      const double factor = -scale * work.share, invstd = row(kInvstd);
      const double slope = reader.sums[reader.sums_pitch + channel] * factor * invstd * invstd;
      line.slope += slope;
      line.offset += reader.sums[channel] * factor + slope * (double(center) - row(kMean) - row(kMeanLow));
    }
    table[index * kBlockChannels + column] = scale;
  }
  lines[thread_index()] = line;
  block_barrier();
  if (takes_part && group == 0) {
    for (int other = 1; other < groups; ++other) {
      const Line& theirs = lines[other * columns + column];
      line.offset += theirs.offset, line.slope += theirs.slope;
    }
    table += work.readers * kBlockChannels + column;
    table[0] = float(line.offset), table[kBlockChannels] = float(line.slope),
    table[2 * kBlockChannels] = center;
  }
  block_barrier();
}

template <class T>
__global__ void __launch_bounds__(kThreads, kBlocksOnAnSm)
    second_steps_kernel(const __grid_constant__ SecondSteps work) {
  constexpr int kBatch = 5;  // loads in flight
  const int first_chunk = block_index() % work.stripes * work.width,
            chunk = first_chunk + thread_index() % work.width;
  const int rows_at_once = kThreads / work.width;
  Line* const lines = reinterpret_cast<Line*>(shared_memory());
  float* const table = reinterpret_cast<float*>(lines + kThreads);
  wait_for_previous_kernel();
  fill_table(table, lines, work, 8 * first_chunk);
  if (chunk >= work.chunks || thread_index() >= rows_at_once * work.width) return;
  const auto table_row = [&](int row) {
    return aligned_values<T>(table + row * kBlockChannels + 8 * (chunk - first_chunk));
  };
  for (int64_t row = block_index() / work.stripes * rows_at_once + thread_index() / work.width;
       row < work.rows; row += work.blocks * rows_at_once) {
    const int64_t index = row * work.chunks + chunk;
    const Chunk input = static_cast<const Chunk*>(work.x)[index];
    const char* const plain_row = static_cast<const char*>(work.plain) + row * work.plain_pitch;
    const Chunk plain = work.plain ? reinterpret_cast<const Chunk*>(plain_row)[chunk] : Chunk{};
    Values<T> dx = table_row(work.readers);
    FUSEDBN_NO_UNROLL
    for (int first = 0; first < work.readers; first += kBatch) {
      Chunk batch[kBatch];
      FUSEDBN_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first + i < work.readers) batch[i] = static_cast<const Chunk*>(work.of[first + i].g)[index];
      }
      FUSEDBN_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first + i >= work.readers) break;
        Values<T> g(batch[i]), scale = table_row(first + i);
        FUSEDBN_UNROLL
        for (int lane = 0; lane < 8; ++lane) dx[lane] = fma(scale[lane], g[lane], dx[lane]);
      }
    }
    Values<T> x(input), added(plain), slope = table_row(work.readers + 1),
                                      center = table_row(work.readers + 2);
    FUSEDBN_UNROLL
    for (int lane = 0; lane < 8; ++lane) {
      // With fixed statistics, an infinite input has a finite gradient.
      if (slope[lane] != 0) dx[lane] = fma(slope[lane], x[lane] - center[lane], dx[lane]);
      dx[lane] += added[lane];
    }
    store_words(static_cast<Chunk*>(work.dx) + index, dx.rounded().words);
  }
}

template <class T>
void launch_second_steps(const SecondSteps& work, void* stream) {
  launch<second_steps_kernel<T>>({work.stripes * work.blocks, kThreads, work.shared_bytes(), 1, false},
                                 stream, work);
}

template void launch_second_steps<FUSEDBN_SCALAR>(const SecondSteps&, void*);

}  // namespace fusedbn::cat
