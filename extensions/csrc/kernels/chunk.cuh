// Moving elements between memory and registers: 16-byte chunks, and per-channel values.
#pragma once

#include <string.h>

#include "kernels/arguments.h"
#include "kernels/primitives.cuh"

namespace fusedbn {

template <class T>
constexpr int kLanes = kChunkBytes / sizeof(T);

struct alignas(kChunkBytes) Chunk {
  uint32_t words[4];
};

// An aligned chunk, of which the lanes [first, end) are this thread's.
struct Item {
  uint32_t chunk;  // its index in the tensor
  int first, end;
  uint32_t mask_index;
  bool leaves_tensor = false;

  FUSEDBN_INLINE bool covers(int lane) const { return lane >= first && lane < end; }
  template <class T>
  FUSEDBN_INLINE bool whole() const {
    return end - first == kLanes<T>;
  }
};

FUSEDBN_INLINE uint32_t divide(uint32_t value, const Divider& by) {
  return (multiply_high(value, by.multiplier) + value) >> by.shift;
}

template <class To, class From>
FUSEDBN_INLINE To same_bits(const From& from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

FUSEDBN_INLINE float to_real(Half value) { return half_to_float(value.bits); }
FUSEDBN_INLINE float to_real(BFloat16 value) { return same_bits<float>(uint32_t(value.bits) << 16); }
FUSEDBN_INLINE float to_real(float value) { return value; }
FUSEDBN_INLINE double to_real(double value) { return value; }

template <class T>
FUSEDBN_INLINE T element_of(const Chunk& chunk, int lane) {
  if constexpr (sizeof(T) == 2) {
    return T{uint16_t(chunk.words[lane / 2] >> (lane % 2 * 16))};
  } else if constexpr (sizeof(T) == 4) {
    return same_bits<float>(chunk.words[lane]);
  } else {
    return same_bits<double>(uint64_t(chunk.words[2 * lane + 1]) << 32 | chunk.words[2 * lane]);
  }
}

template <class T>
struct Values {
  Real<T> lanes[kLanes<T>];

  Values() = default;
  FUSEDBN_INLINE explicit Values(const Chunk chunk) {
    FUSEDBN_UNROLL
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      const bool upper_bfloat = std::is_same_v<T, BFloat16> && lane % 2 == 1;  // one instruction, not two
      lanes[lane] = upper_bfloat ? same_bits<float>(chunk.words[lane / 2] & 0xffff0000u)
                                 : to_real(element_of<T>(chunk, lane));
    }
  }
  FUSEDBN_INLINE Real<T>& operator[](int lane) { return lanes[lane]; }

  FUSEDBN_INLINE Chunk rounded() const {
    if constexpr (sizeof(T) == 2) {
      Chunk chunk;
      FUSEDBN_UNROLL
      for (int i = 0; i < 4; ++i) chunk.words[i] = round_pair(T{}, lanes[2 * i], lanes[2 * i + 1]);
      return chunk;
    } else {
      return same_bits<Chunk>(lanes);
    }
  }
};

// Rounding to 16 bits can take a ReLU for nothing, and then a limit takes one instruction for two values.
template <class T, int Kind>
FUSEDBN_INLINE Chunk activated_and_rounded(Values<T> values, const Activation& activation) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(T) == 2 && (Kind == kRelu || Kind == kRelu6)) {
    Chunk chunk;
    FUSEDBN_UNROLL
    for (int i = 0; i < 4; ++i) {
#define FUSEDBN_RECTIFY(type, sixes)                 \
  asm("cvt.rn.relu." type ".f32 %0, %1, %2;"         \
      : "=r"(chunk.words[i])                         \
      : "f"(values[2 * i + 1]), "f"(values[2 * i])); \
  if (Kind == kRelu6) asm("min.NaN." type " %0, %0, %1;" : "+r"(chunk.words[i]) : "r"(sixes))
      if constexpr (std::is_same_v<T, Half>) {
        FUSEDBN_RECTIFY("f16x2", 0x46004600);
      } else {
        FUSEDBN_RECTIFY("bf16x2", 0x40c040c0);
      }
#undef FUSEDBN_RECTIFY
    }
    return chunk;
  } else
