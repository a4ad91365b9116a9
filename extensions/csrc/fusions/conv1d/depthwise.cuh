// The 1-D depthwise kernels. Both compute at a stride of 1. For a stride of 2, forward drops
// every other result, and backward puts a zero between the gradients.
#pragma once

#include "fusions/conv1d/walk.cuh"

namespace fusedbn::conv1d {

template <class T>
__global__ void __launch_bounds__(kThreads, resident_blocks(false, kMaxWindow, sizeof(T)))
    forward_kernel(const __grid_constant__ ForwardWork work) {
  const Tiling& tiling = work.tiling;
  Walk walk(tiling);
  Arriving<T, false> x;
  ThreadMoments moments;
  float bias = 0;

  const auto source_span = [&](const Slot& slot) {
    return Span::of(slot.plane, tiling.source_columns, slot.first * tiling.stride - tiling.lead);
  };
  const auto load = [&](const Slot& slot) { x.start(work.x, tiling.source_elements, source_span(slot)); };
  const auto fill_tables = [&] {
    if (work.bias) bias = to_real(static_cast<const T*>(work.bias)[walk.channel]);
    if (work.stats && thread_index() == kThreads - 1)
      shared().before = applying(work.stats, tiling.channels, walk.channel);
    walk.load_weights<T>(work.weight, false);
  };
  const auto prepare = [&](const Slot& slot) {
    const Span span = source_span(slot);
    Strip y = x.get(span);
    if (work.stats) y = activated<T>(centered(y, shared().before), shared().before, work.activation);
    span.fill_outside(y, 0);
    return y;
  };
  walk.run(load, fill_tables, prepare, [&](const Span& span) {
    Strip z;
    each_place([&](int place) { z[place] = bias; });
    walk.each_tap<kMaxWindow>(
        [&](int, int place, float weight, float y) { z[place] = fma(weight, y, z[place]); });
    if (tiling.stride == 2) z = {z[0], z[2], z[4], z[6]};
    z = store<T>(work.z, span, z);
    if (work.partials) moments.add(z, span);
  });
  if (work.partials) moments.store(work.partials + int64_t(walk.channel) * tiling.teams() + walk.team());
}

constexpr int kScratchPitch = kThreads + 4;  // against bank conflicts

// Adds up each of the threads' sums over their warp. The scratch memory has a row for each.
template <int MostTaps>
FUSEDBN_INLINE void store_partials(const Walk& walk, const float (&sums)[MostTaps + 2], float* partials) {
  constexpr int kLastBlock = MostTaps / kStrip * kStrip;
  const Tiling& tiling = walk.tiling;
  const int window = tiling.window, whole = window / kStrip * kStrip;
  float* const scratch = reinterpret_cast<float*>(&shared() + 1);
  FUSEDBN_UNROLL
  for (int i = 0; i < MostTaps + 2; ++i) {
    const int row = i < kLastBlock ? i : i < MostTaps ? whole + i - kLastBlock : window + i - MostTaps;
    if (i >= MostTaps || row < (i < kLastBlock ? whole : window))
      scratch[row * kScratchPitch + thread_index()] = sums[i];
  }
  block_barrier();
  for (int row = thread_index() % 32; row < window + 2; row += 32) {
    const Quad* const quads =
        reinterpret_cast<const Quad*>(scratch + row * kScratchPitch) + thread_index() / 32 * 8;
    double total = 0;
    FUSEDBN_UNROLL
    for (int i = 0; i < 8; ++i) {
      const Quad quad = quads[i];
      total += (quad.values[0] + quad.values[1]) + (quad.values[2] + quad.values[3]);
    }
    const int64_t sum = row < window ? window - 1 - row : row;
    partials[(sum * tiling.channels + walk.channel) * tiling.teams() + walk.team()] = total;
  }
}

// The input's gradient is a convolution of dz with the reversed weights. Each value of dz that it reads
// serves a weight's gradient too.
template <class T, int MostTaps>
__global__ void __launch_bounds__(kThreads, resident_blocks(true, MostTaps, sizeof(T)))
    backward_kernel(const __grid_constant__ BackwardWork work) {
  const Tiling& tiling = work.tiling;
  const Backward &before = work.before, &after = work.after;
  const void* const stats = before.stats[0].data;
  Walk walk(tiling);
  Arriving<T, false> grad, z;
  Arriving<T, true> next_x, own_x;
  float sums[MostTaps + 2] = {};  // the weights' gradients, and the two sums of the norm before

  const auto source_span = [&](const Slot& slot) {
    const int halving = tiling.stride - 1, first = (slot.first - tiling.lead + halving) >> halving;
    return Span::of(slot.plane, tiling.source_columns, first, kStrip >> halving);
  };
  const auto load = [&](const Slot& slot) {
    grad.start(after.dy, tiling.source_elements, source_span(slot));
    if (after.x) z.start(after.x, tiling.source_elements, source_span(slot));
    next_x.start(before.x, tiling.elements, walk.result_span(slot));
  };
  const auto fill_tables = [&] {
    if (after.x && thread_index() == kThreads - 1)
      shared().after = for_second_step<T>(after, tiling.channels, walk.channel);
    if (stats && thread_index() == kThreads - 33)
      shared().before = applying(stats, tiling.channels, walk.channel);
    walk.load_weights<T>(work.weight, true);
  };
  const auto prepare = [&](const Slot& slot) {
    const Span span = source_span(slot);
    Strip dz = grad.get(span);
    if (after.x) dz = second_step<T>(dz, z.get(span), shared().after, after.activation);
    span.fill_outside(dz, 0);
    own_x = next_x;
    if (tiling.stride == 1) return dz;
    const bool is_odd = (slot.first - tiling.lead) & 1;
    return is_odd ? Strip{0, dz[0], 0, dz[1], 0, dz[2], 0, dz[3]}
                  : Strip{dz[0], 0, dz[1], 0, dz[2], 0, dz[3], 0};
  };
  walk.run(load, fill_tables, prepare, [&](const Span& span) {
    Strip y = own_x.get(span), dy = {};
    if (stats) y = activated<T>(centered(y, shared().before), shared().before, before.activation);
    span.fill_outside(y, 0);
    walk.each_tap<MostTaps>([&](int tap, int place, float weight, float dz) {
      dy[place] = fma(weight, dz, dy[place]);
      sums[tap] = fma(y[place], dz, sums[tap]);
    });
    take_first_step<T>(before, shared().before, span, dy, own_x.get(span), sums[MostTaps],
                       sums[MostTaps + 1]);
  });
  store_partials<MostTaps>(walk, sums, work.partials);
}

}  // namespace fusedbn::conv1d
