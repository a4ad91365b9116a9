// Lets tests and tuning force a plan and see what ran. The library never loads it.
#include "ops/core.h"
#include "ops/library.h"

namespace fusedbn {
namespace {

Inspection state;

Choice to_choice(at::IntArrayRef values) {
  TORCH_CHECK(values.size() == std::size(kChoiceFields), "one value for each field of a choice");
  Choice choice;
  for (size_t i = 0; i < values.size(); ++i) choice.*kChoiceFields[i] = int(values[i]);
  return choice;
}

DeviceLimits to_limits(at::IntArrayRef v) {
  TORCH_CHECK(v.size() == 7, "one value for each limit");
  return {int(v[0]), int(v[1]), int(v[2]), int(v[3]), int(v[4]), bool(v[5]), v[6]};
}

std::vector<int64_t> describe(const Plan& plan) {
  return {int(plan.schedule), plan.threads, plan.width,   plan.team,    plan.teams, plan.slots,
          plan.depth,         plan.hints,   plan.stripes, plan.columns, plan.items, plan.shared_bytes};
}

void force_plan(at::IntArrayRef choice, at::IntArrayRef limits) {
  state.forced = to_choice(choice);
  state.limits = limits.empty() ? std::nullopt : std::optional(to_limits(limits));
  start_inspecting(&state);
}

std::vector<int64_t> plan_for(at::IntArrayRef p, at::IntArrayRef limits, at::IntArrayRef choice) {
  TORCH_CHECK(p.size() == 9, "one value for each field of a problem");
  const Problem problem = {p[0],      p[1],      p[2],       bool(p[3]), int(p[4]),
                           int(p[5]), int(p[6]), bool(p[7]), bool(p[8])};
  return describe(plan_or_raise(problem, to_limits(limits), to_choice(choice)));
}

}  // namespace

FUSEDBN_LIBRARY(library) {
  library.def("_force_plan(int[] choice, int[] limits) -> ()", force_plan);
  library.def("_force_tilings(int[] choices) -> ()",
              [](at::IntArrayRef choices) { state.forced_tilings = choices.vec(); });
  library.def("_plan_for(int[] problem, int[] limits, int[] choice) -> int[]", plan_for);
  library.def("_last_plan() -> int[]", [] { return describe(state.last_plan); });
  library.def("_launches() -> int", [] { return state.launches; });
}

}  // namespace fusedbn
