#include "kernels/arguments.h"
#include "kernels/primitives.cuh"

namespace fusedbn {

DeviceLimits query_limits(int device) { return read_device_limits(device); }

}  // namespace fusedbn
