// Eight neighbouring positions of a plane, on their way between memory and one thread's registers. A plane
// may start anywhere in a chunk, but memory is still read and written in whole chunks.
#pragma once

#include "fusions/conv1d/tiling.h"
#include "kernels/chunk.cuh"

namespace fusedbn::conv1d {

struct Strip {
  float values[kStrip];

  FUSEDBN_INLINE float& operator[](int place) { return values[place]; }
  FUSEDBN_INLINE float operator[](int place) const { return values[place]; }
};

// Calls `use(place)` for each place of a strip.
template <class Use>
FUSEDBN_INLINE void each_place(const Use& use) {
  FUSEDBN_UNROLL
  for (int place = 0; place < kStrip; ++place) use(place);
}

// Where a strip lies.
struct Span {
  int64_t start;    // in the tensor
  uint32_t inside;  // a bit for each place that the plane has

  // The first `count` places, from the position `first` of this plane.
  static FUSEDBN_INLINE Span of(int64_t plane, int length, int first, int count = kStrip) {
    const uint32_t before_end = (1u << clamp(length - first, 0, count)) - 1;
    return {plane * length + first, before_end & (~0u << clamp(-first, 0, kStrip))};
  }
  FUSEDBN_INLINE bool has(int place) const { return inside >> place & 1; }

  FUSEDBN_INLINE void fill_outside(Strip& strip, float value) const {
    each_place([&](int place) { strip[place] = has(place) ? strip[place] : value; });
  }
};

FUSEDBN_INLINE uint32_t shifted_down(uint32_t low, uint32_t high, int bits) {
  return uint32_t((uint64_t(high) << 32 | low) >> (bits & 31));
}

// The chunks under a span. Nothing waits for them until get(). Places outside the plane get any values.
template <class T, bool IsAligned>
struct Arriving {
  static constexpr int kWords = kStrip * sizeof(T) / 4, kChunks = kWords / 4 + !IsAligned;
  Chunk chunks[kChunks] = {};

  static FUSEDBN_INLINE int skipped(const Span& span) { return IsAligned ? 0 : span.start & (kLanes<T> - 1); }

  FUSEDBN_INLINE void start(const void* tensor, int64_t elements, const Span& span) {
    const int64_t first = span.start - skipped(span);
    const uint32_t needed = span.inside << skipped(span);
    const T* const from = static_cast<const T*>(tensor) + first;
    const bool is_near_end = first + kChunks * kLanes<T> > elements;
    FUSEDBN_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      const uint32_t lanes = needed >> i * kLanes<T> & ((1 << kLanes<T>)-1);
      if (lanes != 0 && !is_near_end) chunks[i] = reinterpret_cast<const Chunk*>(from)[i];
    }
    if (is_near_end) gather(from, needed);
  }

  FUSEDBN_INLINE Strip get(const Span& span) const {
    const int bytes = skipped(span) * sizeof(T);
    uint32_t words[4 * kChunks];
    FUSEDBN_UNROLL
    for (int i = 0; i < 4 * kChunks; ++i) words[i] = chunks[i / 4].words[i % 4];
    if constexpr (!IsAligned) {
      FUSEDBN_UNROLL
      for (int i = 0; i < kWords + 2; ++i) words[i] = bytes & 8 ? words[i + 2] : words[i];
      FUSEDBN_UNROLL
      for (int i = 0; i < kWords + 1; ++i) words[i] = bytes & 4 ? words[i + 1] : words[i];
      FUSEDBN_UNROLL
      for (int i = 0; i < kWords && sizeof(T) == 2; ++i)
        words[i] = shifted_down(words[i], words[i + 1], 8 * bytes);
    }
    return widened(words);
  }

  static FUSEDBN_INLINE Strip widened(const uint32_t* words) {
    Strip strip;
    each_place([&](int place) {
      strip[place] = Values<T>(Chunk{words[place * sizeof(T) / 4]})[sizeof(T) == 2 ? place % 2 : 0];
    });
    return strip;
  }

 private:
  // Reads only the needed elements, since the tensor may end inside a chunk. Each enters at the top, so that
  // no register is chosen at run time.
  FUSEDBN_INLINE void gather(const T* from, uint32_t needed) {
    using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
    FUSEDBN_NO_UNROLL
    for (int lane = 0; lane < kChunks * kLanes<T>; ++lane) {
      const uint32_t bits = needed >> lane & 1 ? reinterpret_cast<const Bits*>(from)[lane] : 0;
      FUSEDBN_UNROLL
      for (int i = 0; i < 4 * kChunks; ++i) {
        uint32_t& word = chunks[i / 4].words[i % 4];
        const uint32_t above = i + 1 < 4 * kChunks ? chunks[(i + 1) / 4].words[(i + 1) % 4] : bits;
        word = sizeof(T) == 2 ? shifted_down(word, above, 16) : above;
      }
    }
  }
};

// Gives the values as they are stored. The span starts at a multiple of its count, which is 8 or 4.
template <class T>
FUSEDBN_INLINE Strip store(void* tensor, const Span& span, const Strip& strip) {
  constexpr int kChunks = kStrip / kLanes<T>;
  struct alignas(kChunks * 8) HalfStrip {
    uint32_t words[2 * kChunks];
  };
  uint32_t words[4 * kChunks];
  FUSEDBN_UNROLL
  for (int i = 0; i < 4 * kChunks; ++i) {
    if constexpr (sizeof(T) == 2) words[i] = round_pair(T{}, strip[2 * i], strip[2 * i + 1]);
    if constexpr (sizeof(T) == 4) words[i] = same_bits<uint32_t>(strip[i]);
  }
  const auto chunk = [&](int i) {
    return Chunk{words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
  };
  T* const to = static_cast<T*>(tensor) + span.start;
  if (span.inside == 0xff) {
    FUSEDBN_UNROLL
    for (int i = 0; i < kChunks; ++i) store_words(to + i * kLanes<T>, chunk(i).words);
  } else if (span.inside == 0x0f) {
    *reinterpret_cast<HalfStrip*>(to) = same_bits<HalfStrip>(words);
  } else {
    each_place([&](int place) {
      if (span.has(place)) to[place] = element_of<T>(chunk(place / kLanes<T>), place % kLanes<T>);
    });
  }
  return Arriving<T, true>::widened(words);
}

}  // namespace fusedbn::conv1d
