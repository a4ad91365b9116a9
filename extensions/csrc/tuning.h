// The planner's rules of thumb. They affect speed alone: make_plan() makes any choice a right one.
#pragma once

#include "plan.h"

namespace fusedbn {

Choice choose(const Problem& problem, const DeviceLimits& limits);

}  // namespace fusedbn
