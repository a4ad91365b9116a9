// The per-channel step between reducing and applying: from two sums to the coefficients of
//
//   y  = scale * (x - center) + shift
//   dx = scale * (g - grad_mean - along_x * (x - center))
//
// It runs in float64. Of the threads that compute a channel's coefficients, only its owner writes results.
#pragma once

#include "kernels/chunk.cuh"

namespace fusedbn {

template <class R>
struct Coefficients {
  R center, scale, shift;
  // Forward has the room for a residual's own normalisation. Its shift is part of the one above.
  union {
    R grad_mean, residual_center, first_bias;
  };
  union {
    R along_x, residual_scale;
  };
};

FUSEDBN_INLINE double to_invstd(double value, Spread spread, double eps) {
  return spread == Spread::kInvstd ? value : spread == Spread::kStd ? 1 / value : inverse_sqrt(value + eps);
}

template <class R>
FUSEDBN_INLINE Coefficients<R> with_residual(Coefficients<R> own, const Forward& f, int64_t channels,
                                             int channel) {
  if (!f.residual_stats) return own;
  const R* const stats = static_cast<const R*>(f.residual_stats) + channel;
  return {own.center, own.scale, own.shift + stats[kShift * channels], stats[kMean * channels],
          stats[kScale * channels]};
}

FUSEDBN_INLINE double batches_seen(const Forward& f, int channel) {
  const int64_t bits =
      static_cast<const int64_t*>(f.advanced_counter)[divide(channel, f.channels_per_counter)];
  return f.counter_is_double ? same_bits<double>(bits) : double(bits);
}

template <class T, class Direction>
struct Channel;

template <class T>
struct Channel<T, Forward> {
  using R = Real<T>;
  R pivot, weight, bias, pre_scale, pre_bias, running_mean, running_spread;

  // Before the team's barrier: Renorm reads the running statistics that the owner writes after it.
  struct Loading {
    ChannelValue<T> pivot, weight, bias, pre_scale, pre_bias, mean, spread;

    static FUSEDBN_INLINE ChannelVector first_value(const Forward& f, const Plan& plan, int c) {
      return {static_cast<char*>(const_cast<void*>(f.x)) + c * plan.plane * sizeof(T), 0, sizeof(T)};
    }
    static FUSEDBN_INLINE Loading start(const Forward& f, const Plan& plan, int c) {
      return {{first_value(f, plan, c), 0, 0},
              {f.weight, c, 1},
              {f.bias, c, 0},
              {f.pre_scale, c, 1},
              {f.pre_bias, c, 0},
              {f.running_mean, c, 0},
              {f.running_spread, c, 1}};
    }
    FUSEDBN_INLINE Channel get(const Forward& f, const Plan& plan) const {
      // An activation's results need not lie near its argument, but are never too far from zero for the sums.
      const R start = f.activation.comes_first() ? 0 : pivot.get(first_value(f, plan, 0));
      return {start,
              weight.get(f.weight),
              bias.get(f.bias),
              pre_scale.get(f.pre_scale),
              pre_bias.get(f.pre_bias),
              mean.get(f.running_mean),
              spread.get(f.running_spread)};
    }
  };

  FUSEDBN_INLINE Coefficients<R> for_reducing() const { return {pivot}; }

  FUSEDBN_INLINE Coefficients<R> finish(const Forward& f, const Plan& plan, int channel, bool owner,
                                        Sums<Wide<T>> sums) const {
    const Moments moments = moments_about(pivot, sums, plan.count);
    if (!f.own_moments)
      return with_residual(from_batch(f, plan, channel, owner, moments, plan.count), f, plan.channels,
                           channel);
    if (owner) store_as_row(moments, f.own_moments, plan.channels, channel);
    return {};
  }

  // For a launch that only applies.
  FUSEDBN_INLINE Coefficients<R> given(const Forward& f, const Plan& plan, int channel, bool owner) const {
    return with_residual(from_given(f, plan, channel, owner), f, plan.channels, channel);
  }

  FUSEDBN_INLINE Coefficients<R> from_given(const Forward& f, const Plan& plan, int channel,
                                            bool owner) const {
    const int64_t row = plan.channels;
    if (!f.training) return from_running(f, plan, channel, owner);
    if (!f.ranks_moments) {
      const R* stats = static_cast<const R*>(f.stats) + channel;
      return {stats[kMean * row], stats[kScale * row], stats[kShift * row]};
    }
    Moments pooled = {};
    for (int rank = 0; rank < f.ranks; ++rank) {
      const double* of = f.ranks_moments + rank * (3 * row + 1);
      pooled = pool(pooled, {of[3 * row], of[channel], of[row + channel], of[2 * row + channel]});
    }
    return from_batch(f, plan, channel, owner, pooled, count_of(pooled.count));
  }

  FUSEDBN_INLINE Coefficients<R> from_batch(const Forward& f, const Plan& plan, int channel, bool owner,
                                            const Moments& moments, const Count& count) const {
    // A bias before the normalisation cancels, unless it is NaN or infinite: then the variance is NaN.
    const double s = pre_scale, squares = s * s * moments.squares + 0 * pre_bias;
    const double mean = s * (moments.mean + pre_bias), padded_variance = squares * count.inverse + f.eps;
    const double invstd = inverse_sqrt(padded_variance), std = padded_variance * invstd;
    const double batches = f.advanced_counter ? batches_seen(f, channel) : 0;
    const bool renorm = f.spread == Spread::kStd;
    Corrections by;
    if (renorm) by = renorm_corrections(f.limits, batches - 1, mean, std, running_mean, running_spread);
    const R center = R(moments.mean);
    const double center_low = (moments.mean - center) + moments.mean_low;
    const double scale = weight * by.r * s * invstd;
    const Coefficients<R> result = {center, R(scale), R(bias + weight * by.d - scale * center_low)};
    if (owner) {
      save(f, plan, channel, result, center_low, invstd, by);
      double factor = f.momentum;
      if (f.cumulative) factor = 1 / batches;
      const double spread = renorm ? std : squares * count.inverse_less_one;
      if (moments.count > 1) {  // ranks may pool a single value, and no host is there to refuse it
        store_channel<T>(f.moved_mean, channel, (1 - factor) * running_mean + factor * mean);
        store_channel<T>(f.moved_spread, channel, (1 - factor) * running_spread + factor * spread);
      }
      if (channel == 0 && f.counter_to_advance) increment(f.counter_to_advance);
    }
    return result;
  }

