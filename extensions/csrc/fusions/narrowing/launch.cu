// A 1x1 convolution to few channels, which normalises, activates and gates its wide input as it loads.
#include "fusions/narrowing/slabs.cuh"

namespace fusedbn::narrowing {

using planes::kPlaneSums;

// A warp takes a few positions through all the slabs, and then the next few.
template <class T, int OutputSlabs>
__global__ void __launch_bounds__(kThreads, 3) forward_kernel(const __grid_constant__ ForwardWork work) {
  constexpr int kChunks = kForwardRows / 8, kColumns = 4 * OutputSlabs;
  const int sample = block_index() / work.parts, slabs = work.slabs(), padded = slabs * kSlab;
  const int start = block_index() % work.parts * work.span, end = clamp(start + work.span, 0, work.positions);
  const int first = start + thread_index() / 32 * kForwardRows;
  const int64_t origin = int64_t(sample) * work.positions;
  Chunk* const weights = reinterpret_cast<Chunk*>(shared_memory()) + kForwardStages * kChunks * kThreads;
  float* const table = reinterpret_cast<float*>(weights + slabs * kColumns * 32);
  wait_for_previous_kernel();

  for (int index = thread_index() / 32; index < slabs * kColumns; index += kWarps) {
    const int output = index % kColumns / 4 * kSlab + column_of(index % 4);
    const int input = index / kColumns * kSlab + first_in_slab();
    start_copy_or_zeros(weights + index * 32 + thread_index() % 32,
                        element_at<T>(work.weight, output, work.inputs, input),
                        output < work.outputs && input < work.inputs);
  }
  Column<T> x(work.x, origin + first, work.inputs, 0);
  int rows_left = end - first - line(), next_slab = 0;
  const auto start_stage = [&](int stage) {
    const int rows = next_slab * kSlab + first_in_slab() < work.inputs ? rows_left : 0;
    FUSEDBN_UNROLL
    for (int i = 0; i < kChunks; ++i)
      start_copy_or_zeros(ring_slot(stage * kChunks + i), x.at(i, next_slab), 8 * i < rows);
    commit_copies();
    if (++next_slab == slabs)
      next_slab = 0, rows_left -= kWarps * kForwardRows, x.data = x.at(kWarps * kChunks);
  };
  FUSEDBN_NO_UNROLL
  for (int stage = 0; stage < kForwardStages; ++stage) start_stage(stage);
  for (int channel = thread_index(); channel < padded; channel += kThreads) {
    float values[kTableRows];
    load_channel<T>(work, sample, channel, values);
    FUSEDBN_UNROLL
    for (int row = 0; row < kTableRows; ++row) table[row * padded + channel] = values[row];
  }
  wait_for_copies<kForwardStages - 1>();
  block_barrier();

  int stage = 0;
  FUSEDBN_NO_UNROLL
  for (int top = first; top < end; top += kWarps * kForwardRows) {
    Tile<T> z[kChunks / 2][OutputSlabs];
    FUSEDBN_NO_UNROLL
    for (int slab = 0; slab < slabs; ++slab, stage = (stage + 1) % kForwardStages) {
      const float* const own = table + slab * kSlab + first_in_slab();
      Values<T> center = aligned_values<T>(own), scale = aligned_values<T>(own + padded),
                shift = aligned_values<T>(own + 2 * padded), gate = aligned_values<T>(own + 3 * padded);
      wait_for_copies<kForwardStages - 1>();
      Chunk y[kChunks];
      with_kind<kIdentity>(work.activation.kind, [&](auto kind) {
        FUSEDBN_UNROLL
        for (int i = 0; i < kChunks; ++i) {
          Values<T> values(*ring_slot(stage * kChunks + i));
          FUSEDBN_UNROLL
          for (int lane = 0; lane < 8; ++lane) {
            const float argument = fma(scale[lane], values[lane] - center[lane], shift[lane]);
            values[lane] = activate<T, kind.value>(argument, work.activation) * gate[lane];
          }
          y[i] = values.rounded();
        }
      });
      start_stage(stage);
      FUSEDBN_UNROLL
      for (int column = 0; column < kColumns; ++column) {
        const Chunk weight = weights[(slab * kColumns + column) * 32 + thread_index() % 32];
        FUSEDBN_UNROLL
        for (int i = 0; i < kChunks; i += 2) z[i / 2][column / 4].add(y[i], y[i + 1], column % 4, weight);
      }
    }
    const Column<T> result(work.z, origin + top, work.outputs, 0);
    FUSEDBN_UNROLL
    for (int index = 0; index < kChunks * OutputSlabs; ++index) {
      const int i = index / OutputSlabs, slab = index % OutputSlabs;
      if (top + 8 * i + line() < end && slab * kSlab + first_in_slab() < work.outputs)
        store_words(result.at(i, slab), z[i / 2][slab].row(i % 2).rounded().words);
    }
  }
  wait_for_copies<0>();
}

// Adds up the warp's lines. Each of them ends with the total of one of the thread's channels.
template <class T>
FUSEDBN_INLINE float sum_over_lines(Values<T> sums) {
  FUSEDBN_UNROLL
  for (int half = 4; half > 0; half /= 2) {
    const bool is_upper = line() & half;
    FUSEDBN_UNROLL
    for (int i = 0; i < half; ++i) {
      const float given = is_upper ? sums[i] : sums[i + half], kept = is_upper ? sums[i + half] : sums[i];
      sums[i] = kept + same_bits<float>(shuffle_word(same_bits<uint32_t>(given), 4 * half));
    }
  }
  return sums[0];
}

// A warp keeps one slab of the weight, and of its gradient, in registers as it walks down its part.
// Without a gate there is no mean either, so of the plane's sums only the norm's own two are needed.
template <class T, int OutputSlabs, bool Gated>
__global__ void __launch_bounds__(kThreads, backward_blocks(OutputSlabs, Gated))
    backward_kernel(const __grid_constant__ BackwardWork work) {
  constexpr int kSlots = 2 * (1 + OutputSlabs);  // of a stage: for each half of the rows, x and then dz
  const int team = block_index() / work.slabs(), first_input = block_index() % work.slabs() * kSlab;
  const int piece = team * kWarps + warp_index(), input = first_input + first_in_slab();
  const bool has_piece = piece < work.samples * work.parts, has_inputs = input < work.inputs;
  const int sample = has_piece ? piece / work.parts : 0, start = piece % work.parts * work.span;
  const int end = has_piece ? clamp(start + work.span, 0, work.positions) : 0;
  const int64_t origin = int64_t(sample) * work.positions;
  wait_for_previous_kernel();

  const Column<T> x(work.x, origin + start, work.inputs, first_input),
      dz(work.dz, origin + start, work.outputs, 0);
  const Column<T> gradient(work.dy, origin + start, work.inputs, first_input);
  const int own_rows = (end - start - line() + 7) >> 3, input_rows = has_inputs ? own_rows : 0;
  const auto start_stage = [&](int stage, int turn) {
    FUSEDBN_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      const int row = 2 * turn + slot % 2, slab = slot / 2 - 1;
      const int rows = slot < 2 ? input_rows : slab * kSlab + first_in_slab() < work.outputs ? own_rows : 0;
      start_copy_or_zeros(ring_slot(stage * kSlots + slot), slot < 2 ? x.at(row) : dz.at(row, slab),
                          row < rows);
    }
    commit_copies();
  };
  FUSEDBN_NO_UNROLL
  for (int stage = 0; stage < kBackwardStages; ++stage) start_stage(stage, stage);

