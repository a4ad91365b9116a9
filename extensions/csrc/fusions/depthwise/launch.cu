// The depthwise kernels of one type and window.
#include "fusions/depthwise/backward.cuh"
#include "fusions/depthwise/forward.cuh"

namespace fusedbn::depthwise {

template <auto Kernel, class Work>
void launch_walk(const Work& work, void* stream) {
  launch<Kernel>({work.tiling.blocks(), work.tiling.threads, work.tiling.shared_bytes, 1, false}, stream,
                 work);
}

template <class T, int Window>
void Kernels<T, Window>::launch(const ForwardWork& work, int stride, void* stream) {
  if (stride == 1) launch_walk<forward_kernel<T, Window, 1>>(work, stream);
  if (stride == 2) launch_walk<forward_kernel<T, Window, 2>>(work, stream);
  if (work.partials) merge_moments<Kernels>(work, stream);
}

template <class T, int Window>
void Kernels<T, Window>::launch(const BackwardWork& work, int stride, void* stream) {
  if (stride == 1) launch_walk<backward_kernel<T, Window, 1>>(work, stream);
  if (stride == 2) launch_walk<backward_kernel<T, Window, 2>>(work, stream);
  merge_gradients<Kernels, T>(work, Window * Window, stream);
}

template struct Kernels<FUSEDBN_SCALAR, FUSEDBN_WINDOW>;

}  // namespace fusedbn::depthwise
