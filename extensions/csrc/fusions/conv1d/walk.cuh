// A block's way along its slots, as tiling.h describes it: what the kernels of both directions share.
#pragma once

#include "fusions/conv1d/norms.cuh"

namespace fusedbn::conv1d {

// Half a strip, which is what one access to shared memory moves.
struct alignas(16) Quad {
  float values[4];
};

struct Shared {
  // Steps take turns with two buffers. The halves of the strips lie apart, against bank conflicts.
  Quad source[2][2][kThreads + 1];
  Quad weights[(kMaxWindow + 1) / 4];
  Norm before, after;
};

FUSEDBN_INLINE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }

FUSEDBN_INLINE Strip joined(const Quad low, const Quad high) {
  Strip strip;
  each_place([&](int place) { strip[place] = (place < 4 ? low : high).values[place % 4]; });
  return strip;
}

struct Slot {
  int sample;
  int64_t plane;
  int first;  // position of the result; far outside the plane if the batch has no such slot
};

struct Walk {
  const Tiling& tiling;
  int part, channel;
  int turn = 0;

  FUSEDBN_INLINE explicit Walk(const Tiling& tiling) : tiling(tiling) {
    part = divide(block_index(), tiling.by_channels);
    channel = block_index() - part * tiling.channels;
    wait_for_previous_kernel();
  }

  FUSEDBN_INLINE int team() const { return part * kWarps + thread_index() / 32; }

  FUSEDBN_INLINE Slot slot_at(int index) const {
    const int sample = divide(index, tiling.by_slots_in_row);
    const int64_t plane = int64_t(sample) * tiling.channels + channel;
    const int early = uint32_t(plane) * tiling.columns & (tiling.width - 1);
    const int first = (index - sample * tiling.by_slots_in_row.divisor) * tiling.width - early;
    return {sample, plane, sample < tiling.rows ? first : -(1 << 29)};
  }

  // A step's last threads only load what the others' windows reach.
  FUSEDBN_INLINE Span result_span(const Slot& slot) const {
    return Span::of(slot.plane, tiling.columns, slot.first,
                    thread_index() < tiling.advance ? tiling.width : 0);
  }

  template <class T>
  FUSEDBN_INLINE void load_weights(const void* weight, bool reversed) const {
    static_assert(kMaxWindow <= kThreads);
    const int tap = thread_index();
    if (tap >= tiling.window) return;
    reinterpret_cast<float*>(shared().weights)[reversed ? tiling.window - 1 - tap : tap] =
        to_real(static_cast<const T*>(weight)[channel * tiling.window + tap]);
  }

  FUSEDBN_INLINE Strip source_ahead(int slots) const {
    const auto& halves = shared().source[turn];
    return joined(halves[0][thread_index() + slots], halves[1][thread_index() + slots]);
  }

  // Calls `use(tap, place, weight, the source's value)` for each tap and each place of the thread's strip.
  // The window ends with fewer than eight taps, which are numbered as if it were `MostTaps` long. None is
  // made up with a weight of zero, since that would spread a NaN.
  template <int MostTaps, class Use>
  FUSEDBN_INLINE void each_tap(const Use& use) const {
    const int whole = tiling.window / kStrip;
    Strip own = source_ahead(0);
    const auto take = [&](int block, int first_tap, int count) {
      const Strip weights = joined(shared().weights[2 * block], shared().weights[2 * block + 1]);
      const Strip next = source_ahead(block + 1);
      FUSEDBN_UNROLL
      for (int tap = 0; tap < kStrip; ++tap) {
        if (tap >= count) break;
        each_place([&](int place) {
          use(first_tap + tap, place, weights[tap],
              (place + tap < kStrip ? own : next)[(place + tap) % kStrip]);
        });
      }
      own = next;
    };
    FUSEDBN_UNROLL
    for (int block = 0; block < MostTaps / kStrip; ++block) {
      if (block >= whole) break;
      take(block, block * kStrip, kStrip);
    }
    own = source_ahead(whole);  // Reading it again is cheaper than a move from each way out of the loop.
    take(whole, MostTaps / kStrip * kStrip, tiling.window & (kStrip - 1));
  }

  // Calls `use(slot)` for each of the thread's slots, where no window reaches beyond its own.
  template <class Use>
  FUSEDBN_INLINE void each_slot(const Use& use) const {
    const int first = part * tiling.slots_in_part, end = clamp(first + tiling.slots_in_part, 0, tiling.slots);
    FUSEDBN_NO_UNROLL
    for (int index = first + thread_index(); index < end; index += kThreads) use(slot_at(index));
    let_next_kernel_start();
  }

  // `load(slot)` starts a slot's loads, and `fill_tables()` runs while the first are in flight.
  // `prepare(slot)` gives its strip of the source. `compute(span)` then takes its strip of the result.
  template <class Load, class FillTables, class Prepare, class Compute>
  FUSEDBN_INLINE void run(const Load& load, const FillTables& fill_tables, const Prepare& prepare,
                          const Compute& compute) {
    int index = part * tiling.slots_in_part;
    const int end = clamp(index + tiling.slots_in_part, 0, tiling.slots);
    Slot slot = slot_at(index + thread_index());
    load(slot);
    fill_tables();
    block_barrier();
    FUSEDBN_NO_UNROLL
    for (; index < end; turn ^= 1) {
      const Strip strip = prepare(slot);
      shared().source[turn][0][thread_index()] = {strip[0], strip[1], strip[2], strip[3]};
      shared().source[turn][1][thread_index()] = {strip[4], strip[5], strip[6], strip[7]};
      const Span span = result_span(slot);
      index += tiling.advance;
      if (index < end) load(slot = slot_at(index + thread_index()));
      block_barrier();
      if (span.inside != 0) compute(span);
    }
    let_next_kernel_start();
  }
};

}  // namespace fusedbn::conv1d