  Chunk weights[OutputSlabs][4];  // for each word of dy: the weights of that column
  FUSEDBN_UNROLL
  for (int index = 0; index < 4 * OutputSlabs; ++index) {
    const int output = index / 4 * kSlab + column_of(index % 4);
    const T* const from = element_at<T>(work.weight, output, work.inputs, input);
    const Chunk rows =
        transposed(output < work.outputs && has_inputs ? *reinterpret_cast<const Chunk*>(from) : Chunk{});
    FUSEDBN_UNROLL
    for (int word = 0; word < 4; ++word) weights[index / 4][word].words[index % 4] = rows.words[word];
  }
  float channels[8][kTableRows];
  FUSEDBN_UNROLL
  for (int lane = 0; lane < 8; ++lane) load_channel<T>(work, sample, input + lane, channels[lane]);

  Values<T> sums[kPlaneSums] = {};
  Tile<T> dweight[2 * OutputSlabs];  // A tile's rows are the outputs column_of() two words.
  FUSEDBN_NO_UNROLL
  for (int turn = 0; start + turn * kBackwardRows < end; ++turn) {
    const int stage = turn & (kBackwardStages - 1);
    wait_for_copies<kBackwardStages - 1>();
    const Chunk* const slots = ring_slot(stage * kSlots);
    Tile<T> product;
    FUSEDBN_UNROLL
    for (int slab = 0; slab < OutputSlabs; ++slab) {
      const Chunk upper = slots[(2 * slab + 2) * kThreads], lower = slots[(2 * slab + 3) * kThreads];
      FUSEDBN_UNROLL
      for (int word = 0; word < 4; ++word) product.add(upper, lower, word, weights[slab][word]);
    }
    Chunk dy[2], y[2];
    FUSEDBN_UNROLL
    for (int half = 0; half < 2; ++half) {
      dy[half] = product.row(half).rounded();
      if (2 * turn + half < input_rows) store_words(gradient.at(2 * turn + half), dy[half].words);
    }
    with_kind<kIdentity>(work.activation.kind, [&](auto kind) {
      FUSEDBN_UNROLL
      for (int half = 0; half < 2; ++half) {
        const bool inside = 2 * turn + half < input_rows;  // Elsewhere dy is zero.
        Values<T> values(slots[half * kThreads]), stored(dy[half]);
        FUSEDBN_UNROLL
        for (int lane = 0; lane < 8; ++lane) {
          const float offset = values[lane] - channels[lane][0],
                      z = fma(channels[lane][1], offset, channels[lane][2]);
          const float g = through_activation<T, kind.value>(stored[lane], z, work.activation);
          values[lane] = activate<T, kind.value>(z, work.activation);
          sums[planes::kGatedSum][lane] += g;
          sums[planes::kGatedDot][lane] += g * offset;
          if constexpr (Gated) {
            const float slope = through_activation<T, kind.value>(float(inside), z, work.activation);
            sums[planes::kGate][lane] += stored[lane] * values[lane];
            sums[planes::kSlopeSum][lane] += slope;
            sums[planes::kSlopeDot][lane] += slope * offset;
          }
        }
        y[half] = inside ? values.rounded() : Chunk{};
      }
    });
    y[0] = transposed(y[0]), y[1] = transposed(y[1]);
    FUSEDBN_UNROLL
    for (int slab = 0; slab < OutputSlabs; ++slab) {
      const Chunk upper = transposed(slots[(2 * slab + 2) * kThreads]),
                  lower = transposed(slots[(2 * slab + 3) * kThreads]);
      FUSEDBN_UNROLL
      for (int i = 0; i < 4; i += 2) {
        const uint32_t rows[4] = {upper.words[i], upper.words[i + 1], lower.words[i], lower.words[i + 1]};
        FUSEDBN_UNROLL
        for (int word = 0; word < 4; ++word)
          multiply_add<T>(dweight[2 * slab + i / 2].sums[word], rows, y[0].words[word], y[1].words[word]);
      }
    }
    start_stage(stage, turn + kBackwardStages);
  }
  wait_for_copies<0>();
  let_next_kernel_start();

