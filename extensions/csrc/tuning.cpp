#include "tuning.h"

#include <algorithm>
#include <bit>

namespace fusedbn {
namespace {

int power_of_two(int64_t at_most, int low, int high) {
  return int(std::bit_floor(uint64_t(std::clamp<int64_t>(at_most, low, high))));
}

}  // namespace

Choice choose(const Problem& problem, const DeviceLimits& limits) {
  const Matrix matrix = matrix_of(problem);
  Choice choice = {int(Schedule::kGrid),
                   512,
                   1,
                   1,
                   INT32_MAX,
                   INT32_MAX,
                   problem.tensors == 1 && problem.side_bytes == 0 ? 8 : 4,
                   0,
                   2};
  int64_t stripes = matrix.columns;
  if (!problem.planar) {
    const int64_t across = matrix.columns / lanes_of(problem);
    choice.width = across % 8 == 0 ? 8 : int(ceil_div(across, ceil_div(across, 24)));
    if (matrix.items <= 2048) choice.width = power_of_two(across / 100, 2, 8);
    stripes = ceil_div(across, choice.width);
  }
  const int64_t chunks = matrix.items * choice.width, bytes = chunks * kChunkBytes * problem.tensors;
  if (!problem.reduces || matrix.columns > problem.channels) {
    choice.threads = 256;
    choice.team = int(std::clamp<int64_t>(limits.sms * 4 / stripes, 1, ceil_div(chunks, 1024)));
  } else if (bytes <= 32 * 1024 || (stripes >= limits.sms / 2 && bytes <= 110 * 1024) ||
             (!problem.planar && matrix.items <= 2048)) {
    choice.schedule = int(Schedule::kBlock);
    choice.threads = power_of_two(chunks / 4, 64, problem.planar ? 256 : 512);
  } else if (problem.planar && stripes * 8 >= limits.sms) {
    choice.schedule = int(Schedule::kCluster);
    choice.threads = 384;
    choice.team =
        power_of_two(2 * std::max(ceil_div(bytes, 102 * 1024), ceil_div(limits.sms, stripes)) - 1, 1, 8);
  } else {
    choice.team = int(std::clamp<int64_t>(limits.sms / stripes, 1, ceil_div(chunks, 1024)));
  }
  return choice;
}

}  // namespace fusedbn
