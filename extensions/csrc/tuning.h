// The planner's rules of thumb. They affect speed alone: make_plan() makes any choice a right one.
#pragma once

#include "plan.h"

namespace fusedbn {

Choice choose(const Problem& problem, const DeviceLimits& limits);

// For a problem that would take a cooperative launch: either fewer SMs, or no such launch.
DeviceLimits limits_beside_another_kernel(const Problem& problem, DeviceLimits limits);

}  // namespace fusedbn