  FUSEDBN_UNROLL
  for (int sum = 0; sum < kPlaneSums; ++sum) {
    const float total = sum_over_lines(sums[sum]);
    if (has_piece && has_inputs)
      work.partial_sums[(int64_t(piece) * kPlaneSums + sum) * work.inputs + input + line()] = total;
  }
  constexpr int kEntries = OutputSlabs * kSlab * kSlab;
  float* const scratch = reinterpret_cast<float*>(shared_memory());
  block_barrier();  // The rings become scratch memory.
  FUSEDBN_UNROLL
  for (int index = 0; index < 4 * OutputSlabs; ++index) {
    Values<T> row = dweight[index / 2].row(index % 2);
    float* const to = scratch + warp_index() * kEntries + (index / 4 * kSlab + column_of(index % 4)) * kSlab;
    FUSEDBN_UNROLL
    for (int lane = 0; lane < 8; ++lane)
      to[first_in_slab() + lane] = row[lane] * (Gated ? channels[lane][3] : 1);
  }
  block_barrier();
  for (int entry = thread_index(); entry < work.outputs * kSlab; entry += kThreads) {
    float total = 0;
    FUSEDBN_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) total += scratch[warp * kEntries + entry];
    const int channel = first_input + entry % kSlab;
    if (channel < work.inputs)
      work.partial_weights[(int64_t(team) * work.outputs + entry / kSlab) * work.inputs + channel] = total;
  }
}

