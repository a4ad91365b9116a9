// The depthwise kernels of one type and window.
#include "fusions/depthwise/backward.cuh"
#include "fusions/depthwise/forward.cuh"

namespace fusedbn::depthwise {

template <auto Kernel, class Work>
void launch_walk(const Work& work, void* stream) {
  launch<Kernel>({work.tiling.blocks(), work.tiling.threads, work.tiling.shared_bytes, 1, false}, stream,
                 work);
}

template <auto Kernel, class Work>
void launch_merge(const Work& work, int sums, void* stream) {
  const int64_t threads = int64_t(sums) * work.tiling.channels * merging_group(work.tiling);
  launch<Kernel>({int(ceil_div(threads, kThreads)), kThreads, 0, 1, false}, stream, work);
}

template <class T, int Window>
void Kernels<T, Window>::launch(const ForwardWork& work, int stride, void* stream) {
  if (stride == 1) launch_walk<forward_kernel<T, Window, 1>>(work, stream);
  if (stride == 2) launch_walk<forward_kernel<T, Window, 2>>(work, stream);
  if (work.partials) launch_merge<moments_kernel<T, Window>>(work, 1, stream);
}

template <class T, int Window>
void Kernels<T, Window>::launch(const BackwardWork& work, int stride, void* stream) {
  if (stride == 1) launch_walk<backward_kernel<T, Window, 1>>(work, stream);
  if (stride == 2) launch_walk<backward_kernel<T, Window, 2>>(work, stream);
  launch_merge<gradients_kernel<T, Window * Window>>(work, Window * Window + 1, stream);
}

template struct Kernels<FUSEDBN_SCALAR, FUSEDBN_WINDOW>;

}  // namespace fusedbn::depthwise
