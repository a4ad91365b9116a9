// The constants come from sweeps over plans on Hopper GPUs.
#include "tuning.h"

#include <algorithm>
#include <bit>

namespace fusedbn {
namespace {

// Three planar blocks of 256 threads share an SM, so that one streams while another reduces. Each holds two
// thirds of this in its ring; L2 serves the rest.
constexpr int64_t kPlanarBlockBytes = 104 * 1024;
// In bytes per nanosecond: an SM's share of memory, the most that one SM can move, and its rate of reading
// the team's sums.
constexpr double kSharedRate = 22, kSoloRate = 50, kGatherRate = 60;
constexpr double kGridBarrierNanoseconds = 3500;  // with the cooperative launch and the exchange

int power_of_two(int64_t at_most, int low, int high) {
  return int(std::bit_floor(uint64_t(std::clamp<int64_t>(at_most, low, high))));
}

int64_t tensor_bytes(const Problem& problem) {
  return problem.batch * problem.channels * problem.plane * problem.element_bytes;
}

// For launches in which no block waits for another: eval, and the split schedule.
void choose_streaming(Choice& choice, const Problem& problem, const Matrix& matrix,
                      const DeviceLimits& limits) {
  const int64_t across = problem.planar ? matrix.columns : matrix.columns / lanes_of(problem);
  choice.schedule = int(Schedule::kSplit);
  if (!problem.planar) choice.width = across % 16 == 0 ? 16 : int(ceil_div(across, ceil_div(across, 32)));
  const int64_t stripes = ceil_div(across, choice.width), chunks = matrix.items * choice.width;
  choice.threads = problem.planar ? power_of_two(chunks / 8, 64, 256) : 256;
  // Sums are merged from few blocks. Without them, short blocks balance the SMs best.
  const int64_t filling = std::min(2 * limits.sms / stripes, chunks / (2 * choice.threads));
  const int64_t short_blocks = problem.reduces ? 1 : ceil_div(chunks, 16 * choice.threads);
  choice.team = int(std::max<int64_t>({filling, short_blocks, 1}));
}

void choose_planar(Choice& choice, const Problem& problem, const Matrix& matrix, const DeviceLimits& limits) {
  const int64_t stripes = matrix.columns, bytes = matrix.items * kChunkBytes * problem.tensors;
  const int64_t to_hold = ceil_div(bytes, kPlanarBlockBytes);
  const int64_t to_fill =
      bytes <= 32 * 1024 ? 1 : std::min(ceil_div(limits.sms, stripes), bytes / (16 * 1024));
  const int64_t team = std::bit_ceil(uint64_t(std::max(to_hold, to_fill)));
  const int portable_cluster = std::min(limits.max_cluster, 8);  // larger ones leave SMs idle
  const bool fits_cluster =
      team <= portable_cluster || (to_hold <= portable_cluster && stripes * bytes < (2 << 20));
  if (fits_cluster) {
    choice.schedule = int(Schedule::kCluster);
    choice.team = int(std::min<int64_t>(team, portable_cluster));
    const bool crowded = stripes * choice.team > 3 * limits.sms;
    choice.threads = power_of_two(matrix.items / choice.team / (crowded ? 10 : 2), 64, 256);
    choice.sharing = resident_threads(true, problem.element_bytes) / choice.threads;
    if (problem.tensors == 2) choice.hints &= ~kEvictLoads;  // here it cost backward up to a tenth
    return;
  }
  // As many channels at a time as shared memory and L2 hold between them.
  const int64_t on_chip = int64_t(limits.sms) * limits.shared_per_sm + limits.l2_bytes / 3;
  const int blocks = 2 * limits.sms;
  choice.threads = resident_threads(true, problem.element_bytes) / 2;
  choice.teams =
      int(ceil_div(stripes, std::max(ceil_div(stripes * bytes, on_chip), ceil_div(stripes, blocks / 2))));
  choice.team = int(std::clamp<int64_t>(matrix.items / (2 * choice.threads), 1, blocks / choice.teams));
}

// Of the speed of whole cache lines, with stripes of this many chunks.
double stripe_efficiency(int width) {
  return width % 8 == 0 ? 1 : width % 4 == 0 ? 0.96 : width % 2 == 0 ? 0.85 : 0.7;
}

// Wide stripes read memory best, but need large teams, whose sums every member reads.
void choose_interleaved(Choice& choice, const Problem& problem, const Matrix& matrix,
                        const DeviceLimits& limits) {
  const int across = int(matrix.columns / lanes_of(problem));
  const double bytes_per_column = double(matrix.items) * kChunkBytes * (problem.tensors + 1);
  double best = INFINITY;
  for (int width = std::min(across, 32); width >= std::min(across, 2); --width) {
    const int stripes = (across + width - 1) / width;
    const double bytes = bytes_per_column * width / (stripes == 1 ? 1 : stripe_efficiency(width));
    for (const int team : {1, std::max(limits.sms / stripes, 1)}) {
      const int blocks = stripes * team;
      const double rate = std::min(kSoloRate, kSharedRate * limits.sms / std::min(blocks, limits.sms));
      const double gather = team * width * lanes_of(problem) * sums_bytes(problem) / kGatherRate;
      const double time = bytes / team / rate * ((blocks + limits.sms - 1) / limits.sms) + gather +
                          (team > 1 ? kGridBarrierNanoseconds : 0);
      if (time < best) best = time, choice.width = width, choice.team = team;
    }
  }
  const int columns = int(std::bit_ceil(unsigned(choice.width * lanes_of(problem))));
  const int64_t chunks = matrix.items * choice.width / choice.team;
  choice.threads = power_of_two(chunks / (choice.team > 1 ? 8 : 2), std::max(columns, 64), kMaxThreads);
}

}  // namespace

Choice choose(const Problem& problem, const DeviceLimits& limits) {
  const Matrix matrix = matrix_of(problem);
  // Where a call's tensors overflow L2, what is read for the last time should leave it first.
  const bool overflows = tensor_bytes(problem) * (problem.tensors + 1) > limits.l2_bytes * 5 / 4;
  Choice choice = {.schedule = int(Schedule::kGrid),
                   .width = 1,
                   .teams = INT32_MAX,
                   .slots = INT32_MAX,
                   .depth = problem.tensors == 1 && problem.side_bytes == 0 ? 8 : 4,
                   .hints = kEarlyLaunch | (overflows && problem.applies ? kEvictLoads : 0),
                   .sharing = 1};
  if (!problem.reduces || matrix.columns > problem.channels) {
    choose_streaming(choice, problem, matrix, limits);
  } else if (problem.planar) {
    choose_planar(choice, problem, matrix, limits);
  } else {
    choose_interleaved(choice, problem, matrix, limits);
  }
  return choice;
}

}  // namespace fusedbn
