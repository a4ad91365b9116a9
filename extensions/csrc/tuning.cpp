// The constants come from sweeps over plans on an H100 and an H200.
#include "tuning.h"

#include <algorithm>
#include <bit>

namespace fusedbn {
namespace {

// Three planar blocks of 256 threads share an SM, so that one streams while another reduces. Each holds two
// thirds of this in its ring; L2 serves the rest.
constexpr int64_t kPlanarBlockBytes = 104 * 1024;
// In bytes per nanosecond: an SM's share of memory, the most that one SM moves, and its rate of reading the
// team's sums.
constexpr double kSharedRate = 22, kSoloRate = 27, kGatherRate = 60;
// What a team pays to meet, in nanoseconds.
constexpr double kGridBarrier = 2500, kClusterBarrier = 1500;

int power_of_two(int64_t at_most, int low, int high) {
  return int(std::bit_floor(uint64_t(std::clamp<int64_t>(at_most, low, high))));
}

int64_t tensor_bytes(const Problem& problem) {
  return problem.batch * problem.channels * problem.plane * problem.element_bytes;
}

// What shared memory and L2 hold between them.
int64_t on_chip_bytes(const DeviceLimits& limits) {
  return int64_t(limits.sms) * limits.shared_per_sm + limits.l2_bytes / 3;
}

// Larger clusters leave SMs idle.
int useful_cluster(const DeviceLimits& limits) { return std::min(limits.max_cluster, 8); }

// Whether what is read for the last time should leave L2 first. That pays once a call's tensors come near
// L2's size, but not where neighbouring planes share many cache lines, nor far beyond it if little is read
// twice.
bool evicts(const Problem& problem, const DeviceLimits& limits) {
  const bool small_odd_plane = problem.plane > 1 && problem.plane % lanes_of(problem) != 0 &&
                               problem.plane * problem.element_bytes < 512;
  if (!problem.applies || small_odd_plane) return false;
  const int tensors = problem.tensors + 1 + (problem.side_bytes > 0);
  const double share = double(tensor_bytes(problem)) * tensors / double(limits.l2_bytes);
  return share > 0.6 && ((problem.reduces && problem.side_bytes == 0) || share < (problem.planar ? 2 : 6));
}

int hints_for(const Problem& problem, const DeviceLimits& limits) {
  // Beside a small tensor's kernel there is room for the next, and a launch is much of the time.
  const bool small = tensor_bytes(problem) <= limits.l2_bytes / 16;
  return (evicts(problem, limits) ? kEvictLoads : 0) | (small ? kEarlySuccessor : 0);
}

// For launches in which no block waits for another: eval, and the split schedule.
void choose_streaming(Choice& choice, const Problem& problem, const Matrix& matrix,
                      const DeviceLimits& limits) {
  const int64_t across = problem.planar ? matrix.columns : matrix.columns / lanes_of(problem);
  choice.schedule = int(Schedule::kSplit);
  if (!problem.planar)
    choice.width = across % 16 == 0 || across > 128 ? 16 : int(ceil_div(across, ceil_div(across, 32)));
  const int64_t stripes = ceil_div(across, choice.width), chunks = matrix.items * choice.width;
  choice.threads = problem.planar ? power_of_two(chunks / 4, 64, 256) : problem.reduces ? 512 : 256;
  // Sums are merged from few blocks. Without them, short blocks balance the SMs best on a large tensor.
  const int64_t filling =
      std::min(limits.sms * 512 / choice.threads / stripes, chunks / (2 * choice.threads));
  const bool large = tensor_bytes(problem) > limits.l2_bytes * 3 / 4;
  const int64_t short_blocks = problem.reduces ? 1 : ceil_div(chunks, (large ? 8 : 32) * choice.threads);
  choice.team = int(std::max<int64_t>({filling, short_blocks, 1}));
}

void choose_planar(Choice& choice, const Problem& problem, const Matrix& matrix, const DeviceLimits& limits) {
  const int64_t stripes = matrix.columns, bytes = matrix.items * kChunkBytes * problem.tensors;
  const int64_t to_hold = ceil_div(bytes, kPlanarBlockBytes);
  const int64_t to_fill =
      bytes <= 32 * 1024 ? 1 : std::min(ceil_div(limits.sms, stripes), bytes / (16 * 1024));
  const int64_t team = std::bit_ceil(uint64_t(std::max(to_hold, to_fill)));
  const int largest = useful_cluster(limits), resident = resident_threads(true, problem.element_bytes);
  if (team <= largest || (to_hold <= largest && stripes * bytes < (2 << 20))) {
    choice.schedule = int(Schedule::kCluster);
    choice.team = int(std::min<int64_t>(team, largest));
    // Clusters that only just overfill the GPU would run in two rounds. Large ones pack worse.
    const int64_t blocks = stripes * choice.team, fitting = (choice.team == 8 ? 2 : 3) * limits.sms;
    if (choice.team > 1 && blocks > fitting && blocks <= 4 * limits.sms) choice.team /= 2;
    const bool crowded = stripes * choice.team > 2 * limits.sms;
    const int64_t chunks = matrix.items / choice.team;
    choice.threads = power_of_two(crowded ? chunks * problem.tensors / 6 : chunks / 2, 64, 256);
    // Two larger blocks on an SM hold what three would have to read again, which costs backward more.
    const bool held_by_two =
        crowded && problem.tensors == 2 && bytes / choice.team > kPlanarBlockBytes * 3 / 4;
    if (held_by_two || (!crowded && chunks > 4096)) choice.threads = resident / 2;
    if (held_by_two) choice.hints &= ~kEvictLoads;
    choice.sharing = resident / choice.threads;
    if (crowded && choice.team > 1 && problem.side_bytes == 0) choice.depth = 8;
    return;
  }
  // As many channels at a time as fit on the chip, in waves that are evenly filled.
  const int blocks = 2 * limits.sms;
  const int64_t waves =
      std::max(ceil_div(stripes * bytes, on_chip_bytes(limits)), ceil_div(stripes, blocks / 2));
  choice.threads = resident / 2;
  choice.teams = int(ceil_div(stripes, waves));
  if (ceil_div(stripes, choice.teams) * choice.teams * 10 > stripes * 11) --choice.teams;
  choice.team = int(std::clamp<int64_t>(matrix.items / (2 * choice.threads), 1, blocks / choice.teams));
}

// The share of full speed at which stripes of this many chunks are moved. A mask has only a byte for each.
double stripe_efficiency(int width, bool has_side) {
  if (width % 16 == 0) return 1;
  if (width % 8 == 0) return has_side ? 0.94 : 0.98;
  if (width % 4 == 0) return has_side ? 0.85 : 0.94;
  return width % 2 == 0 ? (width > 8 ? 0.88 : 0.75) : 0.7;
}

// A wide matrix goes in waves that fit on the chip, if that leaves each wave at least four stripes.
bool choose_waves(Choice& choice, const Problem& problem, const Matrix& matrix, const DeviceLimits& limits) {
  const int64_t across = matrix.columns / lanes_of(problem), on_chip = on_chip_bytes(limits);
  const int64_t column = matrix.items * kChunkBytes * problem.tensors;
  const int width = 4 * 16 * column <= on_chip ? 16 : 8;
  if (!problem.applies || across % width != 0 || 4 * width * column > on_chip ||
      across * column < 2 * on_chip)
    return false;
  const int64_t waves = ceil_div(across * column, on_chip * 9 / 8);
  choice.width = width;
  choice.threads = kMaxThreads;
  choice.team = int(std::max<int64_t>(limits.sms / ceil_div(across / width, waves), 1));
  if (choice.team > 1) choice.teams = limits.sms / choice.team;
  return true;
}

// Wide stripes read memory best, but need large teams, whose sums every member reads.
void choose_interleaved(Choice& choice, const Problem& problem, const Matrix& matrix,
                        const DeviceLimits& limits) {
  const int across = int(matrix.columns / lanes_of(problem));
  const double bytes_per_column = double(matrix.items) * kChunkBytes * (problem.tensors + 1);
  double best = INFINITY;
  for (int width = std::min(across, 32); width >= std::min(across, 2); --width) {
    const int stripes = (across + width - 1) / width;
    const double efficiency = stripes == 1 ? 1 : stripe_efficiency(width, problem.side_bytes > 0);
    const auto consider = [&](Schedule schedule, int team, double barrier) {
      const int blocks = stripes * team, rounds = (blocks + limits.sms - 1) / limits.sms;
      const double rate =
          efficiency * std::min(kSoloRate, kSharedRate * limits.sms / std::min(blocks, limits.sms));
      const double gather = team * width * lanes_of(problem) * sums_bytes(problem) / kGatherRate;
      const double time = bytes_per_column * width * rounds / (team * rate) + gather + barrier;
      if (time < best) best = time, choice.schedule = int(schedule), choice.width = width, choice.team = team;
    };
    consider(Schedule::kBlock, 1, 0);
    if (2 * stripes <= limits.sms) consider(Schedule::kGrid, limits.sms / stripes, kGridBarrier);
    const int cluster = useful_cluster(limits);
    if (cluster > 1 && 2 * stripes * cluster <= limits.sms)
      consider(Schedule::kCluster, cluster, kClusterBarrier);
  }
  const int columns = int(std::bit_ceil(unsigned(choice.width * lanes_of(problem))));
  const int64_t chunks = matrix.items * choice.width / choice.team;
  const bool alone = choice.team == 1;
  choice.threads = power_of_two(chunks / (alone ? 4 : 6), std::max(columns, alone ? 128 : 256), kMaxThreads);
  // With fewer threads the block's own sum is shorter. A side tensor needs the copies of all.
  if (!alone && problem.side_bytes == 0) choice.threads = std::min(choice.threads, 384);
}

Choice default_choice(const Problem& problem, const DeviceLimits& limits) {
  return {.schedule = int(Schedule::kGrid),
          .width = 1,
          .teams = INT32_MAX,
          .slots = INT32_MAX,
          .depth = problem.tensors == 1 && problem.side_bytes == 0 ? 8 : 4,
          .hints = hints_for(problem, limits),
          .sharing = 1};
}

}  // namespace

Choice choose(const Problem& problem, const DeviceLimits& limits) {
  const Matrix matrix = matrix_of(problem);
  Choice choice = default_choice(problem, limits);
  if (!problem.reduces || matrix.columns > problem.channels) {
    choose_streaming(choice, problem, matrix, limits);
  } else if (problem.planar) {
    choose_planar(choice, problem, matrix, limits);
  } else if (!choose_waves(choice, problem, matrix, limits)) {
    choose_interleaved(choice, problem, matrix, limits);
  }
  if (Schedule(choice.schedule) == Schedule::kGrid && choice.team > 1 && !limits.cooperative) {
    choice = default_choice(problem, limits);
    choose_streaming(choice, problem, matrix, limits);
  }
  return choice;
}

}  // namespace fusedbn
