// The halves of a norm that a kernel takes on a strip, as it loads it or stores it.
#pragma once

#include "fusions/conv1d/strips.cuh"
#include "fusions/depthwise/merge.cuh"

namespace fusedbn::conv1d {

using Norm = Coefficients<float>;

FUSEDBN_INLINE Norm applying(const void* stats, int64_t channels, int channel) {
  const float* const rows = static_cast<const float*>(stats) + channel;
  return {rows[kMean * channels], rows[kScale * channels], rows[kShift * channels]};
}

template <class T>
FUSEDBN_INLINE Norm for_second_step(const Backward& layer, int count, int channel) {
  const Plan channels = {.channels = count};
  const auto loading = Channel<T, Backward>::Loading::start(layer, channels, channel);
  return loading.get(layer, channels).given(layer, channels, channel, false);
}

FUSEDBN_INLINE Strip centered(Strip x, const Norm& norm) {
  each_place([&](int place) { x[place] -= norm.center; });
  return x;
}

template <class T>
FUSEDBN_INLINE Strip activated(Strip centered, const Norm& norm, const Activation& activation) {
  each_place([&](int place) { centered[place] = fma(norm.scale, centered[place], norm.shift); });
  with_kind<kIdentity>(activation.kind, [&](auto kind) {
    each_place([&](int place) { centered[place] = activate<T, kind.value>(centered[place], activation); });
  });
  return centered;
}

// The gradient before the activation.
template <class T>
FUSEDBN_INLINE Strip filtered(Strip g, Strip centered, const Norm& norm, const Activation& activation) {
  each_place([&](int place) { centered[place] = fma(norm.scale, centered[place], norm.shift); });
  with_kind<kIdentity>(activation.kind, [&](auto kind) {
    each_place([&](int place) {
      g[place] = through_activation<T, kind.value>(g[place], centered[place], activation);
    });
  });
  return g;
}

// The gradient of the norm's input x, from that of its result.
template <class T>
FUSEDBN_INLINE Strip second_step(Strip g, Strip x, const Norm& norm, const Activation& activation) {
  x = centered(x, norm);
  g = filtered<T>(g, x, norm, activation);
  each_place([&](int place) {
    // Taken straight from g, a small constant would round the same way for most values, and that adds up in
    // float32. The exact product has more digits. The second term makes a constant gradient cancel.
    const float part = fma(norm.along_x, x[place], norm.grad_mean), scaled = norm.scale * part;
    g[place] = sizeof(T) == 2 ? norm.scale * (g[place] - part)
                              : fma(norm.scale, g[place], -scaled) - fma(norm.scale, part, -scaled);
  });
  return g;
}

// Adds the sum of a, and that of a * b. A short sum, added to the long one, rounds less.
FUSEDBN_INLINE void add_sums(float& sum, float& dot, const Strip& a, const Strip& b) {
  float own_sum = a[0], own_dot = a[0] * b[0];
  FUSEDBN_UNROLL
  for (int place = 1; place < kStrip; ++place)
    own_sum += a[place], own_dot = fma(a[place], b[place], own_dot);
  sum += own_sum, dot += own_dot;
}

// Stores the gradient of a norm's result as that before its activation, and adds it to the norm's two sums.
template <class T>
FUSEDBN_INLINE void take_first_step(const Backward& layer, const Norm& norm, const Span& span, Strip dy,
                                    Strip x, float& sum, float& dot) {
  const bool normalizes = layer.stats[0].data;
  if (normalizes) dy = filtered<T>(dy, x = centered(x, norm), norm, layer.activation);
  dy = store<T>(layer.dx, span, dy);
  if (!normalizes) return;
  // The sums are of the gradient as it is stored, or a constant one would not cancel in the second step.
  span.fill_outside(dy, 0), span.fill_outside(x, 0);
  add_sums(sum, dot, dy, x);
}

// Each thread sums about one of the first values that it sees, so that little cancels in float32.
struct ThreadMoments {
  int count = 0;
  float pivot = 0, first = 0, second = 0;

  FUSEDBN_INLINE void add(Strip strip, const Span& span) {
    if (count == 0) each_place([&](int place) { pivot = span.has(place) ? strip[place] : pivot; });
    const uint32_t lowest = span.inside & -span.inside;
    count += log2_of(span.inside + lowest) - log2_of(lowest);
    each_place([&](int place) { strip[place] -= pivot; });
    span.fill_outside(strip, 0);
    add_sums(first, second, strip, strip);
  }

  // Joins the warp's threads in float64, about their mean. The whole warp must call it.
  FUSEDBN_INLINE void store(depthwise::PivotedSums* of_warp) const {
    const Sums<double> total = sum_over_group(Sums<double>{double(count), double(count) * pivot + first}, 32);
    const double mean = total.first == 0 ? 0 : float(total.second / total.first);
    const Sums<double> sums =
        sum_over_group(depthwise::about(mean, {double(count), pivot, first, second}), 32);
    if (thread_index() % 32 == 0) *of_warp = {total.first, mean, sums.first, sums.second};
  }
};

}  // namespace fusedbn::conv1d