#endif
  {
    FUSEDBN_UNROLL
    for (int lane = 0; lane < kLanes<T>; ++lane) values[lane] = activate<T, Kind>(values[lane], activation);
    return values.rounded();
  }
}

template <class T>
struct alignas(kChunkBytes) AlignedValues {
  Values<T> values;
};

template <class T>
FUSEDBN_INLINE Values<T> aligned_values(const Real<T>* from) {
  const AlignedValues<T> aligned = *reinterpret_cast<const AlignedValues<T>*>(from);
  return aligned.values;
}

// Reads the item's own lanes and no others, and waits for them.
template <class T>
FUSEDBN_INLINE void load_lanes(Chunk* slot, const void* tensor, const Item& item) {
  using Bits =
      std::conditional_t<sizeof(T) == 2, uint16_t, std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;
  const Bits* from = reinterpret_cast<const Bits*>(static_cast<const Chunk*>(tensor) + item.chunk);
  FUSEDBN_NO_UNROLL
  for (int lane = item.first; lane < item.end; ++lane) {
    const Bits bits = from[lane];
    memcpy(reinterpret_cast<Bits*>(slot) + lane, &bits, sizeof(bits));
  }
}

// Copies the whole chunk, unless the tensor ends inside it.
template <class T>
FUSEDBN_INLINE void start_load(Chunk* slot, const void* tensor, const Item& item, uint64_t policy) {
  if (item.leaves_tensor) return load_lanes<T>(slot, tensor, item);
  start_copy<kChunkBytes>(slot, static_cast<const Chunk*>(tensor) + item.chunk, policy);
}

template <class T>
FUSEDBN_INLINE void store(void* tensor, const Item& item, const Chunk& chunk) {
  T* to = reinterpret_cast<T*>(static_cast<Chunk*>(tensor) + item.chunk);
  if (item.whole<T>()) return store_words(to, chunk.words);
  FUSEDBN_UNROLL
  for (int lane = 0; lane < kLanes<T>; ++lane) {
    if (item.covers(lane)) to[lane] = element_of<T>(chunk, lane);
  }
}

FUSEDBN_INLINE char* address_of(const ChannelVector& vector, uint32_t channel) {
  return vector.data + uint64_t(channel) * vector.stride;
}

// A per-channel value on its way from memory. Nothing waits for it until get(), so several loads overlap.
template <class T>
struct ChannelValue {
  Real<T> wide;
  uint32_t narrow = 0;

  ChannelValue() = default;
  FUSEDBN_INLINE ChannelValue(const ChannelVector& vector, int channel, Real<T> if_absent) : wide(if_absent) {
    const char* from = address_of(vector, channel);
    if (sizeof(T) == 2 && vector.bytes == 2) narrow = *reinterpret_cast<const uint16_t*>(from);
    if (vector.bytes > 2) wide = *reinterpret_cast<const Real<T>*>(from);
  }
  FUSEDBN_INLINE Real<T> get(const ChannelVector& vector) const {
    if constexpr (sizeof(T) == 2) return vector.bytes == 2 ? to_real(T{uint16_t(narrow)}) : wide;
    return wide;
  }
};

template <class T>
FUSEDBN_INLINE void store_channel(const ChannelVector& vector, int channel, double value) {
  char* to = address_of(vector, channel);
  if constexpr (sizeof(T) == 2) {
    if (vector.bytes == 2) *reinterpret_cast<uint16_t*>(to) = uint16_t(round_pair(T{}, float(value), 0));
  }
  if (vector.bytes > 2) *reinterpret_cast<Real<T>*>(to) = Real<T>(value);
}

// Calls `use(kind, lane)` for each lane, with the activation's kind as a constant. kAnyActivation stands for
// the kinds from `Lowest` on.
template <class T, int Kind, int Lowest = kRelu6, class Use>
FUSEDBN_INLINE void each_lane(const Activation& activation, const Use& use) {
  if constexpr (Kind == kAnyActivation) {
    with_kind<Lowest>(activation.kind, [&](auto kind) { each_lane<T, kind.value>(activation, use); });
  } else {
    FUSEDBN_UNROLL
    for (int lane = 0; lane < kLanes<T>; ++lane) use(std::integral_constant<int, Kind>(), lane);
  }
}

}  // namespace fusedbn
