// The second steps of all the norms that have read a part, added up in one pass over their gradients.
#include "fusions/cat/arguments.h"
#include "kernels/chunk.cuh"

namespace fusedbn::cat {

// A row for each reader's scale, and then one offset, slope and centre that stand for those of all.
FUSEDBN_INLINE void fill_table(float* table, const SecondSteps& work, int channel) {
  const float center = work.of[0].step[kCenter * work.of[0].pitch + channel];
  double offset = 0, slope = 0;
  for (int reader = 0; reader < work.readers; ++reader) {
    const auto row = [&](int which) { return work.of[reader].step[which * work.of[reader].pitch + channel]; };
    table[reader * kBlockChannels] = row(cat::kScale);
    slope += row(kSlope);
    offset += row(kOffset) + double(row(kSlope)) * (center - row(kCenter));
  }
  table += work.readers * kBlockChannels;
  table[0] = float(offset), table[kBlockChannels] = float(slope), table[2 * kBlockChannels] = center;
}

template <class T>
__global__ void __launch_bounds__(kThreads, kBlocksOnAnSm)
    second_steps_kernel(const __grid_constant__ SecondSteps work) {
  constexpr int kBatch = 5;  // loads in flight
  const int first_chunk = block_index() % work.stripes * work.width,
            chunk = first_chunk + thread_index() % work.width;
  const int channel = 8 * first_chunk + thread_index(), rows_at_once = kThreads / work.width;
  float* const table = reinterpret_cast<float*>(shared_memory());
  wait_for_previous_kernel();
  if (thread_index() < 8 * work.width && channel < 8 * work.chunks)
    fill_table(table + thread_index(), work, channel);
  block_barrier();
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
