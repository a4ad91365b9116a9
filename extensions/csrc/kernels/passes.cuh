// What each direction does with one chunk: what it loads, what it adds to the sums, and what it writes.
#pragma once

#include "kernels/channel.cuh"

namespace fusedbn {

// A thread's place for one step in the ring: a chunk of each tensor.
struct Slot {
  Chunk* x;
  Chunk* dy;
};

// The same in the shorter ring of what only one phase reads.
struct SideSlot {
  void* residual;  // or its mask
  Chunk* second_dy;
};

// each_lane, for an activation that comes first.
template <class T, class Use>
FUSEDBN_INLINE void each_lane_first(const Activation& activation, const Use& use) {
  with_kind<kRelu>(activation.kind - kComesFirst, [&](auto kind) {
    if constexpr (may_come_first(kind.value)) each_lane<T, kind.value>(activation, use);
  });
}

template <class T, class Walker, int Kind, class Direction>
struct Pass;

template <class T, class Walker, int Kind>
struct Pass<T, Walker, Kind, Forward> {
  static constexpr int kTensors = 1, kChannels = Walker::kChannels;
  static constexpr Phases kSidePhase = kApply;
  static constexpr int kResidualBytes = kChunkBytes;
  using Lanes = Coefficients<Real<T>>[kChannels];

  const Forward& f;
  MomentSums<T> sums[kChannels];
  int seen = 0,
      last_end = kLanes<T>;  // how many values the first lane has summed; where the last chunk ended

  FUSEDBN_INLINE explicit Pass(const Forward& arguments) : f(arguments) {}

  FUSEDBN_INLINE bool has_side() const { return f.residual; }
  FUSEDBN_INLINE void load_side(const Plan&, SideSlot side, const Item& item, uint64_t policy) const {
    start_load<T>(static_cast<Chunk*>(side.residual), f.residual, item, policy);
  }
  FUSEDBN_INLINE void load(Slot slot, const Item& item, Phases, uint64_t policy) const {
    start_load<T>(slot.x, f.x, item, policy);
  }

  FUSEDBN_INLINE bool activates_first() const { return Kind == kAnyActivation && f.activation.comes_first(); }
  FUSEDBN_INLINE void complete(Coefficients<Real<T>>& of, int channel) const {
    if (activates_first()) of.first_bias = ChannelValue<T>(f.first_bias, channel, 0).get(f.first_bias);
  }
  FUSEDBN_INLINE Values<T> input(const Lanes& lanes, Slot slot) const {
    Values<T> x(*slot.x);
    if constexpr (Kind == kAnyActivation) {
      if (!activates_first()) return x;
      each_lane_first<T>(f.activation, [&](auto kind, int lane) {
        x[lane] = activate<T, kind.value>(x[lane] + lanes[lane % kChannels].first_bias, f.activation);
      });
    }
    return x;
  }

