// The small parts of the core: the GPU's limits, and the kernel that only finishes.
#include "kernels/finish.cuh"

namespace fusedbn {

DeviceLimits query_limits(int device) { return read_device_limits(device); }

template <class T>
void launch_finish(const Forward& arguments, int channels, void* stream) {
  const LaunchShape shape = {int(ceil_div(channels, kFinishThreads)), kFinishThreads, 0, 1, false};
  launch<finish_kernel<T>>(shape, stream, arguments, Plan{.channels = channels});
}

template void launch_finish<Half>(const Forward&, int, void*);
template void launch_finish<BFloat16>(const Forward&, int, void*);
template void launch_finish<float>(const Forward&, int, void*);
template void launch_finish<double>(const Forward&, int, void*);

}  // namespace fusedbn
