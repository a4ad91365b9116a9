// Launches the kernels of one element type and direction, which the build names.
#include "kernels/normalize.cuh"

namespace fusedbn {
namespace {

template <class T, class Walker, int Kind, class Direction>
bool launch_schedule(const Direction& arguments, const Plan& plan, int phases, void* partials, void* stream) {
  constexpr auto kKernel = normalize_kernel<T, Walker, Kind, Direction>;
  auto* const sums = static_cast<Sums<Wide<T>>*>(partials);
  const LaunchShape shape = {plan.teams * plan.team, plan.threads, plan.shared_bytes,
                             plan.schedule == Schedule::kCluster ? plan.team : 1,
                             plan.schedule == Schedule::kGrid};
  if (plan.schedule != Schedule::kSplit || !(phases & kReduce)) {
    return launch<kKernel>(shape, stream, arguments, plan, phases, sums);
  }
  const LaunchShape merge_shape = {(plan.channels - 1) / (kMergeThreads / 32) + 1, kMergeThreads, 0, 1,
                                   false};
  return launch<kKernel>(shape, stream, arguments, plan, int(kReduce), sums) &&
         launch<merge_kernel<T, Direction>>(merge_shape, stream, arguments, plan, sums) &&
         (!(phases & kApply) || launch<kKernel>(shape, stream, arguments, plan, int(kApply), sums));
}

template <class T, class Walker, class Direction>
auto launcher_for(const Activation& activation) {
  switch (activation.kind) {
    case kIdentity:
      return launch_schedule<T, Walker, kIdentity, Direction>;
    case kRelu:
      return launch_schedule<T, Walker, kRelu, Direction>;
    case kSilu:
      return launch_schedule<T, Walker, kSilu, Direction>;
    default:
      return launch_schedule<T, Walker, kAnyActivation, Direction>;
  }
}

}  // namespace

template <class T, class Direction>
bool launch_kernels(const Direction& arguments, const Plan& plan, int phases, void* partials, void* stream) {
  const auto launcher = plan.planar ? launcher_for<T, PlanarWalker<T>, Direction>(arguments.activation)
                                    : launcher_for<T, InterleavedWalker<T>, Direction>(arguments.activation);
  return launcher(arguments, plan, phases, partials, stream);
}

template bool launch_kernels<FUSEDBN_SCALAR, FUSEDBN_DIRECTION>(const FUSEDBN_DIRECTION&, const Plan&, int,
                                                                void*, void*);

}  // namespace fusedbn
