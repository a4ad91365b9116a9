// The kernel of every layer, direction and schedule: reduce, finish each channel, apply.
#pragma once

#include "kernels/pipeline.cuh"
#include "kernels/reduce.cuh"
#include "kernels/walkers.cuh"

namespace fusedbn {

template <class Walker, class R>
FUSEDBN_INLINE void read_table(const Walker& walker, const Coefficients<R>* table,
                               Coefficients<R> (&lanes)[Walker::kChannels]) {
  FUSEDBN_UNROLL
  for (int lane = 0; lane < Walker::kChannels; ++lane)
    lanes[lane] = table[lane * walker.width() + walker.position];
}

// A thread's part in the per-channel step. Each column has a group of threads to add it up, whose leader
// computes its coefficients.
struct Role {
  int group, column, member;
  int matrix_column, channel;
  bool leader, owner;

  template <class Walker>
  FUSEDBN_INLINE Role(const Plan& plan, const Walker& walker, int rank) {
    const int thread = recomputed(thread_index());
    group = Walker::kPlanar ? 32 : plan.group;
    column = thread >> log2_of(group);
    member = thread & (group - 1);
    matrix_column = walker.matrix_column(column);
    leader = matrix_column >= 0 && member == 0;
    channel = matrix_column;
    owner = rank == 0;
    if (!Walker::kPlanar && plan.columns > plan.channels) {
      const uint32_t plane = divide(matrix_column, plan.by_plane);
      channel = plane - divide(plane, plan.by_channels) * plan.channels;
      owner = owner && uint32_t(matrix_column) == channel * uint32_t(plan.plane);
    }
  }
};

// The block's team, and its rank in it.
struct Place {
  int team, rank;

  FUSEDBN_INLINE explicit Place(const Plan& plan) {
    const unsigned block = recomputed(block_index()), quotient = divide(block, plan.by_block_order);
    const unsigned remainder = block - quotient * plan.by_block_order.divisor;
    team = plan.team_by_team ? quotient : remainder;
    rank = plan.team_by_team ? remainder : quotient;
  }
};

template <class T, class Walker, int Kind, class Direction>
__global__ void __launch_bounds__(resident_threads(Walker::kPlanar, sizeof(T)), 1)
    normalize_kernel(const __grid_constant__ Direction arguments, const __grid_constant__ Plan plan,
                     const int phases, Sums<Wide<T>>* const partials) {
  using Work = Pass<T, Walker, Kind, Direction>;
  using Loading = typename Channel<T, Direction>::Loading;
  using S = Sums<Wide<T>>;
  auto* const scratch = reinterpret_cast<S*>(shared_memory() + plan.scratch_offset);
  auto* const table = reinterpret_cast<Coefficients<Real<T>>*>(shared_memory() + plan.table_offset);
  // What leaders load before the reduction waits here, and not in every thread's registers.
  auto* const channels = reinterpret_cast<Channel<T, Direction>*>(shared_memory() + plan.channels_offset);
  static_assert(sizeof(*table) <= kTableValues * sizeof(Real<T>));
  static_assert(sizeof(*channels) <= kChannelValues * sizeof(Real<T>));
  const bool reduces = phases & kReduce, applies = phases & kApply;

  // A team with no stripe left still goes round, for the grid's barrier.
  for (int wave_start = 0; wave_start < plan.stripes; wave_start += plan.teams) {
    const Place place(plan);
    const Walker walker(plan, wave_start + place.team, place.rank);
    Work work(arguments);
    Pipeline<Walker, Work> pipeline = {plan, walker, work};
    Role role(plan, walker, place.rank);
    wait_for_previous_kernel();
    if (plan.hints & kEarlySuccessor) let_next_kernel_start();
    // The per-channel loads go first. Behind the copies they would wait until the pipeline had run dry.
    Loading loading = {};
    if (role.leader) loading = Loading::start(arguments, plan, role.channel);
    reduces ? pipeline.start_reducing(applies) : pipeline.start_applying(false);
    if (wave_start > 0) block_barrier();  // the last wave's table has been read
    if (role.leader) {
      const Channel<T, Direction> channel = channels[role.column] = loading.get(arguments, plan);
      table[role.column] =
          reduces ? channel.for_reducing() : channel.given(arguments, plan, role.channel, role.owner);
      work.complete(table[role.column], role.channel);
    }
    block_barrier();
    typename Work::Lanes lanes;

    if (reduces) {
      read_table(walker, table, lanes);
      pipeline.reduce(lanes, applies);
      if (phases == kReduce) let_next_kernel_start();
      if (pipeline.has_side(kReduce)) block_barrier();  // the side ring becomes scratch memory
      S total =
          sum_over_block(walker, role.group, scratch, [&](int lane) { return work.total(lanes, lane); });
      if (pipeline.has_side(applies ? kApply : kReduce)) block_barrier();  // and the reverse
      if (applies) pipeline.start_applying(true);

      role = Role(plan, walker, place.rank);
      if (plan.schedule != Schedule::kBlock) {
        const bool has_column = role.matrix_column >= 0;
        S* const of_column = partials + int64_t(has_column ? role.matrix_column : 0) * plan.team;
        if (role.leader) of_column[place.rank] = total;
        if (!(phases & kFinish)) continue;
        plan.schedule == Schedule::kCluster ? cluster_barrier() : grid_barrier();
        if (!applies && place.rank > 0) continue;
        if (!Walker::kPlanar || role.column == 0) {
          total = sum_over_group(sum_share(of_column, has_column ? plan.team : 0, role.member, role.group),
                                 role.group);
        }
      }
      if (role.leader) {
        table[role.column] = channels[role.column].finish(arguments, plan, role.channel, role.owner, total);
        work.complete(table[role.column], role.channel);
      }
      if (!applies) continue;
      block_barrier();
    }
    read_table(walker, table, lanes);
    pipeline.apply(lanes, reduces);
  }
}

constexpr int kMergeThreads = 128;

// The split schedule's launch between reducing and applying. A warp finishes one channel.
template <class T, class Direction>
__global__ void __launch_bounds__(kMergeThreads, 1)
    merge_kernel(const __grid_constant__ Direction arguments, const __grid_constant__ Plan plan,
                 const Sums<Wide<T>>* const partials) {
  const int index = block_index() * (kMergeThreads / 32) + thread_index() / 32, member = thread_index() % 32;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (index >= plan.channels) return;
  const auto loading = Channel<T, Direction>::Loading::start(arguments, plan, index);
  Sums<Wide<T>> total = {0, 0};
  for (int64_t column = index; column < plan.columns; column += plan.channels) {
    total = total + sum_share(partials + column * plan.team, plan.team, member, 32);
  }
  total = sum_over_group(total, 32);
  if (member == 0) loading.get(arguments, plan).finish(arguments, plan, index, true, total);
}

}  // namespace fusedbn