constexpr int kMembers = 4 * kWarps;  // threads that add up one weight's gradient

constexpr int weight_blocks(const BackwardWork& work) { return work.outputs * work.inputs / 8; }

// The first blocks add up the teams, each for eight weights. In the others, a thread adds up one plane's
// parts.
template <class T>
__global__ void __launch_bounds__(kThreads) merge_kernel(const __grid_constant__ BackwardWork work) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (block_index() < weight_blocks(work)) {
    const int entry = block_index() * 8 + thread_index() % 8;
    double* const shares = reinterpret_cast<double*>(shared_memory()) + thread_index();
    double total = 0;
    for (int64_t team = thread_index() / 8; team < work.teams(); team += kMembers)
      total += work.partial_weights[team * work.outputs * work.inputs + entry];
    *shares = total;
    block_barrier();
    if (thread_index() >= 8) return;
    for (int member = 1; member < kMembers; ++member) total += shares[member * 8];
    return store_channel<T>({static_cast<char*>(work.dweight), sizeof(T), sizeof(T)}, entry, total);
  }
  const int plane = (block_index() - weight_blocks(work)) * kThreads + thread_index();
  const int sample = plane / work.inputs, channel = plane % work.inputs;
  if (sample >= work.samples) return;
  double totals[kPlaneSums] = {};
  for (int64_t piece = sample * work.parts; piece < (sample + 1) * work.parts; ++piece) {
    FUSEDBN_UNROLL
    for (int sum = 0; sum < kPlaneSums; ++sum)
      totals[sum] += work.partial_sums[(piece * kPlaneSums + sum) * work.inputs + channel];
  }
  store_channel<T>({static_cast<char*>(work.dgate), sizeof(T), sizeof(T)}, plane, totals[planes::kGate]);
  const float gate = work.gate ? to_real(static_cast<const T*>(work.gate)[plane]) : 1;
  FUSEDBN_UNROLL
  for (int sum = 0; sum < kPlaneSums; ++sum) {
    work.sums[(int64_t(sample) * kPlaneSums + sum) * work.inputs + channel] =
        planes::as_kept(sum, float(totals[sum]), gate);
  }
}

template <auto Kernel, class Work>
void launch_blocks(const Work& work, void* stream) {
  launch<Kernel>({work.blocks(), kThreads, work.shared_bytes(), 1, false}, stream, work);
}

template <class T>
void Kernels<T>::launch(const ForwardWork& work, void* stream) {
  if (work.output_slabs() == 1) launch_blocks<forward_kernel<T, 1>>(work, stream);
  if (work.output_slabs() == 2) launch_blocks<forward_kernel<T, 2>>(work, stream);
}

template <class T>
void Kernels<T>::launch(const BackwardWork& work, void* stream) {
  const auto with_slabs = [&](auto slabs) {
    if (work.gate) return launch_blocks<backward_kernel<T, slabs.value, true>>(work, stream);
    launch_blocks<backward_kernel<T, slabs.value, false>>(work, stream);
  };
  work.output_slabs() == 1 ? with_slabs(std::integral_constant<int, 1>())
                           : with_slabs(std::integral_constant<int, 2>());
  const int blocks = weight_blocks(work) + ceil_div(work.samples * work.inputs, kThreads);
  fusedbn::launch<merge_kernel<T>>({blocks, kThreads, kThreads * sizeof(double), 1, false}, stream, work);
}

template struct Kernels<FUSEDBN_SCALAR>;

}  // namespace fusedbn::narrowing