  FUSEDBN_INLINE Coefficients<R> from_running(const Forward& f, const Plan& plan, int channel,
                                              bool owner) const {
    const double invstd = to_invstd(running_spread, f.spread, f.eps);
    // The running mean is not in the units of a pre-scaled input. There, d holds the whole offset.
    const bool rescaled = f.pre_scale.data || f.pre_bias.data;
    const Corrections by = {1, rescaled ? (double(pre_scale) * pre_bias - running_mean) * invstd : 0};
    const Coefficients<R> result = {rescaled ? 0 : running_mean, R(weight * invstd * pre_scale),
                                    R(bias + weight * by.d)};
    if (owner) save(f, plan, channel, result, 0, invstd, by);
    return result;
  }

  static FUSEDBN_INLINE void save(const Forward& f, const Plan& plan, int channel, const Coefficients<R>& of,
                                  double center_low, double invstd, Corrections by) {
    if (!f.stats) return;
    const R rows[kStatsRows] = {of.center, R(center_low), R(invstd), R(by.r), R(by.d), of.scale, of.shift};
    FUSEDBN_UNROLL
    for (int row = 0; row < kStatsRows; ++row) {
      static_cast<R*>(f.stats)[row * int64_t(plan.channels) + channel] = rows[row];
    }
  }
};

template <class T>
struct Channel<T, Backward> {
  using R = Real<T>;
  R stats[kStatsRows], weight, pre_scale;

  struct Loading {
    ChannelValue<T> stats[kStatsRows], weight, pre_scale;

    static FUSEDBN_INLINE Loading start(const Backward& b, const Plan&, int c) {
      Loading loading = {{}, {b.weight, c, 1}, {b.pre_scale, c, 1}};
      FUSEDBN_UNROLL
      for (int row = 0; row < kStatsRows; ++row)
        loading.stats[row] = {b.stats[row], c, R(row == kInvstd || row == kR)};
      return loading;
    }
    FUSEDBN_INLINE Channel get(const Backward& b, const Plan&) const {
      Channel channel = {{}, weight.get(b.weight), pre_scale.get(b.pre_scale)};
      FUSEDBN_UNROLL
      for (int row = 0; row < kStatsRows; ++row) channel.stats[row] = stats[row].get(b.stats[row]);
      return channel;
    }
  };

  // Forward's own coefficients, so that the activation sees exactly the argument that it saw there.
  FUSEDBN_INLINE Coefficients<R> for_reducing() const { return {stats[kMean], stats[kScale], stats[kShift]}; }

  FUSEDBN_INLINE Coefficients<R> finish(const Backward& b, const Plan& plan, int channel, bool owner,
                                        Sums<Wide<T>> sums) const {
    const double sum = double(sums.first);
    const bool has_low = stats[kMeanLow] != 0;  // without one, an infinite sum must not turn the dot into NaN
    const double dot = double(has_low ? sums.second - sums.first * Wide<T>(stats[kMeanLow]) : sums.second);
    if (owner) {
      const double invstd = to_invstd(stats[kInvstd], b.spread, b.eps), r = stats[kR];
      const double through_d = stats[kD] != 0 ? stats[kD] * sum : 0;
      store_channel<T>(b.dweight, channel, r * pre_scale * invstd * dot + through_d);
      store_channel<T>(b.dbias, channel, sum);
      if (b.dpre_scale.data || b.dpre_bias.data) {
        const double pre_bias = ChannelValue<T>(b.pre_bias, channel, 0).get(b.pre_bias);
        const double effect = b.training ? r * dot * b.eps * invstd * invstd : dot + pre_bias * sum;
        store_channel<T>(b.dpre_scale, channel, weight * invstd * effect);
        // In training it cancels, but a NaN must show.
        store_channel<T>(b.dpre_bias, channel, (b.training ? 0 : 1) * weight * invstd * pre_scale * sum);
      }
      if (b.totals) {
        b.totals[channel] = sum;
        b.totals[int64_t(plan.channels) + channel] = dot;
        if (channel == 0) b.totals[2 * int64_t(plan.channels)] = plan.count.value;
      }
    }
    return from_totals(b, sum, dot, plan.count.inverse);
  }

  FUSEDBN_INLINE Coefficients<R> given(const Backward& b, const Plan& plan, int channel, bool) const {
    if (!b.training) return from_totals(b, 0, 0, 1);
    const int64_t row = plan.channels;
    return from_totals(b, b.totals[channel], b.totals[row + channel], 1 / b.totals[2 * row]);
  }

  FUSEDBN_INLINE Coefficients<R> from_totals(const Backward& b, double sum, double dot, double share) const {
    const double k = pre_scale * to_invstd(stats[kInvstd], b.spread, b.eps);
    const double along_x = k * k * dot * share;
    const R scale = b.stats[kScale].data ? stats[kScale] : R(weight * k);
    return {stats[kMean], scale, stats[kShift], R(sum * share - along_x * stats[kMeanLow]), R(along_x)};
  }
};

}  // namespace fusedbn
