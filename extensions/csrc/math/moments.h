// A channel's mean and spread, and Batch Renormalization's corrections from them.
#pragma once

#include "math/sums.h"

namespace fusedbn {

// A float64 division is slow enough to show in a small layer's time, so the host takes these.
struct Count {
  double value, inverse, inverse_less_one;
};

FUSEDBN_EVERYWHERE Count count_of(double value) { return {value, 1 / value, 1 / (value - 1)}; }

FUSEDBN_INLINE double average(double sum, const Count& count) { return sum * count.inverse; }
FUSEDBN_INLINE TwoFloat<double> average(TwoFloat<double> sum, const Count& count) {
  return sum / count.value;
}

struct Moments {
  double count;
  double mean, mean_low;  // the mean is their sum
  double squares;         // of the deviations from the mean
};

// From the sums of (x - center) and of its square. The centre is one of the values, so at most a factor of
// `count` cancels, out of twice the digits that the result needs.
template <class W>
FUSEDBN_INLINE Moments moments_about(double center, Sums<W> sums, const Count& count) {
  const W offset = average(sums.first, count);
  const TwoFloat<double> mean = TwoFloat<double>(center) + TwoFloat<double>(offset);
  const double squares = double(sums.second - sums.first * offset);
  // An overflow must show as NaN, and not as a plausible output of zeros.
  return {count.value, mean.high, mean.low, squares < 0 ? 0 : isfinite(squares) ? squares : double(NAN)};
}

// Into a row of moments: all channels' means, their low parts, their squares, and then the count.
FUSEDBN_INLINE void store_as_row(const Moments& moments, double* row, int64_t channels, int channel) {
  row[channel] = moments.mean;
  row[channels + channel] = moments.mean_low;
  row[2 * channels + channel] = moments.squares;
  if (channel == 0) row[3 * channels] = moments.count;
}

// Chan's merge: by the difference of the means.
FUSEDBN_INLINE Moments pool(const Moments& a, const Moments& b) {
  if (b.count == 0) return a;
  if (a.count == 0) return b;
  const double count = a.count + b.count, share = b.count / count;
  const double gap = (b.mean - a.mean) + (b.mean_low - a.mean_low);
  const auto mean = TwoFloat<double>(a.mean, a.mean_low) + TwoFloat<double>(gap * share);
  return {count, mean.high, mean.low, a.squares + b.squares + gap * gap * a.count * share};
}

struct RenormLimits {
  double rmin = 1, rmax = 1, dmax = 0;
  bool scheduled = false;
  double warmup = 0, rmax_step = 0, dmax_step = 0;
};

struct Corrections {
  double r = 1, d = 0;
};

// From 0 at `start` to 1 at `end`, which may be the same step.
FUSEDBN_INLINE double progress(double step, double start, double end) {
  return step >= end ? 1 : step <= start ? 0 : (step - start) / (end - start);
}

FUSEDBN_INLINE Corrections renorm_corrections(const RenormLimits& limits, double step, double mean,
                                              double std, double running_mean, double running_std) {
  double rmax = limits.rmax, rmin = limits.rmin, dmax = limits.dmax;
  if (limits.scheduled) {
    rmax = 1 + (rmax - 1) * progress(step, limits.warmup, limits.rmax_step);
    rmin = 1 / rmax;
    dmax *= progress(step, limits.warmup, limits.dmax_step);
  }
  const double inverse = 1 / running_std;
  return {clamp(std * inverse, rmin, rmax), clamp((mean - running_mean) * inverse, -dmax, dmax)};
}

}  // namespace fusedbn
