// What the operators hand to the kernels. Plain C++.
#pragma once

#include "math/activations.h"
#include "math/moments.h"
#include "plan.h"

namespace fusedbn {

// One value per channel, of the computing type or of the input's 16-bit type.
struct ChannelVector {
  char* data = nullptr;
  uint32_t stride = 0;  // in bytes
  int bytes = 0;        // of one value; 0 if the vector is absent
};

// The coefficients, which finishing gives and backward needs, with y = scale * (x - mean) + shift.
enum StatsRow { kMean, kMeanLow, kInvstd, kR, kD, kScale, kShift, kStatsRows };

// A running spread is a variance or a deviation. Backward has the inverse deviation.
enum class Spread { kVariance, kStd, kInvstd };

// What one launch does with each stripe, in this order.
enum Phases { kReduce = 1, kFinish = 2, kApply = 4 };

struct Forward {
  const void *x, *residual;
  const void* residual_stats;  // with which the residual is yet to be normalised, or null
  void* y;
  uint8_t* mask;  // a byte per chunk: which lanes a ReLU after a residual let through
  ChannelVector weight, bias, pre_scale, pre_bias, running_mean, running_spread;
  ChannelVector first_bias;  // added before an activation that comes first; backward has it as the shift
  ChannelVector moved_mean, moved_spread;  // where training writes the running statistics
  Spread spread;
  bool training;
  double eps, momentum;
  RenormLimits limits;  // they apply if the spread is a standard deviation
  Activation activation;
  int64_t* counter_to_advance;
  const void* advanced_counter;  // int64 or float64: for a schedule or a cumulative average
  bool counter_is_double, cumulative;
  Divider channels_per_counter;  // under vmap, each member of the ensemble has a counter of its own
  void* stats;
  // A rank's moments are a row of means, low parts and squares, then the count.
  double* own_moments;          // finishing writes these and nothing else
  const double* ranks_moments;  // finishing pools these, a row for each rank
  int ranks;
};

struct Backward {
  const void* dy;
  const void* second_dy;  // of an output that was used twice, or null
  const void *x, *residual;
  const uint8_t* mask;
  void* dx;
  void* dresidual;  // the whole gradient before the activation; needed with a mask, a residual or a second dy
  ChannelVector stats[kStatsRows], weight, pre_scale, pre_bias;
  Spread spread;  // of stats[kInvstd]
  bool training;
  double eps;
  Activation activation;
  ChannelVector dweight, dbias, dpre_scale, dpre_bias;
  double* totals;  // the rows of both sums, then the count: from finishing, for a later launch that applies
};

// What backward loads for each chunk to filter a residual layer's gradient: the mask's word, or the residual.
constexpr int derivative_bytes(int kind) { return kind == kIdentity ? 0 : kind == kRelu ? 4 : kChunkBytes; }

// False if the device refused a cluster or cooperative launch, as it may when it is shared.
template <class T, class Direction>
bool launch_kernels(const Direction& arguments, const Plan& plan, int phases, void* partials, void* stream);

template <class T>
void launch_finish(const Forward& arguments, int channels, void* stream);

DeviceLimits query_limits(int device);

}  // namespace fusedbn
