#include "fusions/conv1d/tiling.h"

#include <algorithm>

namespace fusedbn::conv1d {
namespace {

constexpr int kMostSteps = 128;  // whose sums a thread adds up in float32
constexpr int kMostWaves = 4;
constexpr double kStepsToStart = 1.5;  // what a block's first loads and its last sums cost

// Short blocks fill the last wave best, but each must start and end.
int best_steps(int all_steps, int channels, int sms, int resident) {
  int best = 1;
  double least = INFINITY;
  for (int waves = 1; waves <= kMostWaves; ++waves) {
    const int parts = std::max(waves * sms * resident / channels, 1);
    const int steps = std::min<int>(ceil_div(all_steps, parts), kMostSteps);
    const int64_t on_one_sm = ceil_div(channels * ceil_div(all_steps, steps), sms);
    const double cost = std::max<int64_t>(on_one_sm, resident) * (steps + kStepsToStart);
    if (cost < least) least = cost, best = steps;
  }
  return best;
}

}  // namespace

Tiling make_tiling(const Shape& shape, bool backward, int resident, const DeviceLimits& limits,
                   const Choice& forced) {
  const int columns = backward ? shape.input : shape.output, source = backward ? shape.output : shape.input;
  const int width = backward ? kStrip : kStrip / shape.stride, halo = ceil_div(shape.window - 1, kStrip);
  const int latest_start = width - std::gcd(columns, width);  // of a plane within its first slot
  const int slots_in_row = ceil_div(latest_start + columns, width) + halo;
  const int slots = shape.samples * slots_in_row - halo, advance = kThreads - halo;
  const int steps = forced.slots > 0
                        ? std::min(forced.slots, kMostSteps)
                        : best_steps(ceil_div(slots, advance), shape.channels, limits.sms, resident);
  const int64_t planes = int64_t(shape.samples) * shape.channels;
  return {.channels = shape.channels,
          .rows = shape.samples,
          .columns = columns,
          .source_columns = source,
          .window = shape.window,
          .stride = shape.stride,
          .lead = backward ? shape.window - 1 - shape.padding : shape.padding,
          .width = width,
          .advance = advance,
          .slots = slots,
          .slots_in_part = steps * advance,
          .parts = int(ceil_div(slots, steps * advance)),
          .elements = planes * columns,
          .source_elements = planes * source,
          .by_slots_in_row = make_divider(slots_in_row),
          .by_channels = make_divider(shape.channels)};
}

}  // namespace fusedbn::conv1d
