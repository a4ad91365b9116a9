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
  for (int lane = 0; lane < Walker::kChannels; ++lane) lanes[lane] = table[lane * walker.width() + walker.position];
}

template <class T, class Walker, int Kind, class Direction>
__global__ void __launch_bounds__(kMaxThreads, resident_threads(Walker::kPlanar, sizeof(T)) / kMaxThreads)
    normalize_kernel(const __grid_constant__ Direction arguments, const __grid_constant__ Plan plan,
                     const int phases, Sums<Wide<T>>* const partials) {
  using Work = Pass<T, Walker, Kind, Direction>;
  using S = Sums<Wide<T>>;
  auto* const scratch = reinterpret_cast<S*>(shared_memory() + plan.scratch_offset);
  auto* const table = reinterpret_cast<Coefficients<Real<T>>*>(shared_memory() + plan.table_offset);
  // What leaders load before the reduction waits here, and not in every thread's registers.
  auto* const channels = reinterpret_cast<Channel<T, Direction>*>(shared_memory() + plan.channels_offset);
  static_assert(sizeof(*table) <= kTableValues * sizeof(Real<T>) && sizeof(*channels) <= kChannelValues * sizeof(Real<T>));
  const bool reduces = phases & kReduce, applies = phases & kApply;
  // Neighbouring blocks take neighbouring stripes of the same rows, unless they have to form a cluster.
  const bool by_team = Walker::kPlanar || plan.schedule == Schedule::kCluster;
  const int divisor = by_team ? plan.team : plan.teams;
  const int quotient = block_index() / divisor, remainder = block_index() - quotient * divisor;
  const int team = by_team ? quotient : remainder, rank = by_team ? remainder : quotient;
  // Each column has a group of threads to add it up, whose leader computes its coefficients.
  const int group = Walker::kPlanar ? 32 : plan.group;
  const int column = thread_index() / group, member = thread_index() % group;
  wait_for_previous_kernel();

  // A team with no stripe left still goes round, for the grid's barrier.
  for (int wave_start = 0; wave_start < plan.stripes; wave_start += plan.teams) {
    const Walker walker(plan, wave_start + team, rank);
    Work work(arguments);
    Pipeline<Walker, Work> pipeline = {plan, walker, work};
    reduces ? pipeline.start_reducing(applies) : pipeline.start_applying(false);

    const int matrix_column = walker.matrix_column(column);
    const bool leader = matrix_column >= 0 && member == 0, owner = rank == 0 && matrix_column < plan.channels;
    const int channel_index = matrix_column < plan.channels ? matrix_column : matrix_column % plan.channels;
    Channel<T, Direction>& channel = channels[leader ? column : 0];
    if (leader) channel.load(arguments, plan, channel_index);
    if (wave_start > 0) block_barrier();  // the last wave's table has been read
    typename Work::Lanes lanes = {};

    if (reduces) {
      if (leader) table[column] = channel.for_reducing();
      block_barrier();
      if (walker.steps > 0) read_table(walker, table, lanes);
      pipeline.reduce(lanes, applies);
      if (pipeline.has_side(kReduce)) block_barrier();  // the side ring becomes scratch memory
      S total = sum_over_block(walker, group, scratch, [&](int lane) { return work.total(lanes, lane); });
      if (pipeline.has_side(applies ? kApply : kReduce)) block_barrier();  // and the reverse
      if (applies) pipeline.start_applying(true);

      if (plan.schedule != Schedule::kBlock) {
        S* const of_column = partials + int64_t(matrix_column < 0 ? 0 : matrix_column) * plan.team;
        if (leader) of_column[rank] = total;
        if (!(phases & kFinish)) continue;
        plan.schedule == Schedule::kCluster ? cluster_barrier() : grid_barrier();
        if (!applies && rank > 0) continue;
        if (!Walker::kPlanar || column == 0) {
          total = sum_over_group(sum_share(of_column, matrix_column < 0 ? 0 : plan.team, member, group), group);
        }
      }
      if (leader) table[column] = channel.finish(arguments, plan, channel_index, owner, total);
      if (!applies) continue;
    } else if (leader) {
      table[column] = channel.given(arguments, plan, channel_index, owner);
    }
    block_barrier();
    if (walker.steps > 0) read_table(walker, table, lanes);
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
  if (index >= plan.channels) return;
  Channel<T, Direction> channel = {};
  if (member == 0) channel.load(arguments, plan, index);
  Sums<Wide<T>> total = {0, 0};
  for (int64_t column = index; column < plan.columns; column += plan.channels) {
    total = total + sum_share(partials + column * plan.team, plan.team, member, 32);
  }
  total = sum_over_group(total, 32);
  if (member == 0) channel.finish(arguments, plan, index, true, total);
}

}  // namespace fusedbn
