// Turns a choice of parameters into a plan that is right for the problem and that the device can run.
#include "plan.h"

#include <algorithm>
#include <bit>
#include <stdexcept>

#include "tuning.h"

namespace fusedbn {
namespace {

constexpr int kReservedShared = 1024;  // that the driver keeps for each block

int align(int bytes) { return int(ceil_div(bytes, 128) * 128); }

// Everything in shared memory but the ring, which the offsets are relative to until it is sized.
void lay_out_shared(Plan& plan, const Problem& problem) {
  const int lanes = problem.planar ? 1 : lanes_of(problem), columns = lanes * plan.width;
  const int real_bytes = std::max(problem.element_bytes, 4);
  const int scratch = std::min(lanes, kLanesPerRound) * plan.width * (plan.rows | 1) * sums_bytes(problem);
  const int side = plan.depth * plan.threads * problem.side_bytes;
  plan.scratch_offset = plan.slots * slot_bytes(plan.threads, problem);
  plan.table_offset = plan.scratch_offset + align(std::max(problem.reduces ? scratch : 0, side));
  plan.channels_offset = plan.table_offset + align(columns * kTableValues * real_bytes);
  plan.shared_bytes = plan.channels_offset + align(columns * kChannelValues * real_bytes);
}

int blocks_per_sm(const Plan& plan, const Problem& problem, const DeviceLimits& limits) {
  const int threads =
      std::min(limits.threads_per_sm, resident_threads(problem.planar, problem.element_bytes));
  return std::min({threads / plan.threads, limits.shared_per_sm / (plan.shared_bytes + kReservedShared), 16});
}

// Sets the threads, width and depth, lowered until a block fits with the smallest ring.
void shape_block(Plan& plan, const Problem& problem, const DeviceLimits& limits, const Choice& choice) {
  plan.threads = std::clamp(choice.threads / 32 * 32, 32, kMaxThreads);
  plan.slots = plan.depth = choice.depth > 4 ? 8 : 4;
  while (true) {
    const int widest = std::min(plan.columns, plan.threads) / lanes_of(problem);
    plan.width = problem.planar ? 1 : std::clamp(choice.width, 1, widest);
    plan.rows = plan.threads / plan.width;
    lay_out_shared(plan, problem);
    if (plan.shared_bytes <= std::min(limits.shared_per_block, limits.shared_per_sm - kReservedShared)) break;
    if (plan.depth == 4) plan.threads = std::max(plan.threads / 64 * 32, 32);
    plan.slots = plan.depth = 4;
  }
  const int columns = problem.planar ? 1 : plan.width * lanes_of(problem);
  plan.stripes = int(ceil_div(plan.columns, columns));
  plan.group = std::min(32, int(std::bit_floor(unsigned(plan.threads / columns))));
}

void form_teams(Plan& plan, const Problem& problem, const DeviceLimits& limits, const Choice& choice) {
  plan.schedule = Schedule(choice.schedule);
  plan.team = plan.schedule == Schedule::kBlock ? 1 : std::max(choice.team, 1);
  plan.teams = std::clamp(choice.teams, 1, plan.stripes);
  if (plan.schedule == Schedule::kCluster) {
    if (limits.max_cluster > 1) plan.team = std::min(plan.team, limits.max_cluster);
    if (limits.max_cluster == 1) plan.schedule = Schedule::kGrid;
  }
  if (plan.schedule == Schedule::kGrid && limits.cooperative) {
    const int capacity = limits.sms * blocks_per_sm(plan, problem, limits);
    plan.team = std::min(plan.team, capacity);
    plan.teams = std::min(plan.teams, capacity / plan.team);
  } else if (plan.schedule == Schedule::kGrid) {
    plan.schedule = Schedule::kSplit;
  }
  if (plan.team == 1 && plan.schedule != Schedule::kSplit) plan.schedule = Schedule::kBlock;
  // The columns of one channel meet only in the merging launch. With nothing to reduce, no block waits.
  if (plan.columns > plan.channels || !problem.reduces) plan.schedule = Schedule::kSplit;
  plan.teams = std::min(plan.teams, INT32_MAX / plan.team);
}

void size_ring(Plan& plan, const Problem& problem, const DeviceLimits& limits, const Choice& choice) {
  const int64_t steps = ceil_div(plan.items, int64_t(plan.team) * plan.rows);
  if (steps > INT32_MAX / 2) throw std::length_error("the input has too many values per channel");
  if (plan.schedule != Schedule::kSplit && problem.applies) {
    // The ring takes the room that is left when the blocks that are to share an SM have theirs.
    const int64_t wanted = ceil_div(int64_t(plan.teams) * plan.team, limits.sms);
    const int sharing = int(std::min<int64_t>({wanted, blocks_per_sm(plan, problem, limits),
                                               plan.schedule == Schedule::kGrid ? wanted : choice.sharing}));
    const int room =
        std::min(limits.shared_per_block, limits.shared_per_sm / std::max(sharing, 1) - kReservedShared);
    const int most = plan.slots + (room / 128 * 128 - plan.shared_bytes) / slot_bytes(plan.threads, problem);
    plan.slots = std::max(plan.depth, std::min(choice.slots, most));
  }
  plan.slots = int(std::min<int64_t>(plan.slots, steps));
  if (steps <= 4) plan.depth = 4;
  lay_out_shared(plan, problem);
}

// A true division in the kernel would delay each block's first load.
void prepare_divisions(Plan& plan, const Problem& problem) {
  // Neighbouring blocks take neighbouring stripes of the same rows, unless they have to form a cluster.
  plan.team_by_team = problem.planar || plan.schedule == Schedule::kCluster;
  plan.by_block_order = make_divider(plan.team_by_team ? plan.team : plan.teams);
  plan.by_chunks_per_plane = make_divider(problem.planar ? uint32_t(plan.items / problem.batch) : 1);
  plan.by_width = make_divider(plan.width);
  plan.by_team_rows = make_divider(plan.team * plan.rows);
  plan.by_plane = make_divider(problem.planar ? 1 : uint32_t(problem.plane));
  plan.by_channels = make_divider(plan.channels);
}

}  // namespace

Plan make_plan(const Problem& problem, const DeviceLimits& limits, const Choice& forced) {
  const Matrix matrix = matrix_of(problem);
  const int64_t across = problem.planar ? matrix.columns : matrix.columns / lanes_of(problem);
  // The kernels count chunks in 32 bits.
  if (matrix.columns > INT32_MAX / 2 || matrix.items > INT32_MAX || across * matrix.items > UINT32_MAX) {
    throw std::length_error(
        "the input is too large: the limits are 64 GiB, 32 GiB a channel and 2^27 channels");
  }
  Plan plan = {};
  plan.planar = problem.planar;
  plan.channels = int(problem.channels);
  plan.columns = int(matrix.columns);
  plan.plane = problem.plane;
  plan.elements = problem.batch * problem.channels * problem.plane;
  plan.items = matrix.items;
  plan.ragged = (problem.planar ? plan.plane : plan.elements) % lanes_of(problem) != 0;
  plan.whole_chunks = uint32_t(plan.elements / lanes_of(problem));
  plan.whole_mask_bytes = uint32_t(problem.planar ? across * matrix.items : plan.whole_chunks) & ~3u;
  plan.chunks_in_last_row =
      uint32_t(ceil_div(plan.elements, lanes_of(problem)) - (matrix.items - 1) * across);
  plan.count = count_of(double(problem.batch * problem.plane));

  Choice choice = choose(problem, limits);
  for (const auto field : kChoiceFields) {
    if (forced.*field >= 0) choice.*field = forced.*field;
  }
  plan.hints = choice.hints;
  shape_block(plan, problem, limits, choice);
  form_teams(plan, problem, limits, choice);
  size_ring(plan, problem, limits, choice);
  prepare_divisions(plan, problem);
  const bool exchanges = problem.reduces && plan.schedule != Schedule::kBlock;
  plan.partial_bytes = exchanges ? matrix.columns * plan.team * sums_bytes(problem) : 0;
  return plan;
}

}  // namespace fusedbn