  FUSEDBN_INLINE void reduce(const Lanes& lanes, Slot slot, SideSlot, const Item& item, int step, bool) {
    Values<T> x = input(lanes, slot);
    if (seen == 0) {
      FUSEDBN_UNROLL
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        if (item.covers(lane)) sums[lane % kChannels].start_at(x[lane]);
      }
    }
    if (MomentSums<T>::settles_at(step) && seen > 0) {
      const float count = float(seen), inverse = 1 / count;
      FUSEDBN_UNROLL
      for (int channel = 0; channel < kChannels; ++channel) sums[channel].settle(count, inverse);
    }
    if (!item.whole<T>()) {
      FUSEDBN_UNROLL
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        if (!item.covers(lane)) x[lane] = sums[lane % kChannels].neutral(lanes[lane % kChannels].center);
      }
    }
    FUSEDBN_UNROLL
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      sums[lane % kChannels].add(x[lane], lanes[lane % kChannels].center);
    }
    seen += Walker::kPlanar ? item.end - item.first : 1;
    if (!Walker::kPlanar) last_end = item.end;
  }

  FUSEDBN_INLINE Sums<Wide<T>> total(const Lanes& lanes, int channel) const {
    return sums[channel].total(lanes[channel].center, channel < last_end ? seen : seen - 1);
  }

  FUSEDBN_INLINE void apply(const Lanes& lanes, Slot slot, SideSlot side, const Item& item, bool) const {
    Values<T> z = input(lanes, slot);
    FUSEDBN_UNROLL
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      const auto& c = lanes[lane % kChannels];
      z[lane] = fma(c.scale, z[lane] - c.center, c.shift);
    }
    if (f.residual) {
      Values<T> residual(*static_cast<const Chunk*>(side.residual));
      if (f.residual_stats) {
        FUSEDBN_UNROLL
        for (int lane = 0; lane < kLanes<T>; ++lane) {
          const auto& c = lanes[lane % kChannels];
          residual[lane] = c.residual_scale * (residual[lane] - c.residual_center);
        }
      }
      uint32_t open = 0;
      FUSEDBN_UNROLL
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        z[lane] += residual[lane];
        if (Kind == kRelu && is_open<T>(z[lane])) open |= 1u << lane;
      }
      if (Kind == kRelu && f.mask) f.mask[item.mask_index] = uint8_t(open);
    }
    if (!activates_first()) {
      each_lane<T, Kind>(f.activation, [&](auto kind, int lane) {
        z[lane] = activate<T, kind.value>(z[lane], f.activation);
      });
    }
    store<T>(f.y, item, z.rounded());
  }
};

// With a residual or a second dy, reducing writes the whole filtered gradient, which is the residual's, and
// applying reads that.
template <class T, class Walker, int Kind>
struct Pass<T, Walker, Kind, Backward> {
  static constexpr int kTensors = 2, kChannels = Walker::kChannels;
  static constexpr Phases kSidePhase = kReduce;
  static constexpr int kResidualBytes = derivative_bytes(Kind);
  using Lanes = Coefficients<Real<T>>[kChannels];

  const Backward& b;
  GradientSums<T> sums[kChannels];

  FUSEDBN_INLINE explicit Pass(const Backward& arguments) : b(arguments) {}

  FUSEDBN_INLINE bool has_side() const { return b.dresidual; }
  FUSEDBN_INLINE void load_side(const Plan& plan, SideSlot side, const Item& item, uint64_t policy) const {
    if (b.second_dy) start_load<T>(side.second_dy, b.second_dy, item, policy);
    if (Kind == kRelu && b.mask) {
      // Four bytes are the smallest asynchronous copy, and the mask may end before four do.
      if (item.mask_index < plan.whole_mask_bytes)
        return start_copy<4>(side.residual, b.mask + (item.mask_index & ~3u), policy);
      static_cast<uint8_t*>(side.residual)[item.mask_index & 3] = b.mask[item.mask_index];
    } else if (kResidualBytes == kChunkBytes && b.residual) {
      start_load<T>(static_cast<Chunk*>(side.residual), b.residual, item, policy);
    }
  }
  FUSEDBN_INLINE void load(Slot slot, const Item& item, Phases phase, uint64_t policy) const {
    start_load<T>(slot.x, b.x, item, policy);
    const bool filtered = phase == kApply && has_side();
    if (Walker::kPlanar && filtered && !item.whole<T>()) {
      // The other lanes are another block's, and may not be written yet.
      load_lanes<T>(slot.dy, b.dresidual, item);
    } else {
      start_load<T>(slot.dy, filtered ? b.dresidual : b.dy, item, policy);
    }
  }

  FUSEDBN_INLINE bool activates_first() const { return Kind == kAnyActivation && b.activation.comes_first(); }
  FUSEDBN_INLINE void complete(Coefficients<Real<T>>&, int) const {}

