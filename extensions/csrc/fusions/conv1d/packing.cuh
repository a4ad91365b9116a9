// The copies around a 1x1 convolution's products, which take the halves of the norms before and after it.
#pragma once

#include "fusions/conv1d/walk.cuh"

namespace fusedbn::conv1d {

template <class T, bool IsAligned>
FUSEDBN_INLINE Arriving<T, IsAligned> load(const void* tensor, int64_t elements, const Span& span) {
  Arriving<T, IsAligned> arriving;
  arriving.start(tensor, elements, span);
  return arriving;
}

// Packs what `strip_at(span)` gives for each of the tensor's strips.
template <class T, class StripAt>
FUSEDBN_INLINE void pack(const Walk& walk, void* packed, const StripAt& strip_at) {
  const Tiling& tiling = walk.tiling;
  walk.each_slot([&](const Slot& slot) {
    const Span span = Span::of(slot.plane, tiling.source_columns, slot.first);
    Strip strip = strip_at(span);
    span.fill_outside(strip, 0);
    const int64_t plane = int64_t(walk.channel) * tiling.rows + slot.sample;
    store<T>(packed, {plane * tiling.columns + slot.first, 0xff}, strip);
  });
}

// Calls `use(span, its strip of the packed tensor, what start(span) has given)` for the result's strips.
template <class T, class Start, class Use>
FUSEDBN_INLINE void unpack(const Walk& walk, const void* packed, const Start& start, const Use& use) {
  const Tiling& tiling = walk.tiling;
  walk.each_slot([&](const Slot& slot) {
    const Span span = walk.result_span(slot);
    if (span.inside == 0) return;
    const int64_t plane = int64_t(walk.channel) * tiling.rows + slot.sample;
    const Span source = {plane * packed_length(tiling.columns) + slot.first, span.inside};
    const auto arriving = load<T, false>(packed, INT64_MAX, source);  // It ends with a whole chunk.
    const auto other = start(span);
    use(span, arriving.get(source), other);
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads, kResidentPackingBlocks)
    pack_kernel(const __grid_constant__ PackingWork work, void* const packed) {
  const Walk walk(work.tiling);
  const Norm norm = work.stats ? applying(work.stats, work.tiling.channels, walk.channel) : Norm{};
  pack<T>(walk, packed, [&](const Span& span) {
    const Strip x = load<T, false>(work.tensor, work.tiling.source_elements, span).get(span);
    return work.stats ? activated<T>(centered(x, norm), norm, work.activation) : x;
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads, kResidentPackingBlocks)
    pack_gradient_kernel(const __grid_constant__ PackingWork work, void* const packed) {
  const Walk walk(work.tiling);
  const Norm norm = for_second_step<T>(work.layer, work.tiling.channels, walk.channel);
  pack<T>(walk, packed, [&](const Span& span) {
    const auto grad = load<T, false>(work.tensor, work.tiling.source_elements, span);
    const auto z = load<T, false>(work.layer.x, work.tiling.source_elements, span);
    return second_step<T>(grad.get(span), z.get(span), norm, work.layer.activation);
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads, kResidentPackingBlocks)
    unpack_kernel(const __grid_constant__ ForwardWork work, void* const packed) {
  const Walk walk(work.tiling);
  const float bias = work.bias ? to_real(static_cast<const T*>(work.bias)[walk.channel]) : 0;
  ThreadMoments moments;
  const auto nothing = [](const Span&) { return 0; };
  unpack<T>(walk, packed, nothing, [&](const Span& span, Strip z, int) {
    each_place([&](int place) { z[place] += bias; });
    z = store<T>(work.z, span, z);
    if (work.partials) moments.add(z, span);
  });
  if (work.partials) moments.store(work.partials + int64_t(walk.channel) * work.tiling.teams() + walk.team());
}

template <class T>
__global__ void __launch_bounds__(kThreads, kResidentPackingBlocks)
    unpack_gradient_kernel(const __grid_constant__ BackwardWork work, void* const packed) {
  const Tiling& tiling = work.tiling;
  const void* const stats = work.before.stats[0].data;
  const Walk walk(tiling);
  const Norm norm = stats ? applying(stats, tiling.channels, walk.channel) : Norm{};
  float sum = 0, dot = 0;
  const auto load_input = [&](const Span& span) {
    return load<T, true>(work.before.x, tiling.elements, {span.start, stats ? span.inside : 0});
  };
  unpack<T>(walk, packed, load_input, [&](const Span& span, const Strip& dy, const auto& x) {
    take_first_step<T>(work.before, norm, span, dy, x.get(span), sum, dot);
  });
  const Sums<double> total = sum_over_group(Sums<double>{sum, dot}, 32);
  if (thread_index() % 32 != 0) return;
  float* const partials = work.partials + int64_t(walk.channel) * tiling.teams() + walk.team();
  partials[0] = total.first, partials[int64_t(tiling.channels) * tiling.teams()] = total.second;
}

}  // namespace fusedbn::conv1d