  FUSEDBN_INLINE void filter_by_input(const Lanes& lanes, Values<T>& g, Values<T>& x,
                                      const void* residual) const {
    Values<T> z;
    FUSEDBN_UNROLL
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      const auto& c = lanes[lane % kChannels];
      z[lane] = fma(c.scale, x[lane] - c.center, c.shift);
    }
    if (Kind != kRelu && residual) {
      Values<T> added(*static_cast<const Chunk*>(residual));
      FUSEDBN_UNROLL
      for (int lane = 0; lane < kLanes<T>; ++lane) z[lane] += added[lane];
    }
    each_lane<T, Kind>(b.activation, [&](auto kind, int lane) {
      g[lane] = through_activation<T, kind.value>(g[lane], z[lane], b.activation);
    });
  }

  FUSEDBN_INLINE void reduce(const Lanes& lanes, Slot slot, SideSlot side, const Item& item, int step,
                             bool stays) {
    Values<T> x(*slot.x), g(*slot.dy);
    if (b.second_dy) {
      Values<T> second(*side.second_dy);
      FUSEDBN_UNROLL
      for (int lane = 0; lane < kLanes<T>; ++lane) g[lane] += second[lane];
    }
    if (Kind == kRelu && b.mask) {
      const uint32_t open = static_cast<const uint8_t*>(side.residual)[int(item.mask_index) & 3];
      FUSEDBN_UNROLL
      for (int lane = 0; lane < kLanes<T>; ++lane) g[lane] = open & (1u << lane) ? g[lane] : 0;
    } else if (activates_first()) {
      if constexpr (Kind == kAnyActivation) {
        each_lane_first<T>(b.activation, [&](auto kind, int lane) {
          x[lane] = activate<T, kind.value>(x[lane] + lanes[lane % kChannels].shift, b.activation);
        });
      }
    } else if (Kind != kIdentity) {
      filter_by_input(lanes, g, x, b.residual ? side.residual : nullptr);
    }
    if ((Kind != kIdentity && stays) || has_side()) {
      const Chunk filtered = g.rounded();
      if (stays) *slot.dy = filtered;
      if (has_side()) store<T>(b.dresidual, item, filtered);
    }
    if (!item.whole<T>()) {
      FUSEDBN_UNROLL
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        if (!item.covers(lane)) g[lane] = 0, x[lane] = lanes[lane % kChannels].center;
      }
    }
    FUSEDBN_UNROLL
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      sums[lane % kChannels].add(g[lane], x[lane], lanes[lane % kChannels].center);
    }
    if (GradientSums<T>::settles_at(step)) {
      FUSEDBN_UNROLL
      for (int channel = 0; channel < kChannels; ++channel) sums[channel].settle(0, 0);
    }
  }

  FUSEDBN_INLINE Sums<Wide<T>> total(const Lanes&, int channel) const { return sums[channel].total(0, 0); }

  FUSEDBN_INLINE void apply(const Lanes& lanes, Slot slot, SideSlot, const Item& item, bool stayed) const {
    Values<T> x(*slot.x), g(*slot.dy);
    if constexpr (Kind == kAnyActivation) {
      if (activates_first()) {
        // The activation and its derivative share terms, which float64 has no registers to keep.
        constexpr bool kTogether = sizeof(T) < 8;
        each_lane_first<T>(b.activation, [&](auto kind, int lane) {
          const auto& c = lanes[lane % kChannels];
          const Real<T> z = x[lane] + c.shift, input = activate<T, kind.value>(z, b.activation);
          if (b.training) g[lane] = fma(c.along_x, c.center - input, g[lane] - c.grad_mean);
          g[lane] *= c.scale, x[lane] = z;
          if (kTogether) g[lane] = through_activation<T, kind.value>(g[lane], z, b.activation);
        });
        if constexpr (!kTogether) {
          each_lane_first<T>(b.activation, [&](auto kind, int lane) {
            g[lane] = through_activation<T, kind.value>(g[lane], x[lane], b.activation);
          });
        }
        return store<T>(b.dx, item, g.rounded());
      }
    }
    if (Kind != kIdentity && !stayed && !has_side()) filter_by_input(lanes, g, x, nullptr);
    if (b.training) {
      FUSEDBN_UNROLL
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        const auto& c = lanes[lane % kChannels];
        g[lane] = fma(c.along_x, c.center - x[lane], g[lane] - c.grad_mean);
      }
    }
    FUSEDBN_UNROLL
    for (int lane = 0; lane < kLanes<T>; ++lane) g[lane] *= lanes[lane % kChannels].scale;
    store<T>(b.dx, item, g.rounded());
  }
};

}  // namespace fusedbn
